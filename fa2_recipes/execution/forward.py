"""The forward pass of a loaded model: rows in, and log-probabilities, scores or hidden states out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fa2_recipes.attention import choice
from fa2_recipes.attention.interface import packed_attention, without_misleading_warnings
from fa2_recipes.batching.packing import ModelInput
from fa2_recipes.batching.sequences import Media, Row, TokenSequence
from fa2_recipes.batching.splitting import MicroBatch, split
from fa2_recipes.data.tokens import IGNORED
from fa2_recipes.errors import InputError
from fa2_recipes.execution import balancing, delta_nets, image_inputs, route, selfcheck
from fa2_recipes.execution.heads import HEADS, Scores
from fa2_recipes.execution.images import Images
from fa2_recipes.execution.route import ForwardSettings
from fa2_recipes.execution.workload import media_of
from fa2_recipes.inspection import architecture, internals
from fa2_recipes.models import families, overflow
from fa2_recipes.precision.policy import four_bit_layers, without_input_copies
from fa2_recipes.system import hardware
from fa2_recipes.terminal import console

if TYPE_CHECKING:
    from fa2_recipes.fused.fused_model import FusedModel

# A CPU gains nothing from larger products, and its caches lose. Padded rows have whole logits.
FEW_TOKENS = 2048
_MOST_TOKENS = 16384


class Forward:
    """Runs a model on rows by the fastest path that agrees with its stock modules: fused, packed or padded.

    It needs no trainer. Gradients flow unless the caller turns them off.

    Args:
        model: A transformers or PEFT model whose frozen weights are in `dtype`.
        dtype: That of the arithmetic.
        settings: The head, and the flags that choose the path.
        budget: The bytes that all tensors of the process may take. Default: what is free.

    Example:
        forward = Forward(model, torch.bfloat16)
        with torch.no_grad(), forward.without_adapter():
            [[log_probs]] = forward.log_probs([Row([TokenSequence.of(prompt_ids, answer_ids)])])
    """

    def __init__(
        self, model: nn.Module, dtype: torch.dtype, settings: ForwardSettings | None = None, budget: int | None = None
    ) -> None:
        self.model, self.base, self.dtype = model, architecture.base_of(model), dtype
        self.settings, self.budget = settings or ForwardSettings(), budget
        self.head, self.route = HEADS[self.settings.head], route.choose(model, self.settings, dtype)
        if overflow.needs_care(self.base, dtype):
            overflow.prevent(self.base)
        self.attention = choice.choose(self.settings.attention, self.base, dtype, self.packed)
        self.fused: FusedModel | None = None
        self.own_attention = self.settings.attention == "auto"
        """Whether the fused blocks may take our attention kernels where those are better than the back end's."""
        self.delta = delta_nets.DeltaNets(self.base)
        self.images = Images(self.base, dtype, self.settings.fast)
        self.collate: Callable[[MicroBatch], dict[str, Tensor]] = self._padded
        """Gives the `input_ids`, `attention_mask` and `labels` of padded rows. A trainer may set its own."""
        self.threshold = architecture.rotary_threshold(self.base.config.get_text_config())
        self._is_checked = self._keeps_dense = False
        self._switch: ExitStack | None = None
        self._lone_layers: dict[nn.Module, Any] = {}
        self._extra: dict[str, Any] = {"output_router_logits": True} if self.settings.router_logits else {}
        self._copies_inputs = dtype != torch.float32 and not any(four_bit_layers(model))

    @property
    def packed(self) -> bool:
        return self.route.path != "padded"

    @property
    def bytes_per_token(self) -> int:
        """About what a pass without gradients needs for each token: one layer's activations."""
        text = self.base.config.get_text_config()
        return 6 * self.dtype.itemsize * max(architecture.largest(text, "intermediate_size") or 0, 4 * text.hidden_size)

    @property
    def capacity(self) -> int:
        """The most tokens in a micro-batch. A longer row goes alone."""
        logits = (
            self.dtype.itemsize * self.base.config.get_text_config().vocab_size * (0.25 if self.route.fuses_head else 3)
        )
        most = _MOST_TOKENS if self.packed and hardware.device().type == "cuda" else FEW_TOKENS
        return min(max(int(self.room() / 2 / (self.bytes_per_token + logits)), 64), most)

    def room(self) -> int:
        """The bytes that are left for one call's tensors."""
        return hardware.unused_memory(self.budget)

    def check(self, rows: Sequence[Row] = (), compares_blank: bool = False) -> None:
        """Settles the path by the self-check on the tokens of `rows`, once. The calls below do so themselves.

        With `compares_blank`, an adapter that is still zero must also give the scores of the pass without it.
        """
        if not self._is_checked:
            self._is_checked = True
            with hardware.same_random_state():
                selfcheck.settle(self, list(rows) or [Row([TokenSequence.of(range(3, 51))])], compares_blank)
            self._keep_masks()

    def expect_images(self, media: Sequence[Media]) -> None:
        """Starts to decode the images that the next calls will read. Call it before `running`."""
        if media:
            self.allow_images()
            self.images.read_ahead(media)

    def allow_images(self) -> None:
        """Loads the tower, and settles the path for rows with images, once."""
        if self.settings.images:
            return
        self.settings, before = replace(self.settings, images=True), (self.route, self.own_attention)
        fused, switch = self.fused, self._switch
        if switch:
            switch.close()
        while self.packed and (obstacle := route.image_obstacle(self.base)):
            self.step_down(obstacle)
        if self._is_checked:
            self._is_checked, training = False, self.model.training
            with torch.no_grad():
                self.check()
            self.model.train(training)
            if (self.route, self.own_attention) != before:
                console.say("path", str(self.route))
            if fused and self.fused:
                # The engine holds these blocks.
                self.fused = fused
                self._choose_kernels()
        if switch:
            switch.enter_context(self._without_adapter())
        self.images.load()

    def everywhere(self, value: Any) -> list[Any]:
        """`value` from each process that runs this model together with this one."""
        return [value]

    def keep_dense(self) -> None:
        """From now on, as many layers as fit in half of the room dequantize their weights only once."""
        self.check()
        if (fused := self.fused) and not self._keeps_dense:
            room = self.room() / 2
            fused.cache(next((n for n in range(len(fused.layers), 0, -1) if fused.buffer_bytes(n) <= room), 0))
        self._keeps_dense = True

    def log_probs(self, rows: Sequence[Row], progress: Callable[[int], None] = lambda _: None) -> list[list[Tensor]]:
        """For each sequence of each row: the log-probability of each scored token, or a score head's one score.

        `progress` gets the number of rows that are left.
        """

        def compute(batch: MicroBatch) -> Sequence[Tensor]:
            scores = self.scores(self.model, batch)
            mask = scores["label_mask"]
            return scores[self.head.field][mask].split(mask.sum(1).tolist())

        return self._each(rows, compute, progress)

    def stock_logits(self, rows: Sequence[Row]) -> list[list[Tensor]]:
        """For each sequence of each row: the whole logits at each scored position. It needs the padded path."""

        def compute(batch: MicroBatch) -> Sequence[Tensor]:
            with self.unlabelled(batch) as inputs:
                return _at_scored(self.model(**inputs).logits, batch)

        return self._each(rows, compute)

    def hidden_states(self, rows: Sequence[Row]) -> list[list[Tensor]]:
        """For each sequence of each row: the head's input at each position whose next token is scored."""

        def compute(batch: MicroBatch) -> Sequence[Tensor]:
            if self.packed:
                with self.computing(batch.packed):
                    return batch.packed.by_sequence(self.from_hidden(self.model, batch.packed, lambda hidden: hidden))
            with self.unlabelled(batch) as inputs:
                return _at_scored(self.base.base_model(**inputs).last_hidden_state, batch)

        return self._each(rows, compute)

    @contextmanager
    def without_adapter(self) -> Iterator[None]:
        """Inside, the model is its base. For passes without a gradient."""
        self.check()
        # The path may change inside, at the first image. Then the adapter is switched off anew.
        with ExitStack() as switch, architecture.overridden((self, "_switch", switch)):
            switch.enter_context(self._without_adapter())
            yield

    @contextmanager
    def _without_adapter(self) -> Iterator[None]:
        if self.fused and self.fused.holds_adapter():
            with self.fused.without_adapter():
                yield
            return
        # Trained copies of modules, DoRA and adapters on stock parts are PEFT's to switch. The blocks are made anew.
        assert isinstance(self.model, PeftModel)
        try:
            with self.model.disable_adapter():
                self._renew()
                yield
        finally:
            self._renew()

    def adding_before_rounding(self) -> AbstractContextManager[None]:
        """Inside, stock LoRA layers keep a young adapter as the blocks do. For passes without a gradient."""
        self.check()
        # ZeRO-3 gathers a weight only for the module that holds it.
        if self.dtype == torch.float32 or self.settings.strategy == "zero3" or route.triton_obstacle():
            return nullcontext()
        from fa2_recipes.fused import lone_layers

        self._lone_layers = self._lone_layers or lone_layers.forwards(self.model, self.dtype)
        return architecture.replaced_forwards(self._lone_layers)

    def split(self, rows: Sequence[Row], processes: int = 1) -> tuple[list[Row], list[list[MicroBatch]]]:
        """The rows as the head reads them, and each process's micro-batches of those."""
        read = [self.head.as_packed(self, row) for row in rows] if self.packed else list(rows)
        return read, split(read, self.capacity, self.packed, processes, self.threshold)

    def scores(self, model: nn.Module, batch: MicroBatch) -> Scores:
        """One micro-batch, inside `running`. `model` is ours in any wrappers. A field is `[sequences, tokens]`."""
        with self.autocast(), ExitStack() as stack:
            if not self.packed:
                inputs = self.collate(batch)
                inputs |= stack.enter_context(self.images.padded(batch.sequences, inputs["input_ids"]))
                return self.head.on_padded(self, model, **inputs, use_cache=False, **self._extra)
            packed = batch.packed
            whole = stack.enter_context(balancing.measured(self.base, packed)) if self._extra else {}
            stack.enter_context(self.computing(packed))
            per_token = self.head.on_packed(self, model, packed)
        return {name: packed.spread(values) for name, values in per_token.items()} | whole

    @contextmanager
    def running(self) -> Iterator[None]:
        """Wraps the forward and backward passes: recomputed layers must find the model as it was."""
        with ExitStack() as stack:
            stack.enter_context(packed_attention(self.base) if self.packed else without_misleading_warnings())
            stack.enter_context(architecture.replaced_forwards(self.delta.forwards() if self.packed else {}))
            if self._copies_inputs and not (self.fused and self.fused.is_whole):
                stack.enter_context(without_input_copies(self.model))
            yield

    @contextmanager
    def computing(self, packed: ModelInput) -> Iterator[None]:
        """Inside, one call of the model on `packed` reads its images, and runs the fused blocks if there are any."""
        with ExitStack() as stack:
            if packed.pieces:
                stack.enter_context(image_inputs.placed(self.base, packed, self.images.features))
            if self.fused:
                stack.enter_context(self.fused.computing(packed))
            yield

    def autocast(self, always: bool = False) -> torch.autocast:
        """A model that accelerate has prepared brings its own, unless its `forward` is replaced: then say `always`."""
        needed = self.dtype != torch.float32 and (always or not internals.has_autocast(self.model))
        return torch.autocast(hardware.device().type, self.dtype, enabled=needed)

    def inputs(self, packed: ModelInput) -> dict[str, Any]:
        """The model's arguments for a packed micro-batch."""
        own = {"packed_layout": packed.layout, "packed_backend": self.attention.backend, "use_cache": False}
        return {"input_ids": packed.input_ids, "position_ids": packed.position_ids} | own | self._extra

    def from_hidden(self, model: nn.Module, packed: ModelInput, head: Callable[[Tensor], Any]) -> Any:
        """Runs the model with `head` in place of its own. That gets the hidden states of the scored positions."""

        def forward(**_: Any) -> Any:
            with self.autocast(always=True):
                return head(self._decode(packed))

        # The call still goes through the wrappers, whose hooks share gradients and gather shards.
        with architecture.replaced_forwards({self.base: forward}):
            return model(input_ids=packed.input_ids)

    def fuse(self) -> None:
        """Makes the blocks anew, if the route has any."""
        self.release()
        self.fused = None
        if self.route.path == "fused":
            self.fused = route.fuse(self.model, self.route, self.dtype)
            self._choose_kernels()

    def release(self) -> None:
        """Frees the dequantized weights. The next pass makes them again."""
        if self.fused:
            self.fused.release()

    def step_down(self, reason: str) -> None:
        """Takes the next plainer path."""
        self.route = route.Route("packed" if self.route.path == "fused" else "padded", reason)
        self.fuse()
        if not self.packed:
            self.attention = choice.choose(self.settings.attention, self.base, self.dtype, packed=False)
            self.base.set_attn_implementation(self.attention.stock_name)

    def _decode(self, packed: ModelInput) -> Tensor:
        """The hidden states of the scored positions, inside `computing`."""
        body = self.base.get_decoder() if self.fused else self.base.base_model
        hidden = body(**self.inputs(packed)).last_hidden_state.squeeze(0)
        return hidden if self.route.fuses_head else hidden[packed.scored]

    def _choose_kernels(self) -> None:
        from fa2_recipes.fused import attending

        assert self.fused is not None
        self.fused.scan = self.delta.scan
        self.fused.choose_kernels(partial(attending.choose, self.own_attention, self.attention.backend, self.dtype))

    def _keep_masks(self) -> None:
        """On padded rows flash-attn is always causal, so an image's tokens would not see its later ones."""
        if self.packed or not self.settings.images or self.attention.backend != "flash_attn":
            return
        if (vision := families.vision_of(self.base.config)) and not vision.both_ways(self.base.config):
            return
        reason = "on padded rows, flash-attn takes no mask for this model's images"
        if self.settings.attention != "auto":
            raise InputError(f"--attention flash_attn cannot be used: {reason}.", "Take --attention auto.")
        self.attention = choice.Choice("sdpa", reason)
        self.base.set_attn_implementation(self.attention.stock_name)

    def _renew(self) -> None:
        cached = self.fused.cached if self.fused else 0
        self.fuse()
        if self.fused:
            self.fused.cache(cached)

    def _each(
        self,
        rows: Sequence[Row],
        compute: Callable[[MicroBatch], Sequence[Tensor]],
        progress: Callable[[int], None] = lambda _: None,
    ) -> list[list[Tensor]]:
        if not rows:
            return []
        if media_of(rows):
            self.allow_images()
        self.check(rows[:2])
        read, (batches,) = self.split([Row(row.sequences, group=row.group) for row in rows])
        self.expect_images(media_of(row for batch in batches for row in batch.rows))
        found: dict[Row, list[Tensor]] = {}
        with self.running(), self.autocast():
            for batch in batches:
                values = compute(batch)
                found |= {row: list(values[at :: len(batch.rows)]) for at, row in enumerate(batch.rows)}
                progress(len(read) - len(found))
        return [found[row] for row in read]

    @contextmanager
    def unlabelled(self, batch: MicroBatch) -> Iterator[dict[str, Any]]:
        """Yields the stock model's arguments for padded rows. Call it inside."""
        padded = self._padded(batch)
        with self.images.padded(batch.sequences, padded["input_ids"]) as inputs:
            yield inputs | {"attention_mask": padded["attention_mask"], "use_cache": False}

    def _padded(self, batch: MicroBatch) -> dict[str, Tensor]:
        def padded(arrays: Iterator[Any], fill: int) -> Tensor:
            return pad_sequence(list(map(torch.from_numpy, arrays)), True, fill).long().to(hardware.device())

        return {
            "input_ids": padded(
                (one.ids for one in batch.sequences), self.base.config.get_text_config().pad_token_id or 0
            ),
            "attention_mask": padded((one.ids >= 0 for one in batch.sequences), 0),
            "labels": padded((one.labels for one in batch.sequences), IGNORED),
        }


def _at_scored(values: Tensor, batch: MicroBatch) -> list[Tensor]:
    return [one[sequence.scored] for one, sequence in zip(values, batch.sequences, strict=True)]

"""Runs the model on one micro-batch, by one of the three paths."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from fa2_recipes import architecture, hardware, internals
from fa2_recipes.attention import choice
from fa2_recipes.attention.interface import packed_attention, without_misleading_warnings
from fa2_recipes.batching.packing import Packed
from fa2_recipes.batching.rows import Row
from fa2_recipes.batching.splitting import MicroBatch
from fa2_recipes.config import TrainConfig
from fa2_recipes.config.objective import Objective
from fa2_recipes.execution import balancing, delta_nets, route
from fa2_recipes.precision.policy import without_input_copies

if TYPE_CHECKING:
    from fa2_recipes.fused.model import FusedModel

Scores = dict[str, Tensor]
"""The fields of TRL's fused head, such as `log_probs` and `label_mask`, or a score head's `logits`.

Each is `[sequences, tokens]`.
"""


class Runner:
    """`padded` runs TRL's own collator and forward pass on some rows."""

    def __init__(
        self,
        model: nn.Module,
        config: TrainConfig,
        objective: Objective,
        dtype: torch.dtype,
        padded: Callable[[nn.Module, list[Row]], Scores],
        router_logits: bool,
    ) -> None:
        self.model, self.base = model, architecture.base_of(model)
        self.config, self.objective, self.dtype = config, objective, dtype
        self.route = route.choose(model, config, objective)
        self.attention = choice.choose(config.attention, self.base, dtype, self.packed)
        self.fused: FusedModel | None = None
        self.own_attention = config.attention == "auto"
        """Whether the fused blocks may take our attention kernels where those are better than the back end's."""
        self.delta = delta_nets.DeltaNets(self.base)
        self._padded = padded
        self._extra = {"output_router_logits": True} if router_logits else {}
        self._stock_layers = _checkpointable(self.base)

    @property
    def packed(self) -> bool:
        return self.route.path != "padded"

    def fuse(self) -> None:
        """Makes the blocks anew, if the route has any."""
        self.release()
        self.fused = None
        if self.route.path == "fused":
            from fa2_recipes.fused import attending

            self.fused = route.fuse(self.model, self.route, self.dtype)
            self.fused.scan = self.delta.scan
            self.fused.choose_kernels(partial(attending.choose, self.own_attention, self.attention.backend, self.dtype))

    def release(self) -> None:
        """Frees the dequantized weights. The next pass makes them again."""
        if self.fused:
            self.fused.release()

    def step_down(self, reason: str) -> None:
        """Takes the next plainer path."""
        self.route = route.Route("packed" if self.route.path == "fused" else "padded", reason)
        self.fuse()
        if not self.packed:
            self.attention = choice.choose(self.config.attention, self.base, self.dtype, packed=False)
            self.base.set_attn_implementation(self.attention.stock_name)

    def recompute(self, count: int, total: int, offload: bool, tiles: int = 1) -> None:
        """The next passes recompute the first `count` of the `total` layers. Only the fused path has `tiles`."""
        if self.fused:
            self.fused.recomputed, self.fused.offload, self.fused.tiles = count, offload, tiles
            return
        for index, layer in enumerate(self._stock_layers):
            is_on = index * total < count * len(self._stock_layers)
            internals.set_checkpointing(layer, is_on, partial(_checkpoint, offload))

    @contextmanager
    def running(self) -> Iterator[None]:
        """Wraps the forward and backward passes: recomputed layers must find the model as it was."""
        with ExitStack() as stack:
            stack.enter_context(packed_attention(self.base) if self.packed else without_misleading_warnings())
            stack.enter_context(architecture.replaced_forwards(self.delta.forwards() if self.packed else {}))
            is_all_fused = self.fused is not None and self.fused.is_whole
            if not is_all_fused and self.dtype != torch.float32 and self.config.method == "lora":
                stack.enter_context(without_input_copies(self.model))
            yield

    def autocast(self) -> torch.autocast:
        """For a model that accelerate has not yet given autocast, as in an evaluation before training."""
        needed = self.dtype != torch.float32 and not internals.has_autocast(self.model)
        return torch.autocast(hardware.device().type, self.dtype, enabled=needed)

    def scores(self, model: nn.Module, batch: MicroBatch) -> Scores:
        """The forward pass through `model`, which is our model inside any wrappers."""
        if not self.packed:
            return self._padded(model, batch.rows)
        packed = batch.packed
        with ExitStack() as stack:
            whole = stack.enter_context(balancing.measured(self.base, packed)) if self._extra else {}
            if self.fused:
                stack.enter_context(self.fused.computing(packed))
            if self.route.fuses_head or self.objective.head == "score":
                # The call still goes through the wrappers, whose hooks share gradients and gather shards.
                with architecture.replaced_forwards({self.base: partial(self._with_own_head, packed)}):
                    per_token = model(input_ids=packed.input_ids)
            else:
                outputs = model(**self._inputs(packed), shift_labels=packed.shift_labels, fused_lm_head=True)
                per_token = {name: values[0, packed.scored] for name, values in outputs.items() if values.dim() == 2}
        return {name: packed.spread(values) for name, values in per_token.items()} | whole

    def _inputs(self, packed: Packed) -> dict[str, Any]:
        return {
            "input_ids": packed.input_ids,
            "position_ids": packed.position_ids,
            "packed_layout": packed.layout,
            "packed_backend": self.attention.backend,
            **self._extra,
        }

    def _with_own_head(self, packed: Packed, **_: Any) -> Scores:
        with torch.autocast(hardware.device().type, self.dtype, enabled=self.dtype != torch.float32):
            body = self.base.get_decoder() if self.fused else self.base.base_model
            hidden = body(**self._inputs(packed), use_cache=False).last_hidden_state.squeeze(0)
            if self.fused and self.objective.head == "tokens":
                return self.fused.score_tokens(hidden, packed, self.objective.temperature)
            logits = self.base.score(hidden if self.fused else hidden[packed.scored])[:, 0].float()
        return {"logits": logits, "label_mask": torch.ones_like(logits, dtype=torch.bool)}


def _checkpointable(base: Any) -> list[nn.Module]:
    if not base.supports_gradient_checkpointing:
        return []
    modules = [module for module in base.modules() if hasattr(module, "gradient_checkpointing")]
    # Older models keep one switch for all layers, on the module that holds them.
    holders = [module for module in modules if isinstance(module, type(base.base_model) | type(base.get_decoder()))]
    return [module for module in modules if module not in holders] or holders


def _checkpoint(offload: bool, function: Callable[..., Any], *args: Any) -> Any:
    with ExitStack() as stack:
        if offload and hardware.device().type == "cuda":
            stack.enter_context(save_on_cpu(pin_memory=True))
        return checkpoint(function, *args, use_reentrant=False)

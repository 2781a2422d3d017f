"""Runs the model on one micro-batch, by the fastest path that was shown to be right, inside the memory budget."""

import dataclasses
import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from datasets import Dataset
from peft.helpers import disable_input_dtype_casting
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from fa2_recipes import architecture, console, hardware, processes
from fa2_recipes.attention import choice
from fa2_recipes.attention.interface import packed_attention, without_misleading_warnings
from fa2_recipes.batching.rows import Row, fetch
from fa2_recipes.batching.splitting import MicroBatch, size, split
from fa2_recipes.config import TrainConfig
from fa2_recipes.config.objective import Objective
from fa2_recipes.config.train import parse_size
from fa2_recipes.execution import memory, route, selfcheck

if TYPE_CHECKING:
    from fa2_recipes.fused.decoder import FusedModel

Scores = dict[str, Tensor]
"""The fields of TRL's fused head, such as `log_probs` and `label_mask`, each `[sequences, tokens]`."""

# A CPU gains nothing from larger products, and its caches lose.
_CPU_TOKENS = 2048


class Engine:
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
        self._padded = padded
        self._extra = {"output_router_logits": True} if router_logits else {}
        self._layers: list[Any] = []

    @property
    def packed(self) -> bool:
        return self.route.path != "padded"

    def start(self, datasets: list[Dataset]) -> None:
        """Checks the path against the plain modules, plans the memory, and tries the worst micro-batch."""
        self.budget = min(processes.gather(self._budget()))
        hardware.limit_memory(self.budget)
        device = hardware.device()
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            selfcheck.settle(self, fetch(datasets[0], range(min(2, len(datasets[0])))))
            console.say("attention", f"{self.attention.backend}: {self.attention.reason}")
            if self.fused and self.fused.attend.own_backward:
                console.say("attention", "its backward pass in Triton, which is faster on this GPU")
            console.say("path", str(self.route))
            self._prepare_recomputing()
            self.footprint, self.workload = route.needs(
                self.model, self.config, self.objective, self.route.path, self.dtype, datasets, processes.count()
            )
            most = _CPU_TOKENS if device.type == "cpu" else 2**30
            self.use(memory.choose(self.footprint, self.workload, self.budget, most))
            # Shards are gathered by collective calls, from which one process cannot back out alone.
            if device.type == "cuda" and self.config.strategy == "ddp":
                while not all(processes.gather(self._worst_fits())):
                    self.shrink(self.workload.worst(self.plan.capacity))
        threshold = architecture.rotary_threshold(self.base.config.get_text_config())
        if threshold and any(len(tokens.ids) > threshold for tokens in self.workload.worst(1)[0].sequences):
            console.warn(
                f"a row past {threshold:,} tokens rescales this model's rotary embedding for its whole micro-batch, "
                f"so the updates depend on how steps are split. --max_length {threshold} avoids that"
            )
        source = "--max_memory" if self.config.max_memory else "what is free"
        console.say("memory", f"{self.plan.describe(self.workload)}: fastest in {memory.gib(self.budget)}, {source}")

    def use(self, plan: memory.Plan) -> None:
        self.plan = plan
        self._ready: tuple[list[Row], list[MicroBatch]] = ([], [])
        if self.fused:
            self.fused.cache(plan.cached)

    def shrink(self, rows: list[Row]) -> None:
        """After running out of memory on `rows`: takes a plan that needs less, or raises if there is none."""
        gc.collect()
        torch.cuda.empty_cache()
        tokens = max(size(batch.rows, self.packed) for batch in split(rows, self.plan.capacity, self.packed)[0])
        floor = memory.least(self.footprint, self.workload)
        if self.plan.budget <= floor:
            raise memory.too_little(self.footprint, self.workload, self.budget, measured=True)
        # The count was too low, so it is asked to fit in less.
        budget = floor + int(0.8 * (self.plan.peak(tokens) - floor))
        budget = budget if budget > 1.01 * floor else floor
        self.use(memory.choose(self.footprint, self.workload, budget, self.plan.capacity))

    def split(self, rows: list[Row]) -> list[MicroBatch]:
        """This process's micro-batches of one step."""
        if rows is not self._ready[0]:
            self._ready = rows, split(rows, self.plan.capacity, self.packed, processes.count())[processes.rank()]
        return self._ready[1]

    def get_ready(self, rows: list[Row]) -> None:
        """Splits and packs the next step while the GPU is still busy with this one."""
        for batch in self.split(rows) if rows and self.packed else ():
            batch.packed  # noqa: B018

    @contextmanager
    def running(self) -> Iterator[None]:
        """Wraps the forward and backward passes: recomputed layers must find the model as it was."""
        with ExitStack() as stack:
            if self.route.path == "padded":
                stack.enter_context(without_misleading_warnings())
            if self.route.path == "packed":
                stack.enter_context(packed_attention(self.base))
            if self.route.path != "fused" and self.dtype != torch.float32 and self.config.method == "lora":
                # PEFT would copy each layer's input to fp32, only for autocast to copy it back.
                stack.enter_context(disable_input_dtype_casting(self.model))
            yield

    def arrange(self, batch: MicroBatch) -> None:
        """Sets which layers are recomputed for `batch`."""
        tokens = batch.packed.input_ids.size(1) if self.packed else size(batch.rows, packed=False)
        recomputed, offload = self.plan.recompute(tokens)
        if self.fused:
            self.fused.recomputed, self.fused.offload = recomputed, offload
        for index, layer in enumerate(self._layers):
            layer.gradient_checkpointing = index * self.footprint.layers < recomputed * len(self._layers)
            layer._gradient_checkpointing_func = partial(_checkpoint, offload)

    def scores(self, model: nn.Module, batch: MicroBatch) -> Scores:
        """The forward pass through `model`, which is our model inside any wrappers."""
        if not self.packed:
            return self._padded(model, batch.rows)
        packed = batch.packed
        if self.fused:
            per_token, whole = model(fused_batch=packed), {}
        else:
            outputs = model(
                input_ids=packed.input_ids,
                position_ids=packed.position_ids,
                shift_labels=packed.shift_labels,
                fused_lm_head=True,
                packed_layout=packed.layout,
                packed_backend=self.attention.backend,
                **self._extra,
            )
            per_token = {name: values[0, packed.scored] for name, values in outputs.items() if values.dim() == 2}
            whole = {name: value for name, value in outputs.items() if name == "aux_loss"}
        return {name: packed.spread(values) for name, values in per_token.items()} | whole

    def step_down(self, reason: str) -> None:
        """Takes the next plainer path."""
        if self.fused:
            self.fused.remove()
            self.fused = None
        self.route = route.Route("packed" if self.route.path == "fused" else "padded", reason)
        if not self.packed:
            self.attention = choice.choose(self.config.attention, self.base, self.dtype, packed=False)
            self.base.set_attn_implementation(self.attention.stock_name)

    def record(self) -> dict[str, Any]:
        """What was chosen, for run.json."""
        recomputed, offload = self.plan.recompute(self.workload.typical(self.plan.capacity))
        return {
            **dataclasses.asdict(self.route),
            "attention": self.attention.backend,
            "memory_budget": self.budget,
            "micro_batch_tokens": self.plan.capacity,
            "recomputed_layers": recomputed,
            "offload": offload,
            "cached_layers": self.plan.cached,
            "planned_peak_memory": self.plan.highest(self.workload),
        }

    def autocast(self) -> torch.autocast:
        """For a model that accelerate has not yet given autocast, as in an evaluation before training."""
        needed = self.dtype != torch.float32 and not getattr(self.model, "_is_accelerate_prepared", False)
        return torch.autocast(hardware.device().type, self.dtype, enabled=needed)

    def _budget(self) -> int:
        available = hardware.available_memory()
        asked = parse_size(self.config.max_memory) if self.config.max_memory else available
        if asked > available:
            console.warn(f"--max_memory is {self.config.max_memory}, but only {memory.gib(available)} is free")
        return min(asked, available)

    def _prepare_recomputing(self) -> None:
        if not self.fused and self.base.supports_gradient_checkpointing:
            self._layers = [module for module in self.base.modules() if hasattr(module, "gradient_checkpointing")]
            # Older models keep one switch for all layers, on the module that holds them.
            holders = [module for module in self._layers if isinstance(module, type(self.base.base_model))]
            self._layers = [module for module in self._layers if module not in holders] or holders

    def _worst_fits(self) -> bool:
        batch = MicroBatch(self.workload.worst(self.plan.capacity))
        self.model.train()
        try:
            # Stands in for the gradients and the optimizer's state, which exist from the first step on.
            share = 1 if self.fused else 2 / 3
            state = torch.empty(int(share * self.footprint.state), dtype=torch.uint8, device=hardware.device())
            self.arrange(batch)
            with self.running():
                with self.autocast():
                    scores = self.scores(self.model, batch)
                next(values for values in scores.values() if values.requires_grad).mean().backward()
            del state
        except torch.OutOfMemoryError:
            return False
        finally:
            self.model.zero_grad()
        return True


def _checkpoint(offload: bool, function: Callable[..., Any], *args: Any) -> Any:
    with ExitStack() as stack:
        if offload and hardware.device().type == "cuda":
            stack.enter_context(save_on_cpu(pin_memory=True))
        return checkpoint(function, *args, use_reentrant=False)

"""The forward pass of a training run, with a plan that fits its backward pass and its optimizer into the budget."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from datasets import Dataset
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from fa2_recipes import parallel
from fa2_recipes.batching.packing import ModelInput
from fa2_recipes.batching.sequences import Row
from fa2_recipes.batching.splitting import MicroBatch, Step, size
from fa2_recipes.batching.steps import fetch
from fa2_recipes.config import TrainConfig
from fa2_recipes.config.objective import Objective
from fa2_recipes.config.train import parse_size
from fa2_recipes.errors import first_line
from fa2_recipes.execution import fp8_check, memory, route
from fa2_recipes.execution.forward import FEW_TOKENS, Forward
from fa2_recipes.execution.workload import as_trained, has_images, media_of
from fa2_recipes.inspection import internals
from fa2_recipes.models import vision_tower
from fa2_recipes.system import hardware, processes
from fa2_recipes.terminal import console

if TYPE_CHECKING:
    from fa2_recipes.execution.replay import Replayer


class PlannedForward(Forward):
    """Call `start` once the weights are final."""

    def __init__(
        self, model: nn.Module, dtype: torch.dtype, config: TrainConfig, objective: Objective, router_logits: bool
    ) -> None:
        super().__init__(model, dtype, route.ForwardSettings.of(config, objective, router_logits))
        self.config, self.objective = config, objective
        self.needs: memory.Needs = memory.needs
        self._stock_layers = _checkpointable(self.base)
        self.replayer: Replayer | None = None
        self._replays = False

    @property
    def capacity(self) -> int:
        return self.plan.capacity

    def everywhere(self, value: Any) -> list[Any]:
        return processes.gather(value)

    def room(self) -> int:
        """What the plan leaves for activations. Unlike the free memory, that is the same after a resume."""
        return self.plan.room

    def start(self, datasets: list[Dataset]) -> None:
        """Checks the path against the stock modules, plans the memory, and tries the worst micro-batch."""
        self.budget = budget = min(processes.gather(self._budget()))
        host = min(processes.gather(hardware.offload_memory()))
        hardware.limit_memory(self.budget)
        device = hardware.device()
        if has_images(datasets):
            self.allow_images()
        with hardware.same_random_state():
            rows = as_trained(fetch(datasets[0], range(min(2, len(datasets[0])))), self.objective)[:2]
            wants_fp8 = self.route.fp8
            # FP8's rounding would hide a wrong description from the self-check.
            self.route = replace(self.route, fp8=False)
            with torch.enable_grad():
                self.check(rows, compares_blank=self.objective.needs_reference and route.keeps_start(self.config))
            self._fp8 = {"fp8": fp8_check.settle(self, rows, self.objective.needs_reference)} if wants_fp8 else {}
            console.say("attention", f"{self.attention.backend}: {self.attention.reason}")
            for head_size, kernels in self._own_kernels().items():
                console.say("attention", f"for heads of size {head_size}, {kernels}, which is faster here")
            if self._scan():
                console.say("delta net", str(self.delta))
            console.say("path", str(self.route))
            self.footprint, self.workload = self.needs(
                self.model, self.config, self.objective, self.route, self.dtype, datasets, processes.count()
            )
            most = FEW_TOKENS if device.type == "cpu" else 2**30
            self.use(memory.choose(self.footprint, self.workload, budget, most, host))
            # Shards are gathered by collective calls, from which one process cannot back out alone.
            if device.type == "cuda" and not parallel.named(self.config.strategy).shards_state:
                while not all(processes.gather(self._worst_fits())):
                    self.shrink(self.workload.worst(self.plan.capacity))
        source = "--max_memory" if self.config.max_memory else "what is free"
        console.say("memory", f"{self.plan.describe(self.workload)}: fastest in {memory.gib(budget)}, {source}")
        if device.type == "cuda":
            self.plan_replay()

    def use(self, plan: memory.Plan) -> None:
        self.plan, self.replayer = plan, None
        self._ready: tuple[list[Row], Step] | None = None
        if self.fused:
            self.fused.cache(plan.cached)

    def plan_replay(self) -> None:
        """Replays the small training passes from now on, if that is possible and their memory can be spared."""
        # Sampling needs all the room in each step, and shards are gathered anew in each pass.
        if not self.fused or self.objective.answers or self.settings.images or self.config.strategy != "ddp":
            return
        from fa2_recipes.execution import replay

        spared = self.plan.spare_tokens(self.workload)
        useful = min(int(replay.MOST_WORK / self.footprint.layer_weights), spared)
        obstacle = self.fused.taping_obstacle() or ("" if spared else "the budget has no memory to spare for it")
        if obstacle:
            console.say("replay", f"none, as {obstacle}")
        elif useful:
            self.replayer = replay.Replayer(self.fused, super()._decode, useful)
            console.say("replay", f"passes of up to {useful:,} tokens are replayed as CUDA graphs, to spare the host")

    def computing(self, packed: ModelInput) -> AbstractContextManager[None]:  # type: ignore[override]
        if self.replayer and not self.model.training:
            # An evaluation may need the memory.
            self.replayer.release()
        self._replays = bool(self.replayer and self.model.training and self.replayer.takes(self.fused, packed))
        return nullcontext() if self._replays else super().computing(packed)

    def _decode(self, packed: Any) -> torch.Tensor:
        if not (self._replays and self.replayer):
            return super()._decode(packed)
        try:
            play = self.replayer.prepare(packed)
        except RuntimeError as error:
            self.replayer = None
            console.say("replay", f"given up, as the pass cannot be recorded: {first_line(error)}")
        else:
            return play()
        with super().computing(packed):
            return super()._decode(packed)

    def release(self) -> None:
        super().release()
        if self.replayer:
            self.replayer.release()

    def shrink(self, rows: list[Row]) -> None:
        """After running out of memory on `rows`: takes a plan that needs less, or raises if there is none."""
        self.replayer = None
        gc.collect()
        torch.cuda.empty_cache()
        # As one process would split them, so that all processes take the same plan.
        tokens = max(size(batch.rows, self.packed) for batch in self.split(rows)[1][0])
        host = self.plan.host
        floor = memory.least(self.footprint, self.workload, host)
        if self.plan.budget <= floor:
            raise memory.too_little(self.footprint, self.workload, self.budget or floor, host, measured=True)
        # The count was too low, so it is asked to fit in less.
        budget = floor + int(0.8 * (self.plan.peak(tokens) - floor))
        budget = budget if budget > 1.01 * floor else floor
        self.use(memory.choose(self.footprint, self.workload, budget, self.plan.capacity, host))

    def step(self, rows: list[Row]) -> Step:
        """One optimizer step's rows as the objective and the head read them, with this process's micro-batches."""
        if self._ready is None or rows is not self._ready[0]:
            read, shares = self.split(list(map(self.objective.prepare, rows)), processes.count())
            self._ready = rows, Step(read, shares[processes.rank()])
        return self._ready[1]

    def read_ahead(self, item: dict[str, Any]) -> None:
        """Starts to decode this process's images of an item of `Steps`, and of the next one."""
        if not self.settings.images:
            return
        steps = [rows for rows in (item["rows"], item["upcoming"]() if "upcoming" in item else []) if rows]
        # Prompts are shared out only once they have their answers.
        if all(row.sequences[0].mask.any() for rows in steps for row in rows):
            shares = [self.step(steps[0]).batches]
            if processes.count() > 1:
                shares += [self.split(rows, processes.count())[1][processes.rank()] for rows in steps[1:]]
            steps[: len(shares)] = [[row for batch in share for row in batch.rows] for share in shares]
        self.expect_images(media_of(row for rows in steps for row in rows))

    def get_ready(self, rows: list[Row]) -> None:
        """Splits and packs the next step while the GPU is still busy with this one."""
        for batch in self.step(rows).batches if rows and self.packed else ():
            batch.packed  # noqa: B018

    def arrange(self, batch: MicroBatch) -> None:
        """Sets what is recomputed, offloaded and tiled for `batch`."""
        tokens = batch.packed.input_ids.size(1) if self.packed else size(batch.rows, packed=False)
        recomputed, offload, tiles = self.plan.saving(tokens)
        self.recompute(recomputed, self.footprint.layers, offload, tiles)

    def recompute(self, count: int, total: int, offload: bool, tiles: int = 1) -> None:
        """The next passes recompute the first `count` of the `total` layers. Only the fused path has `tiles`."""
        if self.fused:
            self.fused.recomputed, self.fused.offload, self.fused.tiles = count, offload, tiles
            return
        for index, layer in enumerate(self._stock_layers):
            is_on = index * total < count * len(self._stock_layers)
            internals.set_checkpointing(layer, is_on, partial(_checkpoint, offload))

    def record(self) -> dict[str, Any]:
        """What was chosen, for run.json."""
        recomputed, offload, _ = self.plan.saving(self.workload.typical(self.plan.capacity))
        return {
            "path": self.route.path,
            "reason": self.route.reason,
            "attention": self.attention.backend,
            "attention_by_head_size": {str(size): str(kernels) for size, kernels in self._own_kernels().items()},
            **({"delta_net": str(self.delta)} if self._scan() else {}),
            **self._fp8,
            "memory_budget": self.budget,
            "micro_batch_tokens": self.plan.capacity,
            "recomputed_layers": recomputed,
            "offload": offload,
            "tiles": self.plan.saving(self.workload.most(self.plan.capacity)).tiles,
            "replayed_tokens": self.replayer.most_tokens if self.replayer else 0,
            "cached_layers": self.plan.cached,
            "planned_peak_memory": self.plan.highest(self.workload),
        }

    def trial_loss(self, batch: MicroBatch) -> torch.Tensor:
        """A loss that takes as much memory as the objective's, to try the plan with."""
        return self.scores(self.model, batch)[self.head.field].mean()

    def _scan(self) -> bool:
        """Whether the model has delta nets that take a scan of our choice."""
        return self.packed and bool(self.delta.modules)

    def _own_kernels(self) -> dict[int, Any]:
        """For each head size at which the fused blocks take other kernels than the back end's."""
        found = self.fused.attention_kernels() if self.fused else {}
        return {size: kernels for size, kernels in found.items() if str(kernels) != self.attention.backend}

    def _budget(self) -> int:
        available = hardware.available_memory()
        asked = parse_size(self.config.max_memory) if self.config.max_memory else available
        if asked > available:
            console.warn(f"--max_memory is {self.config.max_memory}, but only {memory.gib(available)} is free")
        return min(asked, available)

    def _worst_fits(self) -> bool:
        batch = MicroBatch(self.split(self.workload.worst(self.plan.capacity))[0])
        self.model.train()
        try:
            # As in any later micro-batch, there are gradients already, and Adam's two moments.
            state = torch.empty(2 * self.footprint.state // 3, dtype=torch.uint8, device=hardware.device())
            for weight in self.model.parameters():
                weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
            self.arrange(batch)
            with self.running():
                self.trial_loss(batch).backward()
            del state
        except torch.OutOfMemoryError:
            return False
        finally:
            self.model.zero_grad()
        return True


def _checkpointable(base: Any) -> list[nn.Module]:
    if not base.supports_gradient_checkpointing:
        return []
    tower = vision_tower.modules(base)
    modules = [module for module in base.modules() if hasattr(module, "gradient_checkpointing") and module not in tower]
    # Older models keep one switch for all layers, on the module that holds them.
    holders = [module for module in modules if isinstance(module, type(base.base_model) | type(base.get_decoder()))]
    return [module for module in modules if module not in holders] or holders


def _checkpoint(offload: bool, function: Callable[..., Any], *args: Any) -> Any:
    with save_on_cpu(pin_memory=True) if offload and hardware.device().type == "cuda" else nullcontext():
        return checkpoint(function, *args, use_reentrant=False)

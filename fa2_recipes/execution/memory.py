"""Spends a memory budget on speed: how large a micro-batch is, and what is kept, recomputed, offloaded or tiled."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from datasets import Dataset
from torch import nn

from fa2_recipes.config import TrainConfig
from fa2_recipes.config.objective import Objective
from fa2_recipes.errors import InputError
from fa2_recipes.execution.footprint import TILES, Footprint, Saving, measure
from fa2_recipes.execution.route import Route
from fa2_recipes.execution.workload import Workload

# Past 16,384 tokens the products get no faster.
_CAPACITIES = (16384, 12288, 8192, 6144, 4096, 3072, 2048, 1536, 1024, 512, 256, 64)
# Tiles of a shorter row would be slow products, and would save little.
_LEAST_TILED = _CAPACITIES[0]
# The rest of the budget is for the allocator's gaps and the count's error.
_USABLE = 0.96
# What each choice costs in time, against a forward and backward pass of 1.
# The fused blocks offload beside their own work. The stock modules wait for each copy.
_RECOMPUTING, _OFFLOADING_BESIDE, _OFFLOADING, _TILING = 0.4, 0.04, 0.3, 0.05
# With fewer tokens times weights than this, a fast GPU finishes a layer before Python has launched the next.
# FP8's products end sooner and need more launches. Its figure is fitted to the stored cells of the 8B shape.
_LEAST_WORK, _LEAST_FP8_WORK = 4e11, 7.5e11
# What each micro-batch costs beyond its tokens, in tokens: small products and launches; dequantizing twice.
_LAUNCHING, _DEQUANTIZING = 400, 260

Needs = Callable[..., tuple[Footprint, Workload]]
"""`needs`, or a function with its arguments that also counts a teacher."""


def gib(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count < 10 * 2**30 else f"{count / 2**30:.1f} GiB"


def _savings(footprint: Footprint, tokens: int) -> Iterator[Saving]:
    """Those that a micro-batch can take, from the fastest to the smallest."""
    yield from map(Saving, range(footprint.layers + 1))
    yield Saving(footprint.layers, offload=True)
    if footprint.tiled and tokens > _LEAST_TILED:
        yield from (Saving(footprint.layers, offload, TILES) for offload in (False, True))


@dataclass(frozen=True)
class Plan:
    footprint: Footprint
    budget: int
    capacity: int
    """The most tokens in a micro-batch. A longer row goes alone."""
    cached: int
    """The layers whose weights stay dequantized."""
    host: float = math.inf
    """The host's memory that offloading may take."""

    @property
    def room(self) -> int:
        """The bytes beside the weights, the optimizer's state and the buffers."""
        return int(_USABLE * self.budget) - self.footprint.fixed(self.cached)

    def saving(self, tokens: int) -> Saving:
        """For one micro-batch: the fastest saving that fits, or else the last that the host has room for."""
        for saving in _savings(self.footprint, tokens):
            if self.footprint.offloaded(tokens, saving) <= self.host:
                found = saving
                if self.footprint.need(tokens, saving, self.cached) <= _USABLE * self.budget:
                    break
        return found

    def peak(self, tokens: int) -> int:
        return self.footprint.need(tokens, self.saving(tokens), self.cached)

    def offloaded(self, workload: Workload) -> int:
        """The host's memory that the largest micro-batch takes."""
        tokens = workload.most(self.capacity)
        return self.footprint.offloaded(tokens, self.saving(tokens))

    def highest(self, workload: Workload) -> int:
        """The peak of the whole run. A smaller micro-batch may need more, because it keeps more."""
        typical, worst = workload.typical(self.capacity), workload.most(self.capacity)
        peaks = [self.peak(tokens) for tokens in range(worst, min(typical, worst) - 1, -max(worst // 64, 1))]
        return max(*peaks, self.footprint.fixed(self.cached) + min(self.footprint.step_cache, self.room))

    def spare_tokens(self, workload: Workload) -> int:
        """The most tokens whose activations could stay reserved beside the run's peak. The gaps take a third."""
        spare, fixed = _USABLE * self.budget - self.highest(workload), self.footprint.fixed(self.cached)
        sizes = range(_CAPACITIES[0], 0, -128)
        return next((n for n in sizes if 1.5 * (self.footprint.need(n, Saving(0), self.cached) - fixed) <= spare), 0)

    def describe(self, workload: Workload) -> str:
        layers, offload, _ = self.saving(workload.typical(self.capacity))
        total, tiles = self.footprint.layers, self.saving(workload.most(self.capacity)).tiles
        longer = " or one longer row" if workload.most(1) > self.capacity else ""
        choices = [f"micro-batches of up to {self.capacity:,} tokens{longer}", f"{layers} of {total} layers recomputed"]
        choices += ["their inputs offloaded"] if offload else []
        choices += [f"the longest row in {tiles} tiles"] if tiles > 1 else []
        choices += [f"up to {gib(away)} of the host's memory"] if (away := self.offloaded(workload)) else []
        choices += [f"{self.cached} kept dequantized"] if self.cached else []
        return ", ".join(choices)

    def cost(self, workload: Workload) -> float:
        """The time for each token, where 1 is a forward and backward pass that saves nothing and never waits."""
        tokens = workload.typical(self.capacity)
        layers, offload, tiles = self.saving(tokens)
        total = self.footprint.layers
        # For a row that needs tiles, dequantizing takes too little of the time to spend memory on.
        fixed = _LAUNCHING + _DEQUANTIZING * (1 - self.cached / total * (tiles == 1))
        offloading = offload * (_OFFLOADING_BESIDE if self.footprint.buffers else _OFFLOADING)
        least_work = _LEAST_FP8_WORK if self.footprint.fp8 else _LEAST_WORK
        waiting = max(least_work / (tokens * self.footprint.layer_weights), 1)
        return (1 + _RECOMPUTING * layers / total + offloading + _TILING * (tiles > 1)) * waiting + fixed / tokens


def needs(
    model: nn.Module,
    config: TrainConfig,
    objective: Objective,
    route: Route,
    dtype: torch.dtype,
    datasets: list[Dataset],
    processes: int,
) -> tuple[Footprint, Workload]:
    """What a plan is made from. `model` holds its adapter, and may be on the meta device."""
    workload = Workload(datasets, objective, config.batch_size, processes, route.path != "padded")
    return measure(model, config, objective, route, dtype, workload, processes), workload


def least(footprint: Footprint, workload: Workload, host: float = math.inf) -> int:
    """The smallest budget that works, if offloading may take `host` bytes."""
    tokens = workload.most(_CAPACITIES[-1])
    allowed = (saving for saving in _savings(footprint, tokens) if footprint.offloaded(tokens, saving) <= host)
    training = min(footprint.need(tokens, saving) for saving in allowed)
    return int(max(training, footprint.fixed(0) + footprint.least_cache) / _USABLE) + 1


def choose(
    footprint: Footprint, workload: Workload, budget: int, most_tokens: int = _CAPACITIES[0], host: float = math.inf
) -> Plan:
    """The fastest plan whose worst micro-batch fits `budget`, and offloads at most `host` bytes."""
    plans = []
    for capacity in (capacity for capacity in _CAPACITIES if capacity <= max(most_tokens, _CAPACITIES[-1])):
        worst = workload.most(capacity)
        for cached in range(len(footprint.buffers) or 1):
            plan = Plan(footprint, budget, capacity, cached, host)
            if plan.peak(worst) <= _USABLE * budget and plan.room >= footprint.least_cache:
                plans.append(plan)
    if not plans:
        raise too_little(footprint, workload, budget, host)
    return min(plans, key=lambda plan: plan.cost(workload))


def too_little(
    footprint: Footprint, workload: Workload, budget: int, host: float, *, measured: bool = False
) -> InputError:
    tokens, smallest = workload.most(1), least(footprint, workload, host)
    if not measured and least(footprint, workload) <= budget:
        away = Plan(footprint, budget, _CAPACITIES[-1], cached=0).offloaded(workload)
        return InputError(
            f"To fit in {gib(budget)}, the longest row ({tokens:,} tokens) offloads {gib(away)} to the host, "
            f"which has {gib(host)} free for this process.",
            f"Free the host's memory, cut the rows with --max_length, or raise --max_memory to {gib(smallest)}.",
        )
    estimate = gib(smallest)
    cause = (
        f"Out of memory at the smallest settings. The estimate was {estimate}"
        if measured
        else f"It needs about {estimate}"
    )
    fix = f"Raise --max_memory, or cut the rows with a --max_length below {tokens:,}"
    return InputError(
        f"Training does not fit in {gib(budget)}. {cause}: "
        f"{gib(footprint.weights)} of weights, {gib(footprint.state)} of gradients and optimizer state, "
        f"and the rest for the longest row ({tokens:,} tokens).",
        f"{fix}{''.join(f', or take {flag}' for flag in footprint.remedies)}.",
    )

"""Spends a memory budget on speed: how large a micro-batch is, and what is kept, recomputed, offloaded or tiled."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from datasets import Dataset
from torch import nn

from fa2_recipes.batching.rows import Row, Steps, longest
from fa2_recipes.batching.splitting import size
from fa2_recipes.config import TrainConfig
from fa2_recipes.config.objective import Objective
from fa2_recipes.errors import InputError
from fa2_recipes.execution.footprint import TILES, Footprint, Saving, measure
from fa2_recipes.execution.route import Route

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
_LEAST_WORK = 4e11
# What each micro-batch costs beyond its tokens, in tokens: small products and launches; dequantizing twice.
_LAUNCHING, _DEQUANTIZING = 400, 260


def gib(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count < 10 * 2**30 else f"{count / 2**30:.1f} GiB"


class Workload:
    """The micro-batches that one process will meet."""

    def __init__(
        self, datasets: list[Dataset], batch_size: int, processes: int, packed: bool, scores_prompt: bool = False
    ) -> None:
        def computed(rows: list[Row]) -> list[Row]:
            # Pairs whose prompts are scored cannot share a system turn.
            return [row.with_prompt_scored() for row in rows] if scores_prompt else rows

        self.packed = packed
        self._worst: dict[int, list[Row]] = {}
        sample = [computed(step["rows"]) for step in itertools.islice(Steps(datasets[0], batch_size, seed=0), 8)]
        tokens, sampled = sum(size(rows, packed) for rows in sample), sum(map(len, sample))
        self._row_tokens, self._step_rows = tokens / sampled, -(-sampled // (len(sample) * processes))
        self.keys_per_token = sum(row.length for rows in sample for row in rows) / tokens if packed else 1.0
        count = -(-batch_size // processes)
        rows = [row for dataset in datasets for row in computed(longest(dataset, count))]
        self._longest = sorted(rows, key=lambda row: size([row], packed), reverse=True)[:count]

    def typical(self, capacity: int) -> int:
        """The tokens in a usual micro-batch. It holds whole rows, and one even if that passes `capacity`."""
        batches = -(-self._step_rows // max(capacity // self._row_tokens, 1))
        return int(self._row_tokens * self._step_rows / batches)

    def worst(self, capacity: int) -> list[Row]:
        """The largest micro-batch: the longest rows, as many as fit."""
        if capacity not in self._worst:
            rows = self._worst[capacity] = self._longest[:1]
            for row in self._longest[1:]:
                if size([*rows, row], self.packed) > capacity:
                    break
                rows.append(row)
            # A shorter row may fill what the next long one would have overflowed.
            rows += [row for row in self._longest[len(rows) :] if size([*rows, row], self.packed) <= capacity][:1]
        return self._worst[capacity]

    def most(self, capacity: int) -> int:
        """The tokens in the largest micro-batch."""
        return size(self.worst(capacity), self.packed)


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
        return max(self.peak(tokens) for tokens in range(worst, min(typical, worst) - 1, -max(worst // 64, 1)))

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
        tokens = workload.typical(self.capacity)
        layers, offload, tiles = self.saving(tokens)
        total = self.footprint.layers
        # For a row that needs tiles, dequantizing takes too little of the time to spend memory on.
        fixed = _LAUNCHING + _DEQUANTIZING * (1 - self.cached / total * (tiles == 1))
        offloading = offload * (_OFFLOADING_BESIDE if self.footprint.buffers else _OFFLOADING)
        waiting = max(_LEAST_WORK / (tokens * self.footprint.layer_weights), 1)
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
    workload = Workload(datasets, config.batch_size, processes, route.path != "padded", objective.scores_prompt)
    return measure(model, config, objective, route, dtype, workload.keys_per_token, processes), workload


def least(footprint: Footprint, workload: Workload, host: float = math.inf) -> int:
    """The smallest budget that works, if offloading may take `host` bytes."""
    tokens = workload.most(_CAPACITIES[-1])
    allowed = (saving for saving in _savings(footprint, tokens) if footprint.offloaded(tokens, saving) <= host)
    return int(min(footprint.need(tokens, saving) for saving in allowed) / _USABLE) + 1


def choose(
    footprint: Footprint, workload: Workload, budget: int, most_tokens: int = _CAPACITIES[0], host: float = math.inf
) -> Plan:
    """The fastest plan whose worst micro-batch fits `budget`, and offloads at most `host` bytes."""
    plans = []
    for capacity in (capacity for capacity in _CAPACITIES if capacity <= max(most_tokens, _CAPACITIES[-1])):
        worst = workload.most(capacity)
        for cached in range(len(footprint.buffers) or 1):
            plan = Plan(footprint, budget, capacity, cached, host)
            if plan.peak(worst) <= _USABLE * budget:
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
            f"Free the host's memory, lower --max_length, or raise --max_memory to {gib(smallest)}.",
        )
    estimate = gib(smallest)
    cause = (
        f"Out of memory at the smallest settings. The estimate was {estimate}"
        if measured
        else f"It needs about {estimate}"
    )
    return InputError(
        f"Training does not fit in {gib(budget)}. {cause}: "
        f"{gib(footprint.weights)} of weights, {gib(footprint.state)} of gradients and optimizer state, "
        f"and the rest for the longest row ({tokens:,} tokens).",
        f"Raise --max_memory or lower --max_length{''.join(f', or take {flag}' for flag in footprint.remedies)}.",
    )

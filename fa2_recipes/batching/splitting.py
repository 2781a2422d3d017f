"""Splits a step's rows among the processes, and each process's rows into micro-batches."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fa2_recipes.batching.packing import Packed, packed_length, shared_length
from fa2_recipes.batching.sequences import Row, TokenSequence
from fa2_recipes.system import hardware

Unit = tuple[Row, ...]
"""Rows that go into one micro-batch together: a single row, turns of a chat, or answers to one prompt."""


@dataclass
class MicroBatch:
    rows: list[Row]
    weight: float = 1.0
    """That of each of its rows. One of weight 0 only keeps its process in step with the calls of the others."""

    @property
    def sequences(self) -> list[TokenSequence]:
        """In TRL's order: the first of each row, then the second of each."""
        return [row.sequences[side] for side in range(len(self.rows[0].sequences)) for row in self.rows]

    def values(self, name: str, label_mask: Tensor) -> Tensor:
        """The sequences' values of this name, laid out like the scores whose `label_mask` is given."""
        found = np.concatenate([sequence.values[name][sequence.scored + 1] for sequence in self.sequences])
        source = torch.from_numpy(found).to(label_mask.device, torch.float32)
        return source.new_zeros(label_mask.shape).masked_scatter(label_mask, source)

    @cached_property
    def packed(self) -> Packed:
        return Packed(self.rows, hardware.device())


@dataclass
class Step:
    """The rows of one optimizer step, and this process's micro-batches of them."""

    rows: list[Row]
    batches: list[MicroBatch]

    def row_share(self, batch: MicroBatch) -> float:
        return len(batch.rows) / len(self.rows)

    def token_share(self, batch: MicroBatch, sides: Sequence[int] = (0,)) -> float:
        """The batch's share of the scored tokens. `sides` says which sequences of a row count."""
        return scored_tokens(batch.rows, sides) / scored_tokens(self.rows, sides)


def scored_tokens(rows: Sequence[Row], sides: Sequence[int] = (0,)) -> int:
    return sum(len(row.sequences[side].scored) for row in rows for side in sides)


def size(rows: Sequence[Row], packed: bool) -> int:
    """The tokens that are computed for `rows` in one micro-batch, padding included."""
    if packed:
        return packed_length(rows)
    return len(rows) * len(rows[0].sequences) * max(map(_width, rows))


def split(
    rows: list[Row], capacity: int, packed: bool, processes: int = 1, threshold: int | None = None
) -> list[list[MicroBatch]]:
    """Equally many micro-batches for each process, and at least one.

    Only a row that is alone in one may pass `capacity` tokens. Rows of unequal weight never share one. Nor do rows on
    both sides of `threshold`, the length past which a model rescales its rotary embedding for a whole forward pass.
    """
    kinds = defaultdict(list)
    for row in (row for row in rows if row.weight):
        kinds[row.weight, threshold and _read_length(row, packed) > threshold].append(row)
    batches: list[list[MicroBatch]] = [[] for _ in range(processes)]
    for (weight, _), alike in kinds.items():
        for own, parts in zip(sorted(batches, key=len), _parts(alike, capacity, packed, processes), strict=True):
            own += [MicroBatch(part, weight) for part in parts if part]
    count = max(1, *map(len, batches))
    filler = MicroBatch([min(rows, key=lambda row: row.length)], weight=0.0)
    return [own + [filler] * (count - len(own)) for own in batches]


def _read_length(row: Row, packed: bool) -> int:
    return max(int(sequence.scored[-1]) + 1 for sequence in row.sequences) if packed else _width(row)


def _parts(rows: list[Row], capacity: int, packed: bool, processes: int) -> list[list[list[Row]]]:
    """For each process, the rows of each of its micro-batches."""
    if processes == 1 and size(rows, packed) <= capacity:
        return [[rows]]
    if packed:
        shared, costs = _costs(rows, capacity, processes)
        shares = _balanced(list(costs), costs, processes)
        count = max(-(-sum(costs.values()) // (processes * capacity)), 1)
        while True:
            spread = [_balanced(share, costs, count) for share in shares]
            parts = (part for group in spread for part in group if len(part) > 1)
            if all(shared + sum(costs[unit] for unit in part) <= capacity for part in parts):
                break
            count += 1 + count // 16
        return [[_rows_of(part) for part in group] for group in spread]
    costs = {(row,): row.length for row in rows}
    return [_by_width(_rows_of(share), capacity) for share in _balanced(list(costs), costs, processes)]


def _costs(rows: list[Row], capacity: int, processes: int) -> tuple[int, dict[Unit, int]]:
    """The beginning that all rows share, and what each unit adds to it."""
    first = rows[0].sequences[0]
    shared = min(shared_length(first, sequence) for row in rows for sequence in row.sequences)
    chats = [
        tuple(turns) for _, turns in itertools.groupby(rows, key=lambda row: row if row.group is None else row.group)
    ]
    units: list[Unit] = []
    for chat in chats:
        units += _cut(chat, -(-processes // len(chats)), capacity)
    return shared, {unit: packed_length(unit) - shared for unit in units}


def _cut(rows: Unit, least: int, capacity: int) -> list[Unit]:
    """Rows that begin alike, in as few runs as fit `capacity`, and in `least` at least. Each run repeats that start."""
    for count in range(least, len(rows)):
        runs = [rows[len(rows) * at // count : len(rows) * (at + 1) // count] for at in range(count)]
        if all(len(run) == 1 or packed_length(run) <= capacity for run in runs):
            return runs
    return [(row,) for row in rows]


def _rows_of(units: list[Unit]) -> list[Row]:
    return [row for unit in units for row in unit]


def _balanced(units: list[Unit], costs: dict[Unit, int], count: int) -> list[list[Unit]]:
    """Gives each unit, longest first, to the lightest of `count` groups."""
    groups: list[list[Unit]] = [[] for _ in range(count)]
    loads = [(0, at) for at in range(count)]
    for unit in sorted(units, key=costs.__getitem__, reverse=True):
        load, lightest = loads[0]
        groups[lightest].append(unit)
        heapq.heapreplace(loads, (load + costs[unit], lightest))
    return groups


def _by_width(rows: list[Row], capacity: int) -> list[list[Row]]:
    """Rows of like length go together, so that little is padding."""
    groups: list[list[Row]] = []
    for row in sorted(rows, key=_width, reverse=True):
        if groups and size([*groups[-1], row], packed=False) <= capacity:
            groups[-1].append(row)
        else:
            groups.append([row])
    return groups


def _width(row: Row) -> int:
    return max(len(sequence.ids) for sequence in row.sequences)

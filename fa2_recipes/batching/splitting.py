"""Splits a step's rows among the processes, and each process's rows into micro-batches."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fa2_recipes import hardware
from fa2_recipes.batching.packing import Packed, packed_length, shared_length
from fa2_recipes.batching.rows import CHAT, Row

Unit = tuple[Row, ...]
"""Rows that go into one micro-batch together: a single row, turns of a chat, or answers to one prompt."""


@dataclass
class MicroBatch:
    rows: list[Row]
    filler: bool = False
    """A filler has weight 0. It only keeps its process in step with the collective calls of the others."""

    @cached_property
    def packed(self) -> Packed:
        return Packed(self.rows, hardware.device())


def size(rows: Sequence[Row], packed: bool) -> int:
    """The tokens that are computed for `rows` in one micro-batch, padding included."""
    if packed:
        return packed_length(rows)
    return len(rows) * len(rows[0].sequences) * max(map(_width, rows))


def split(rows: list[Row], capacity: int, packed: bool, processes: int = 1) -> list[list[MicroBatch]]:
    """Equally many micro-batches for each process. Only a row that is alone in one may pass `capacity` tokens."""
    if processes == 1 and size(rows, packed) <= capacity:
        return [[MicroBatch(rows)]]
    if packed:
        shared, costs = _costs(rows, capacity, processes)
        shares = _balanced(list(costs), costs, processes)
        count = max(-(-sum(costs.values()) // (processes * capacity)), 1)
        while True:
            spread = [_balanced(share, costs, count) for share in shares]
            parts = (part for group in spread for part in group if len(part) > 1)
            if all(shared + sum(costs[unit] for unit in part) <= capacity for part in parts):
                break
            count += 1
        groups = [[_rows_of(part) for part in group] for group in spread]
    else:
        costs = {(row,): row.length for row in rows}
        groups = [_by_width(_rows_of(share), capacity) for share in _balanced(list(costs), costs, processes)]
    batches = [[MicroBatch(part) for part in group if part] for group in groups]
    count = max(map(len, batches))
    filler = MicroBatch([min(costs, key=costs.__getitem__)[0]], filler=True)
    return [group + [filler] * (count - len(group)) for group in batches]


def _costs(rows: list[Row], capacity: int, processes: int) -> tuple[int, dict[Unit, int]]:
    """The beginning that all rows share, and what each unit adds to it."""
    first = rows[0].sequences[0]
    shared = min(shared_length(first, sequence) for row in rows for sequence in row.sequences)
    chats = [tuple(turns) for _, turns in itertools.groupby(rows, key=lambda row: row.fields.get(CHAT, row))]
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
    loads = [0] * count
    for unit in sorted(units, key=costs.__getitem__, reverse=True):
        lightest = loads.index(min(loads))
        groups[lightest].append(unit)
        loads[lightest] += costs[unit]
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

"""Splits a step's rows among the processes, and each process's rows into micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fa2_recipes import hardware
from fa2_recipes.batching.packing import Packed, packed_length, shared_length
from fa2_recipes.batching.rows import Row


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
    shared, costs = _costs(rows) if packed else (0, {row: row.length for row in rows})
    shares = _balanced(rows, costs, processes)
    if packed:
        count = max(-(-sum(costs.values()) // (processes * capacity)), 1)
        while True:
            groups = [_balanced(share, costs, count) for share in shares]
            parts = (part for group in groups for part in group if len(part) > 1)
            if all(shared + sum(costs[row] for row in part) <= capacity for part in parts):
                break
            count += 1
    else:
        groups = [_by_width(share, capacity) for share in shares]
    batches = [[MicroBatch(part) for part in group if part] for group in groups]
    count = max(map(len, batches))
    filler = MicroBatch([min(rows, key=costs.__getitem__)], filler=True)
    return [group + [filler] * (count - len(group)) for group in batches]


def _costs(rows: list[Row]) -> tuple[int, dict[Row, int]]:
    """The beginning that all rows share, and what each adds to it."""
    first = rows[0].sequences[0]
    shared = min(shared_length(first, sequence) for row in rows for sequence in row.sequences)
    return shared, {row: packed_length([row]) - shared for row in rows}


def _balanced(rows: list[Row], costs: dict[Row, int], count: int) -> list[list[Row]]:
    """Gives each row, longest first, to the lightest of `count` groups."""
    groups: list[list[Row]] = [[] for _ in range(count)]
    loads = [0] * count
    for row in sorted(rows, key=costs.__getitem__, reverse=True):
        lightest = loads.index(min(loads))
        groups[lightest].append(row)
        loads[lightest] += costs[row]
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

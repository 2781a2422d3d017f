"""Finds the wanted rows of a source that names each row's split in a column."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from fa2_recipes.data.rows import BadRow, Record

NAME = "split"


def is_column(name: str) -> bool:
    return name.strip().lower() == NAME


def marked(
    read: Callable[[], Iterator[Record]], choose: Callable[[set[str]], set[str]], *, by_column: bool, is_strict: bool
) -> Iterator[tuple[Record, bool]]:
    """Yields each row with whether it is wanted. A broken row counts as wanted, so that it gets reported.

    Args:
        read: Starts a pass over the rows. There is a second one only if `choose` has to be asked.
        choose: Picks the wanted splits from all that the rows name. "" stands for rows that name none.
        by_column: Whether to read the column. If not, no row names a split.
        is_strict: Whether `choose` also decides on rows that name no split. If not, they are wanted.
    """

    def named() -> Iterator[tuple[Record, str | None]]:
        for row in read():
            yield row, None if isinstance(row.value, BadRow) else _split_of(row.value) if by_column else ""

    wanted = cache(lambda: choose({name for _, name in named() if name is not None}))
    for row, name in named():
        yield row, name is None or not (name or is_strict) or name in wanted()


def _split_of(cells: Any) -> str:
    found = (cell for name, cell in cells.items() if is_column(str(name))) if isinstance(cells, dict) else ()
    return next((str(cell).strip().lower() for cell in found if isinstance(cell, str | int)), "")

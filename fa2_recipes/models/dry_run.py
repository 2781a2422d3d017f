"""Runs a recipe only as far as it gets without weights, which is enough to find most of what it would refuse."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from fa2_recipes.errors import Stopped

_IS_ON = ContextVar("dry_run", default=False)


@contextmanager
def until_weights() -> Iterator[None]:
    """A recipe that is called inside ends quietly before it reads weights or trains, or when it has nothing to do."""
    before = _IS_ON.set(True)
    try:
        with suppress(Stopped):
            yield
    finally:
        _IS_ON.reset(before)


def end_here() -> None:
    if _IS_ON.get():
        raise Stopped("The dry run is over.", 0)

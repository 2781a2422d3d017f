"""Calls users' functions in this process, and turns whatever they return or raise into plain data."""

import asyncio
import dataclasses
import functools
import inspect
import json
import math
import os
import random
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, as_completed
from contextlib import ExitStack, chdir, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from fa2_recipes.errors import first_line

LOGGERS = ("log_metric", "log_extra")
LARGEST = 1e100
"""No score may reach this size, so that its square is finite."""

Busy = Callable[[list[int]], None]
"""Is told the places of the calls that are under way."""
_making_loop = threading.Lock()


class Abandoned(BaseException):
    """Raised inside a function to make it leave."""


@dataclasses.dataclass(frozen=True)
class Parameters:
    """Which keywords a function takes."""

    names: list[str]
    required: list[str]
    takes_any: bool

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Parameters":
        found = inspect.signature(function).parameters.values()
        named = [one for one in found if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
        required = [one.name for one in named if one.default is one.empty]
        return cls([one.name for one in named], required, any(one.kind is one.VAR_KEYWORD for one in found))

    def take(self, name: str) -> bool:
        return self.takes_any or name in self.names


@dataclasses.dataclass
class CallOutcome:
    """What came of one call."""

    scores: list[float | str | None] | str = ""
    """A result that is no list, or an item that is no usable number, is given as its `repr`."""
    error: str = ""
    """What the function raised, as in "KeyError: 'a' (rewards.py line 3)"."""
    metrics: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    extras: dict[str, list[Any]] = dataclasses.field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(str(name), []).append(float(value))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        self.extras.setdefault(str(column), []).extend(json.loads(json.dumps(list(values), default=str)))


@dataclasses.dataclass
class FunctionCall:
    function: Callable[..., Any]
    keywords: dict[str, Any]
    """The values under `LOGGERS` are filled in here."""
    file: Path | None = None


def run(calls: Sequence[FunctionCall], seed: int | None, busy: Busy) -> list[CallOutcome]:
    """Calls plain functions in turn on this thread, and then awaits the async ones side by side, as TRL does."""
    outcomes, awaitables = [CallOutcome() for _ in calls], {}
    # Standard output is kept for --json.
    with redirect_stdout(sys.stderr), _seeded(seed), ExitStack() as stack:
        stack.enter_context(chdir(os.curdir))
        for at, (call, outcome) in enumerate(zip(calls, outcomes, strict=True)):
            busy([at])
            loggers = {name: getattr(outcome, name) for name in LOGGERS if name in call.keywords}
            with chdir(os.curdir), _caught(call, outcome):
                result = call.function(**call.keywords | loggers)
                if inspect.isawaitable(result):
                    awaitables[at] = result
                else:
                    outcome.scores = _plain(result)
        waiting = {on_event_loop(_awaited(result, calls[at], outcomes[at])): at for at, result in awaitables.items()}
        for future in waiting:
            stack.callback(future.cancel)
        busy(list(waiting.values()))
        for future in as_completed(list(waiting)):
            del waiting[future]
            busy(list(waiting.values()))
    return outcomes


def told(error: BaseException, file: Path | None) -> str:
    """The error, with the last line of the user's file that it passed through."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) == file]
    text = type(error).__name__ + (f": {first_line(error)}" if str(error) else "")
    return f"{text} ({file.name} line {lines[-1]})" if file and lines else text


@contextmanager
def _caught(call: FunctionCall, outcome: CallOutcome) -> Iterator[None]:
    try:
        yield
    except Abandoned:
        raise
    except BaseException as error:  # noqa: BLE001 (the user's code may raise anything)
        outcome.error = told(error, call.file)


async def _awaited(result: Awaitable[Any], call: FunctionCall, outcome: CallOutcome) -> None:
    with _caught(call, outcome):
        outcome.scores = _plain(await result)


def on_event_loop(coroutine: Any) -> Future[Any]:
    """Starts a coroutine. All share one loop, to which a user's client or lock may be bound."""
    with _making_loop:
        return asyncio.run_coroutine_threadsafe(coroutine, _event_loop(os.getpid()))


def replace_event_loop() -> None:
    """Leaves the loop to a function that blocks it."""
    _event_loop.cache_clear()


@functools.cache
def _event_loop(_process: int) -> asyncio.AbstractEventLoop:
    """The one loop of this process. It has its own thread, because a notebook's thread already runs a loop."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            # A task that raises one of these stops the loop. Whoever awaits the task still gets the error.
            with suppress(KeyboardInterrupt, SystemExit):
                loop.run_forever()

    threading.Thread(target=serve, daemon=True).start()
    return loop


@contextmanager
def _seeded(seed: int | None) -> Iterator[None]:
    """Seeds the global random generators, and restores them afterwards. So a resumed step draws the same numbers."""
    with ExitStack() as stack:
        if seed is not None:
            stack.callback(random.setstate, random.getstate())
            random.seed(seed)
            if numpy := sys.modules.get("numpy"):
                stack.callback(numpy.random.set_state, numpy.random.get_state())
                numpy.random.seed(seed)
            if torch := sys.modules.get("torch"):
                stack.callback(torch.set_rng_state, torch.get_rng_state())
                torch.default_generator.manual_seed(seed)
        yield


def _plain(result: Any) -> list[float | str | None] | str:
    if not hasattr(result, "__iter__") or isinstance(result, str | bytes | dict):
        return f"{result!r:.60}"
    return [None if value is None else as_number(value) for value in result]


def as_number(value: Any) -> float | str:
    """A score, or the `repr` of a value that is none."""
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    return number if abs(number) < LARGEST else f"{value!r:.60}"

"""Ends the wait for a user's function when the run gets a signal, or when the function's time is up."""

import dataclasses
import math
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

from fa2_recipes.errors import Stopped
from fa2_recipes.rollouts.calls import Abandoned
from fa2_recipes.terminal import console, meter

T = TypeVar("T")

TICK = 0.2
"""The seconds between two looks at the watch."""
# How often a function may catch `Abandoned` before its own handlers are broken off too.
_PATIENCE = 10


class Signalled(Stopped):
    """A signal came while answers were sampled or scored, so they are thrown away."""

    def __init__(self, number: int) -> None:
        super().__init__(f"got {signal.Signals(number).name}.", 128 + number)
        self.number, self.args = number, (number,)


class Overdue(Exception):
    """The functions have taken longer than `Watch.seconds`."""


@dataclasses.dataclass(frozen=True)
class Watch:
    """The training run that calls the functions. The default stands for none, as in `eval`."""

    signalled: Callable[[], int] = lambda: 0
    """Gives the signal that this process got, or 0."""
    seconds: float = math.inf
    """The limit on scoring one batch of answers."""
    trainer: Any = None


CURRENT = ContextVar("watch", default=Watch())  # noqa: B039 (it is frozen)


class Wait:
    """The wait for one batch of scores."""

    def __init__(self) -> None:
        self.watch = CURRENT.get()
        self.busy: list[str] = []
        """The titles of the functions that are under way."""
        self._seconds, self._looked_at, self._lines = 0.0, time.monotonic(), 0

    def is_over(self) -> bool:
        now = time.monotonic()
        # A long gap means that the job was suspended, which is not the function's fault.
        self._seconds, self._looked_at = self._seconds + min(now - self._looked_at, 25 * TICK), now
        return bool(self.watch.signalled()) or self._seconds > self.watch.seconds

    def check(self) -> None:
        """Raises `Signalled` or `Overdue` if the wait is over."""
        if self.is_over():
            raise Signalled(number) if (number := self.watch.signalled()) else Overdue()
        if self.busy and self._seconds // meter.SECONDS_BETWEEN_LINES > self._lines:
            self._lines += 1
            console.say("scoring", f"has waited {self._seconds:,.0f} s for the {' and the '.join(self.busy)}")

    def interrupting(self, action: Callable[[], T]) -> T:
        """Runs `action` on this thread, and raises `Abandoned` inside it until it leaves, once the wait is over."""
        if threading.current_thread() is not threading.main_thread():
            return action()
        is_armed, raised, done = True, 0, threading.Event()

        def look(_number: int, frame: FrameType | None) -> None:
            nonlocal raised
            if is_armed and self.is_over():
                if (raised := raised + 1) > _PATIENCE:
                    _break_handlers(frame)
                raise Abandoned

        def wake() -> None:
            while not done.wait(TICK):
                if self.is_over():
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)

        with ExitStack() as stack:
            stack.callback(sys.settrace, sys.gettrace())
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.getsignal(number))
            # Not SIGALRM, which the functions use for limits of their own, as Math-Verify does.
            stack.callback(signal.signal, signal.SIGVTALRM, signal.signal(signal.SIGVTALRM, look))
            # The thread wakes a function that sleeps. The timer reaches one that lets no other thread run.
            signal.setitimer(signal.ITIMER_VIRTUAL, 1, TICK)
            stack.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
            (thread := threading.Thread(target=wake, daemon=True)).start()
            stack.callback(thread.join)
            stack.callback(done.set)
            try:
                return action()
            except Abandoned:
                is_armed = False
                self.check()
                raise
            finally:
                is_armed = False


def _break_handlers(frame: FrameType | None) -> None:
    """Raises again at the user's next line, which is in the `except` block that caught the last `Abandoned`."""

    def leave(_frame: FrameType, event: str, _argument: Any) -> Any:
        if event == "line":
            raise Abandoned
        return leave

    sys.settrace(lambda *_: None)
    for one, _ in traceback.walk_stack(frame):
        if Path(one.f_code.co_filename).parent == Path(__file__).parent:
            break
        one.f_trace = leave

"""Runs a user's plain or async function under a time limit, without holding up any other."""

import asyncio
import ctypes
import dataclasses
import inspect
import multiprocessing
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from fa2_recipes.rollouts import calls
from fa2_recipes.rollouts.calls import Abandoned

# The seconds that a function gets to leave, once it is told to.
_GRACE = 0.25
_LONGEST_WAIT = threading.TIMEOUT_MAX / 2


@dataclasses.dataclass
class Returned:
    """What came of a function."""

    value: Any = None
    error: BaseException | None = None
    is_overdue: bool = False


class Lane:
    """One thread for all the code of an episode, since objects such as SQLite's connections belong to a thread.

    A function that does not leave when its time is up keeps that thread, and the lane takes a new one.
    """

    def __init__(self) -> None:
        self.stuck: list[threading.Thread] = []
        self._start()

    def begin(self, function: Callable[[], Any], seconds: float, ending: Future[None]) -> Callable[[], Returned]:
        """Runs a plain function, or starts an async one. Returns the wait for its result.

        `ending` cuts both waits short, and then `Abandoned` is raised.
        """
        deadline, future = time.monotonic() + seconds, Future[Returned]()
        if ending.done():
            raise Abandoned
        self._jobs.put((function, future))
        returned = _awaited(future, deadline, ending, self._interrupt)
        if not inspect.isawaitable(returned.value):
            return lambda: returned
        task = calls.on_event_loop(_outcome_of(returned.value))
        return lambda: _awaited(task, deadline, ending, _cancel)

    def end(self) -> None:
        self._jobs.put(None)

    def _start(self) -> None:
        self._jobs: SimpleQueue[Any] = SimpleQueue()
        self._thread = threading.Thread(target=_work, args=(self._jobs,), daemon=True)
        self._thread.start()

    def _interrupt(self, future: Future[Returned]) -> None:
        # It is raised at the thread's next line of Python, so not before a sleep or a call of C returns.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(Abandoned))
        if not (wait([future], _GRACE).done and isinstance(future.result().error, Abandoned)):
            self.stuck.append(self._thread)
            self.end()
            self._start()


def in_a_fork(function: Callable[[], str]) -> str:
    """Calls `function` in a copy of this process. Unlike a thread, that can be ended whatever it does."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)

    def call() -> None:
        returned = _outcome(function)
        theirs.send((returned.value, returned.error and (str(returned.error) or type(returned.error).__name__)))

    (process := context.Process(target=call)).start()
    try:
        # Short waits, between which `Abandoned` can be raised.
        while not ours.poll(_GRACE / 5) and process.is_alive():
            pass
        text, error = ours.recv() if ours.poll() else ("", "The tool crashed.")
    finally:
        process.kill()
        process.join()
    if error:
        raise RuntimeError(error)
    return text


def _awaited(
    future: Future[Returned], deadline: float, ending: Future[None], stop: Callable[[Future[Returned]], None]
) -> Returned:
    waited: list[Future[Any]] = [future, ending]
    wait(waited, min(max(deadline - time.monotonic(), 0), _LONGEST_WAIT), FIRST_COMPLETED)
    if wait([future], _GRACE if ending.done() else 0).done:
        return future.result()
    stop(future)
    if ending.done():
        raise Abandoned
    return Returned(is_overdue=True)


def _cancel(task: Future[Returned]) -> None:
    task.cancel()
    # An async function that never awaits blocks the loop, and with it every later call.
    if not wait([calls.on_event_loop(asyncio.sleep(0))], 4 * _GRACE).done:
        calls.replace_event_loop()


def _work(jobs: SimpleQueue[Any]) -> None:
    with suppress(Abandoned):
        while job := jobs.get():
            job[1].set_result(_outcome(job[0]))


def _outcome(function: Callable[[], Any]) -> Returned:
    try:
        return Returned(function())
    except BaseException as error:  # noqa: BLE001 (the user's code may raise anything)
        return Returned(error=error)


async def _outcome_of(awaitable: Awaitable[Any]) -> Returned:
    try:
        return Returned(await awaitable)
    except BaseException as error:  # noqa: BLE001 (the user's code may raise anything)
        return Returned(error=error)

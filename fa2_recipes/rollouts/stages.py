"""The run's connection to a `Host`: one in this process, or one in the worker process that imports users' files."""

import dataclasses
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

from fa2_recipes.errors import InputError
from fa2_recipes.rollouts import hosting, serving, worker
from fa2_recipes.rollouts.hosting import Order, Response
from fa2_recipes.rollouts.toolbox import Toolbox
from fa2_recipes.rollouts.watch import Wait
from fa2_recipes.terminal import console

# A process that is silent for so many seconds longer than a tool may take counts as blocked.
_SILENCE = 2.0


class Stage(ABC):
    """Each order that is sent gets one response. An episode has one order under way at most."""

    def __init__(self, bounds: hosting.Bounds) -> None:
        self.bounds = bounds
        self.pending: dict[int, Order] = {}

    def send(self, orders: Sequence[Order]) -> None:
        self.pending |= {order.key: order for order in orders}
        if orders:
            self._send(orders)

    def receive(self, seconds: float) -> list[Response]:
        """The responses that have come, after waiting up to `seconds` for the first."""
        found: list[Response] = []
        while self.pending and (response := self._next(0 if found else seconds)):
            del self.pending[response.key]
            found.append(response)
        return found

    @abstractmethod
    def close(self) -> list[Response]:
        """Closes every environment, and returns the faults in that."""

    @abstractmethod
    def _send(self, orders: Sequence[Order]) -> None: ...

    @abstractmethod
    def _next(self, seconds: float) -> Response | None: ...


class LocalStage(Stage):
    def __init__(self, box: Toolbox, bounds: hosting.Bounds) -> None:
        super().__init__(bounds)
        self._responses: SimpleQueue[Response] = SimpleQueue()
        self._host = hosting.Host(box, bounds, self._responses.put)

    def close(self) -> list[Response]:
        return self._host.close()[0]

    def _send(self, orders: Sequence[Order]) -> None:
        for order in orders:
            self._host.take(order)

    def _next(self, seconds: float) -> Response | None:
        with suppress(Empty):
            return self._responses.get(timeout=seconds)
        return None


class WorkerStage(Stage):
    """A tool may crash the worker, or block all its threads, as `9**9**9` does.

    Plain tools then go on in a new worker, where each call has a process of its own. An environment's state is lost, so
    that is a fault.
    """

    def __init__(self, files: serving.Files, bounds: hosting.Bounds) -> None:
        super().__init__(bounds)
        self._files = files
        self._connect()

    def close(self) -> list[Response]:
        if self._link.closed:
            return []
        faults, is_stuck, deadline = [], True, time.monotonic() + hosting.SECONDS_TO_CLOSE + _SILENCE
        with self._link, suppress(EOFError, ConnectionError):
            worker.before_kill.remove(self.close)
            self._link.send(None)
            # A worker that is not blocked sends a sign of life several times in that silence.
            while time.monotonic() < deadline and self._link.poll(2 * _SILENCE):
                if isinstance(message := self._link.recv(), tuple):
                    faults, is_stuck = message
                    break
        if is_stuck:
            # Only the end of its process stops a function that will not leave.
            worker.close(seconds=0)
        return faults

    def _connect(self) -> None:
        self._link, self._heard_at = worker.link((self._files, self.bounds)), float("inf")
        worker.before_kill.append(self.close)

    def _send(self, orders: Sequence[Order]) -> None:
        # The next look for a response finds out that the worker has ended.
        with suppress(ConnectionError):
            self._link.send(orders)

    def _next(self, seconds: float) -> Response | None:
        try:
            while self._link.poll(seconds):
                message, self._heard_at, seconds = self._link.recv(), time.monotonic(), 0
                if message:
                    return message
        except (EOFError, ConnectionError):
            self._recover(f"ended its process {worker.how_it_ended(Wait())}")
        has_calls = all(isinstance(order, hosting.Act) for order in self.pending.values())
        limit = self.bounds.tool_seconds if has_calls and self._names() else self.bounds.hook_seconds
        # The second look is for a job that was suspended, whose worker has had no time to send anything.
        if time.monotonic() - self._heard_at > limit + _SILENCE and not self._link.poll(_SILENCE):
            self._recover(f"let no other thread run for {limit:g} s")
        return None

    def _names(self) -> list[str]:
        acts = (order for order in self.pending.values() if isinstance(order, hosting.Act))
        return list(dict.fromkeys(call.name[:40] for order in acts for call in order.calls))

    def _recover(self, what: str) -> None:
        worker.before_kill.remove(self.close)
        self._link.close()
        worker.close(seconds=0)
        if self._files.environment or self.bounds.forks:
            calling = f", while the model called {', '.join(self._names())}" * bool(self._names())
            cause = f"The {'environment' if self._files.environment else 'code of --tools'} {what}{calling}."
            raise InputError(cause, "Run code that may crash, exit or compute without end in a subprocess.")
        console.say("tools", f"a tool {what}, so from now on each call has a process of its own")
        self.bounds = dataclasses.replace(self.bounds, forks=True)
        self._connect()
        self._send(list(self.pending.values()))

"""Runs the tools and environments of some episodes side by side, in the process that holds their code."""

import asyncio
import copy
import dataclasses
import inspect
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from fa2_recipes.errors import InputError
from fa2_recipes.rollouts import calls, lanes, toolbox
from fa2_recipes.rollouts.calls import Abandoned

ENVIRONMENTS: dict[int, Any] = {}
"""The open environments of this process, by the keys of their episodes."""
SECONDS_TO_CLOSE = 20.0
_MEND = "Mend the environment."
# Words of the errors of code that expects the main thread, with what that code does and the fix. No call could succeed.
_OFF_ITS_THREAD = {
    "SQLite objects created in a thread": (
        "uses an SQLite connection of another thread",
        "Connect inside the tool or in `reset`, or give check_same_thread=False.",
    ),
    "signal only works in main thread": (
        "sets a signal handler, which only the main thread can do",
        "Leave the alarm out, as --tool_timeout bounds each call. Or run that code in a subprocess.",
    ),
    "There is no current event loop in thread": (
        "asks for the main thread's event loop",
        "Make it an async function, or use asyncio.run.",
    ),
}


class Keys(list[int]):
    """Stands for the environments of these episodes, until it reaches their process."""


def with_environments(keywords: dict[str, Any]) -> dict[str, Any]:
    return {k: [ENVIRONMENTS[key] for key in v] if isinstance(v, Keys) else v for k, v in keywords.items()}


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    problem: str = ""
    """Why it could not be read. It then fails without being run."""


class ToolResult(NamedTuple):
    text: str
    failed: bool = False


@dataclasses.dataclass(frozen=True)
class Bounds:
    tool_seconds: float
    tool_characters: int
    hook_seconds: float
    forks: bool = False
    """Whether each call of a tool gets a process of its own."""


@dataclasses.dataclass(frozen=True)
class Open:
    """Makes an episode's environment, and resets it."""

    key: int
    name: str | None
    row: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Act:
    """Answers one turn of the model."""

    key: int
    calls: list[ToolCall]
    reply: str | None
    """Its text, if the environment is to answer as the user."""


@dataclasses.dataclass(frozen=True)
class Finish:
    """Asks for the episode's reward."""

    key: int


Order = Open | Act | Finish


@dataclasses.dataclass
class Response:
    """What came of an order."""

    key: int
    text: str | None = None
    """What `reset` or `user_turn` gave."""
    results: list[ToolResult] = dataclasses.field(default_factory=list)
    is_done: bool = False
    reward: float | None = None
    fault: InputError | None = None


class Host:
    """Each order gets one response, which is given to `post` on another thread."""

    def __init__(self, box: toolbox.Toolbox, bounds: Bounds, post: Callable[[Response], None]) -> None:
        self._box, self._bounds, self._post = box, bounds, post
        self._seats: dict[int, _Seat] = {}

    def take(self, order: Order) -> None:
        if order.key not in self._seats:
            self._seats[order.key] = _Seat(order.key, self._box, self._bounds, self._post)
        self._seats[order.key].orders.put(order)

    def close(self) -> tuple[list[Response], bool]:
        """Closes every environment. Returns the faults in that, and whether a function is still running."""
        seats, deadline = list(self._seats.values()), time.monotonic() + SECONDS_TO_CLOSE + 1
        for seat in seats:
            seat.end()
        for seat in seats:
            seat.thread.join(max(deadline - time.monotonic(), 0))
        faults = [Response(seat.key, fault=seat.fault) for seat in seats if seat.fault]
        return faults, any(thread.is_alive() for seat in seats for thread in seat.lane.stuck)


class _Seat:
    """One episode. Its thread carries out the orders and keeps the time, while the lane runs the user's code."""

    def __init__(self, key: int, box: toolbox.Toolbox, bounds: Bounds, post: Callable[[Response], None]) -> None:
        self.key, self._box, self._bounds, self._post = key, box, bounds, post
        self.orders: SimpleQueue[Order | None] = SimpleQueue()
        self.lane, self._ending = lanes.Lane(), Future[None]()
        self._tools, self._hooks = box.tools(None), dict[str, Callable[..., Any]]()
        self._class: Any = None
        self._is_disturbed = False
        """Whether a function has kept the thread on which the environment was made."""
        self.fault: InputError | None = None
        """That of closing."""
        self.thread = threading.Thread(target=self._serve, daemon=True)
        self.thread.start()

    def end(self) -> None:
        if not self._ending.done():
            self._ending.set_result(None)
        self.orders.put(None)

    def _serve(self) -> None:
        with suppress(Abandoned):
            while order := self.orders.get():
                try:
                    response = self._carry_out(order)
                except InputError as fault:
                    response = Response(self.key, fault=InputError(fault.cause, fault.fix))
                except Exception as error:  # noqa: BLE001 (a user's value may raise when it is read)
                    response = Response(self.key, fault=self._fault(f"gave an unusable value: {error!r:.200}", _MEND))
                self._post(response)
        self._is_disturbed = bool(self.lane.stuck)
        try:
            if close := self._hooks.get("close"):
                self._own("close", close, SECONDS_TO_CLOSE, Future())
        except InputError as fault:
            # A tool that is still running may hold what `close` needs.
            self.fault = None if self._is_disturbed else InputError(fault.cause, fault.fix)
        ENVIRONMENTS.pop(self.key, None)
        self.lane.end()

    def _carry_out(self, order: Order) -> Response:
        if isinstance(order, Open):
            self._class = self._box.factories[order.name]
            self._own("its constructor", self._make, self._bounds.hook_seconds, self._ending)
            # The episodes of a group share a row, and each may change its own.
            return Response(self.key, self._text("reset", **copy.deepcopy(order.row)))
        if isinstance(order, Finish):
            return Response(self.key, reward=self._number("get_reward"))
        waits = [self._begin(call) for call in order.calls]
        results = [self._result(call, wait()) for call, wait in zip(order.calls, waits, strict=True)]
        text = None if order.reply is None else self._text("user_turn", order.reply)
        return Response(self.key, text, results, bool(self._hook("is_done")), self._number("turn_reward"))

    def _make(self) -> None:
        made = ENVIRONMENTS[self.key] = self._class()
        self._class, self._tools, self._hooks = type(made), self._box.tools(made), toolbox.hooks_of(made)

    def _begin(self, call: ToolCall) -> Callable[[], lanes.Returned]:
        if call.problem or call.name not in self._tools:
            return lambda: lanes.Returned(error=ValueError(call.problem or f"Tool {call.name} not found."))
        function = partial(self._tools[call.name], **call.arguments)
        if self._bounds.forks:
            function = partial(lanes.in_a_fork, partial(_whole_call, function))
        return self.lane.begin(function, self._bounds.tool_seconds, self._ending)

    def _result(self, call: ToolCall, returned: lanes.Returned) -> ToolResult:
        """A failure is worded as TRL words it."""
        error, most = returned.error, self._bounds.tool_characters
        for words, (what, fix) in _OFF_ITS_THREAD.items():
            # An error that only repeats the model's words says nothing about the tool.
            if str(error).startswith(words) and words not in str(call) and not self._is_disturbed:
                raise InputError(f"Each episode has a thread of its own, and the tool {call.name} {what}.", fix)
        if returned.is_overdue:
            self._is_disturbed = bool(self.lane.stuck)
            error = TimeoutError(f"The tool gave no result in {self._bounds.tool_seconds:g} s.")
        if error is None:
            returned = self.lane.begin(partial(_as_text, returned.value), math.inf, self._ending)()
            if isinstance(error := returned.error, InputError):
                raise InputError(f"The tool {call.name} {error.cause}", error.fix)
        text = returned.value if error is None else str({"error": str(error) or type(error).__name__})
        if len(text) > most:
            text = f"{text[:most]}\n[{len(text) - most} more characters are left out]"
        return ToolResult(_encodable(text), error is not None)

    def _hook(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        if name not in self._hooks:
            return None
        function = partial(self._hooks[name], *arguments, **keywords)
        return self._own(name, function, self._bounds.hook_seconds, self._ending)

    def _own(self, name: str, function: Callable[[], Any], seconds: float, ending: Future[None]) -> Any:
        """Calls the environment's own code, where any failure is a fault."""
        returned = self.lane.begin(function, seconds, ending)()
        if returned.is_overdue:
            fix = "Give that method a time limit of its own." + " Or raise --reward_timeout." * (name != "close")
            raise self._fault(f"took over {seconds:g} s in {name}", fix)
        if returned.error is not None:
            raise self._fault(f"fails in {name}: {calls.told(returned.error, toolbox.file_of(self._class))}", _MEND)
        return returned.value

    def _text(self, name: str, /, *arguments: Any, **keywords: Any) -> str | None:
        value = self._hook(name, *arguments, **keywords)
        text = _joined(value) if isinstance(value, list) else value
        if not isinstance(text, str) and value is not None:
            raise self._fault(f"gave {value!r:.60} in {name}", "Return text, or None.")
        return text and _encodable(text)

    def _number(self, name: str) -> float | None:
        value = self._hook(name)
        if isinstance(number := None if value is None else calls.as_number(value), str):
            raise self._fault(f"gave {number} in {name}", "Return a finite number, or None.")
        return number

    def _fault(self, what: str, fix: str) -> InputError:
        return InputError(f"The environment {getattr(self._class, '__name__', '')} {what}", fix)


def _whole_call(function: Callable[[], Any]) -> str:
    value = function()
    return _as_text(asyncio.run(value) if inspect.iscoroutine(value) else value)


def _as_text(value: Any) -> str:
    parts = value if isinstance(value, list) else []
    if any(isinstance(part, dict) and part.get("type") == "image" and "image" in part for part in parts):
        raise InputError("gave an image, and only a prompt may have images", "Return text.")
    return text if parts and (text := _joined(parts)) is not None else str(value)


def _joined(parts: list[Any]) -> str | None:
    """The text of a list of content blocks, or None if it holds anything else."""
    is_text = all(
        isinstance(part, dict) and part.keys() == {"type", "text"} and part["type"] == "text" for part in parts
    )
    return "".join(str(part["text"]) for part in parts) if is_text else None


def _encodable(text: str) -> str:
    """Without lone surrogates, which no tokenizer takes."""
    return text.encode(errors="replace").decode()

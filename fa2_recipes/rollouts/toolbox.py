"""A user's tools and environments: which methods are tools, and how the model is told of each."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fa2_recipes.errors import InputError, first_line, require
from fa2_recipes.rollouts import calls

HOOKS = ("reset", "user_turn", "is_done", "turn_reward", "get_reward", "close")
"""The methods of an environment that the run calls. They are no tools."""
# A method of one of these names is a tool if it needs arguments, as `close(self, door)` does.
_BARE_HOOKS = ("is_done", "turn_reward", "close")
# A class with one of these was not written for TRL.
_OUR_HOOKS = {"user_turn", "turn_reward"}
_DESCRIBE = "Give it a type hint for each argument, and a docstring that describes each under `Args:`."


@dataclasses.dataclass(frozen=True)
class Offer:
    """What an episode gets from the tools and from one environment, as plain data."""

    schemas: list[dict[str, Any]]
    environment: str = ""
    """The name of its class."""
    hooks: tuple[str, ...] = ()
    reset: calls.Parameters | None = None

    @property
    def gives_reward(self) -> bool:
        return "get_reward" in self.hooks or "turn_reward" in self.hooks


class Toolbox:
    """Takes TRL's `tools` and `environment_factory`. The factory may be a dict, by the rows' `environment` column."""

    def __init__(self, tools: Sequence[Any], environment: Any) -> None:
        self._tools = tools
        self.factories: dict[str | None, Any] = {}
        if environment is not None:
            self.factories = {**environment} if isinstance(environment, Mapping) else {None: environment}
            require(bool(self.factories), "The dict of environments is empty.", "Give each class under its name.")

    def offers(self) -> dict[str | None, Offer]:
        """By the name of each environment, which is None unless the factory is a dict."""
        schemas = [_schema(tool) for tool in self._tools]
        found = {name: _offer(factory, schemas) for name, factory in self.factories.items()} or {None: Offer(schemas)}
        for offer in found.values():
            names = [schema["function"]["name"] for schema in offer.schemas]
            if twice := next((name for name in names if names.count(name) > 1), None):
                raise InputError(f"Two tools are called {twice}.", "Leave one out, or rename one.")
        return found

    def tools(self, environment: Any) -> dict[str, Callable[..., Any]]:
        """All that the model can call in an episode with this object, which may be None."""
        methods = _methods(type(environment))[1] if environment is not None else {}
        return {tool.__name__: tool for tool in self._tools} | {name: getattr(environment, name) for name in methods}


def hooks_of(environment: Any) -> dict[str, Callable[..., Any]]:
    return {name: getattr(environment, name) for name in _methods(type(environment))[0]}


def file_of(code: Any) -> Path | None:
    """The file that defines a function or a class, if there is one."""
    path = Path(getattr(inspect.getmodule(code), "__file__", None) or "")
    return path if path.is_file() else None


def _methods(kind: type) -> tuple[dict[str, calls.Parameters], dict[str, Any]]:
    """The hooks of a class with what each takes, and its tools. As in TRL, a class method is no tool."""
    public = {name: one for name, one in inspect.getmembers(kind, inspect.isfunction) if not name.startswith("_")}
    hooks = {name: _parameters(kind, name) for name in HOOKS if callable(getattr(kind, name, None))}
    hooks = {name: one for name, one in hooks.items() if name not in _BARE_HOOKS or not one.required}
    return hooks, {name: one for name, one in public.items() if name not in hooks}


def _parameters(kind: type, name: str) -> calls.Parameters:
    """Those of a method, without `self`."""
    method = getattr(kind, name)
    has_self = inspect.isfunction(inspect.getattr_static(kind, name, None))
    return calls.Parameters.of(method.__get__(object()) if has_self else method)


def _offer(factory: Any, schemas: list[dict[str, Any]]) -> Offer:
    kind = factory if isinstance(factory, type) else _class_of(factory)
    hooks, tools = _methods(kind)
    if "reset" not in hooks:
        fix = "Add `def reset(self, **row)`, which sets an episode up from its row."
        raise InputError(f"The environment {kind.__name__} has no method reset.", fix)
    for name in HOOKS if any(hasattr(kind, one) for one in _OUR_HOOKS) else ():
        cause = f"{kind.__name__}.{name} is no method, so it would never be read."
        require(name in hooks or name in tools or not hasattr(kind, name), cause, "Make it a method, or rename it.")
    for name, tool in tools.items():
        fix = f"{_DESCRIBE} Or rename it to _{name}: each public method is a tool, but for {', '.join(HOOKS)}."
        schemas = [*schemas, _schema(tool, fix)]
        schemas[-1]["function"]["name"] = name
    return Offer(schemas, kind.__name__, tuple(hooks), hooks["reset"])


def _class_of(factory: Callable[[], Any]) -> type:
    """Only an object shows what a function makes."""
    try:
        made = factory()
    except Exception as error:
        cause = f"The environment cannot be made: {calls.told(error, file_of(factory))}"
        raise InputError(cause, "Give a class, or a function without arguments that makes an object.") from error
    if close := hooks_of(made).get("close"):
        # It was never reset, so it may lack what it would close.
        with suppress(Exception):
            if inspect.isawaitable(closing := close()):
                calls.on_event_loop(closing).result()
    return type(made)


def _schema(tool: Any, fix: str = _DESCRIBE) -> dict[str, Any]:
    from transformers.utils import chat_template_utils as describing

    if not (inspect.isfunction(tool) or inspect.ismethod(tool)):
        cause = f"The tool {tool!r:.80} is not a function."
        raise InputError(cause, "Give a plain or an async function. A class goes after --environment.")
    try:
        return describing.get_json_schema(tool)
    except (describing.DocstringParsingException, describing.TypeHintParsingException, NameError, ValueError) as error:
        cause = f"The tool {tool.__qualname__} cannot be described to the model: {first_line(error)}"
        raise InputError(cause, fix) from error

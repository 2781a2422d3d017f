"""The flags that give a model tools or an environment, and that bound each episode."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from fa2_recipes.errors import require

TOOL_SECONDS, TOOL_CHARACTERS = 30.0, 4000


@dataclass(kw_only=True)
class EpisodeFlags:
    """It comes first among the bases of a `Config`."""

    tools: tuple[str, ...] = ()
    """Functions that the model may call, each as FILE.py:FUNCTION."""
    environment: str | None = None
    """FILE.py:CLASS. Each episode gets one object of it, whose methods are tools, and which may answer as the user."""
    max_turns: int | None = None
    """The most turns of the model in an episode. Default: as many as the limit on an answer's tokens allows."""
    max_turn_length: int | None = None
    """The most tokens in one turn of the model. The episode goes on after a turn that is cut off."""
    tool_timeout: float | None = None
    """The seconds that one call of a tool may take. After that the model is told that the call has failed.
    Default: 30."""
    max_tool_output: int | None = None
    """The most characters of a tool's output that the model sees. Default: 4000."""

    def __post_init__(self) -> None:
        getattr(super(), "__post_init__", lambda: None)()
        for name in _LIMITS:
            value = getattr(self, name)
            require(value is None or value > 0, f"--{name} is {value}.", "Give a number above 0.")

    @classmethod
    def of(cls, config: Any) -> Self:
        """Those of `config`, or the defaults if it is a recipe that has none."""
        names = [one.name for one in dataclasses.fields(cls)] if isinstance(config, EpisodeFlags) else []
        return cls(**{name: getattr(config, name) for name in names})

    def with_limits_of(self, run: Mapping[str, Any]) -> Self:
        """With the limits in a run's flags, where these set none."""
        limits: dict[str, Any] = {name: getattr(self, name) or run.get(name) for name in _LIMITS}
        return dataclasses.replace(self, **limits)

    def refuse_idle_limits(self, has_tools: bool, has_environment: bool) -> None:
        """Refuses a limit that has nothing to bound."""
        for name in _LIMITS:
            is_read = has_tools or (has_environment and "turn" in name)
            cause = f"--{name} bounds episodes, and the model has no tools{' or environment' * (not has_environment)}."
            require(is_read or getattr(self, name) is None, cause, "Add --tools or --environment, or leave it out.")


def words_of(run: Mapping[str, Any]) -> list[str]:
    """The words of a command line that name the tools and the environment in a run's flags."""
    named = {"--tools": run.get("tools") or [], "--environment": [*filter(None, [run.get("environment")])]}
    return [str(word) for flag, values in named.items() if values for word in (flag, *values)]


_LIMITS = ("max_turns", "max_turn_length", "tool_timeout", "max_tool_output")

"""Loads what --tools and --environment name, or takes TRL's `tools` and `environment_factory`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fa2_recipes.config.data import DataConfig
from fa2_recipes.config.episode_flags import TOOL_CHARACTERS, TOOL_SECONDS, EpisodeFlags
from fa2_recipes.errors import InputError, did_you_mean, require
from fa2_recipes.rollouts import hosting, importing, serving, stages, toolbox, watch
from fa2_recipes.stored import records

if TYPE_CHECKING:
    from fa2_recipes.data import Question

_CHOOSER = "environment"
"""The column that says which of several environments a row takes."""


class Equipment:
    """The tools and the environment of a model's episodes.

    Args:
        tools: Functions, or FILE.py:FUNCTION words.
        environment: A class, a function that makes an object, a dict of these, a FILE.py:NAME word, or None.
        flags: The limits.
        here: Run files in this process and not in the worker. That is always so if anything is given as an object.
    """

    def __init__(self, tools: Sequence[Any], environment: Any, flags: EpisodeFlags, here: bool = False) -> None:
        self.flags, self._forks = flags, False
        self._files: list[Path] = []
        given = [*(("tools", one) for one in dict.fromkeys(tools)), ("environment", environment)]
        here |= any(not isinstance(one, str | None) for _, one in given)
        *tools, environment = (self._loaded(one, flag, here) for flag, one in given)
        self._code: toolbox.Toolbox | serving.Files
        if here:
            self._code = toolbox.Toolbox(tools, environment)
            self.offers = self._code.offers()
            self._files += filter(None, map(toolbox.file_of, [*tools, *self._code.factories.values()]))
        else:
            self._code = serving.Files(tuple(tools), environment)
            self.offers = importing.asked(self._code, "Describing the tools")
        self.has_environment = environment is not None
        self.schemas = {name or "": offer.schemas for name, offer in self.offers.items() if offer.schemas}
        self.has_tools = bool(self.schemas)
        self.rewards = list(dict.fromkeys(one.environment for one in self.offers.values() if one.gives_reward))
        """The names of the environments that give a reward."""
        flags.refuse_idle_limits(self.has_tools, self.has_environment)

    @classmethod
    def of(cls, flags: EpisodeFlags, defaults: Mapping[str, Any], here: bool = False) -> "Equipment | None":
        """What `flags` name, or None. `defaults` are a run's flags, whose limits hold where `flags` set none."""
        if not (flags.tools or flags.environment):
            flags.refuse_idle_limits(False, False)
            return None
        equipment = cls(flags.tools, flags.environment, flags, here)
        equipment.flags = flags.with_limits_of(defaults)
        return equipment

    def checksums(self) -> dict[str, str]:
        root = os.path.commonpath([file.parent for file in self._files]) if self._files else ""
        return {str(file.relative_to(root)): records.checksum(file) for file in self._files}

    def reads(self, column: str) -> bool:
        """Whether an environment can ask for the column of this name."""
        chooses = column == _CHOOSER and None not in self.offers
        return chooses or any(offer.reset and offer.reset.take(column) for offer in self.offers.values())

    def opening(self, key: int, question: "Question") -> tuple[toolbox.Offer, hosting.Open]:
        """What a row's episode gets, and the order that sets it up. Refuses a row that does not fit."""
        row = {"prompt": question.messages} | question.columns
        name = None if None in self.offers else str(row.pop(_CHOOSER, None))
        if name not in self.offers:
            fix = f"Give each row a column `{_CHOOSER}` with one of: {', '.join(map(str, self.offers))}."
            raise InputError(f"{question.where} names the environment {name!r:.60}, and there is none such.", fix)
        offer = self.offers[name]
        for needed in offer.reset.required if offer.reset else ():
            cause = f"{offer.environment}.reset needs {needed!r}, and {question.where} has only {', '.join(row)}."
            require(needed in row, cause, "Add that column, or give the argument a default.")
        return offer, hosting.Open(key, name, {k: v for k, v in row.items() if offer.reset and offer.reset.take(k)})

    @contextmanager
    def stage(self) -> Iterator[stages.Stage]:
        """The environments that are opened inside are closed at the end, however that comes."""
        flags, code = self.flags, self._code
        bounds = hosting.Bounds(
            flags.tool_timeout or TOOL_SECONDS,
            flags.max_tool_output or TOOL_CHARACTERS,
            watch.CURRENT.get().seconds,
            self._forks,
        )
        stage = stages.WorkerStage(code, bounds) if isinstance(code, serving.Files) else stages.LocalStage(code, bounds)
        try:
            # A tool of this process may change the working directory.
            with chdir(os.curdir):
                yield stage
        finally:
            faults, self._forks = stage.close(), stage.bounds.forks
        if fault := next((response.fault for response in faults), None):
            raise fault

    def _loaded(self, given: Any, flag: str, here: bool) -> Any:
        if not isinstance(given, str):
            return given
        file, colon, name = given.rpartition(":")
        fix = f"Write --{flag} FILE.py:{'FUNCTION' if flag == 'tools' else 'CLASS'}."
        require(bool(colon), f"--{flag} is {given}.", fix)
        target, found = importing.imported(file, name, flag, fix, here)
        fix = did_you_mean(name, found.functions) or fix
        require(found.parameters is not None or name in found.dicts, f"{file} has no {name!r}.", fix)
        self._files += found.files
        return serving.resolved(target) if here else target


def count_tools(config: DataConfig, tools: Sequence[Any] = (), environment: Any = None) -> None:
    """Makes the tools' descriptions count towards --max_prompt_length and --max_length. Call it before `data.prepare`.

        count_tools(config)  # those of --tools and --environment
        count_tools(config, tools=[multiply], environment=Guess)

    `tools` and `environment` are what the trainer will get. With an environment, the rows are read as its tasks.
    """
    flags = EpisodeFlags.of(config)
    tools, environment = tools or flags.tools, environment or flags.environment
    config.has_environment |= environment is not None
    if config.prompt_limit and (tools or environment):
        config.tool_schemas = Equipment(tools, environment, flags).schemas

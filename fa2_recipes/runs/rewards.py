"""The rewards of a GRPO run. They are the scorers of `eval --metric`, given the text behind each row."""

import functools
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from fa2_recipes.batching.sequences import Row
from fa2_recipes.config.episode_flags import EpisodeFlags
from fa2_recipes.data import Prepared, Question
from fa2_recipes.errors import InputError, require
from fa2_recipes.evaluation import grading, metrics
from fa2_recipes.evaluation.metrics import functions
from fa2_recipes.evaluation.metrics.metric import Attempt, of_environment
from fa2_recipes.generation.answering import Answer
from fa2_recipes.objectives.rollouts import Rewards, Rollout
from fa2_recipes.rollouts.equipment import Equipment
from fa2_recipes.rollouts.playing import Player
from fa2_recipes.terminal import console

_warn_once = functools.cache(console.warn)


class RowRewards(Rewards):
    """Refuses at once a row that no reward could score, since its answers could not be compared."""

    def __init__(self, given: Sequence[metrics.Given], rows: Prepared, config: Any = None) -> None:
        """The tools and the environment in the flags of `config` are loaded too, so that a fault shows at once."""
        trusted = bool(config and config.trust_remote_code)
        self._scorers, self._tokenizer = metrics.load_rewards(given, trusted), rows.tokenizer
        self._rows, self._flags, self._here = rows, EpisodeFlags.of(config), any(map(callable, given))
        # A step asks for each prompt's question once for every answer to it.
        self._question = functools.lru_cache(1024)(lambda **place: rows.text.of(place))
        self._given, self._limit = len(given), config and config.prompt_limit
        self._load(self._flags.tools, self._flags.environment)

    def equip(self, tools: Sequence[Any], environment: Any) -> None:
        if tools or environment is not None:
            for name, given in (("tools", tools), ("environment", environment)):
                named, passed = getattr(self._flags, name), list(given or ()) if name == "tools" else [given]
                is_kept = not named or all(one in passed for one in (named if name == "tools" else [named]))
                require(
                    is_kept, f"The recipe does not pass --{name} to its trainer.", "Leave the flag out, or pass it."
                )
            if (tuple(tools), environment) != (self._flags.tools, self._flags.environment):
                self._load(tools, environment)
        if not self.player:
            self._flags.refuse_idle_limits(False, False)
        metrics.require_rewards(self.names)

    def _load(self, tools: Sequence[Any], environment: Any) -> None:
        del self._scorers[self._given :]
        references = _References(self._rows)
        if tools or environment is not None:
            equipment = Equipment(tools, environment, self._flags, self._here)
            self.player = Player(equipment, self._tokenizer)
            for name in equipment.rewards:
                is_new = all(name != metric.name for metric in self._scorers)
                require(is_new, f"Two rewards are called {name}.", "Rename one.")
            self._scorers += map(of_environment, equipment.rewards)
            self.tool_tokens = self.player.check(row.question for row in references)
            if self.tool_tokens:
                console.say("tools", f"their descriptions add up to {self.tool_tokens:,} tokens to each prompt")
            if self._limit and equipment.schemas != self._rows.summary.get("tool_schemas", {}):
                (most, flag), longest = self._limit, self._rows.summary["lengths"]["max"] + self.tool_tokens
                cause = f"With its tools a prompt has {longest:,} tokens, and {flag} allows {most:,}."
                fix = "Call `count_tools(config, tools, environment)` of fa2_recipes.runs before data.prepare."
                require(longest <= most, cause, fix)
        self.names = [metric.name for metric in self._scorers]
        self._checksum = self._check_references(references) if self._scorers else ""

    def question(self, row: Row) -> Question:
        return self._question(source=row.origin.source, record=row.origin.record)

    def reads(self, column: str) -> bool:
        """Whether a reward or an environment can ask for the column of this name."""
        is_read = self.player is not None and self.player.equipment.reads(column)
        return is_read or any(one.reads(column) for one in self._scorers)

    def where(self, prompt: Row) -> str:
        return self.question(prompt).where

    def score(self, prompts: Sequence[Row], answers: Sequence[Answer]) -> list[Rollout]:
        attempts = grading.attempts(self._tokenizer, [self.question(row) for row in prompts], answers)
        rollouts = [Rollout(answer) for answer in answers]
        for name, scored in zip(self.names, functions.score_all(self._scorers, attempts), strict=True):
            for rollout, score in zip(rollouts, scored.scores, strict=True):
                rollout.scores.append(score)
            for metric, numbers in scored.metrics.items():
                rollouts[0].metrics.setdefault(metric, []).extend(numbers)
            for column, values in scored.extras.items():
                if len(values) != len(rollouts):
                    _warn_once(f"{name} gave log_extra too few or too many values of {column!r}, so they are not saved")
                    continue
                key = f"{name}/{column}" if column in rollouts[0].extras else column
                for rollout, value in zip(rollouts, values, strict=True):
                    rollout.extras[key] = value
        return rollouts

    def record(self, earlier: dict[str, Any], step: int) -> dict[str, Any]:
        """The rewards' entries in the `results` of run.json. Says if their files or references differ from `earlier`.

        `step` is the one that the run goes on from, or 0.
        """
        now = {metric.name: metric.checksums() for metric in self._scorers}
        now |= {"--tools": self.player.equipment.checksums()} if self.player else {}
        now["--data"] = {"what the rewards read in the data": self._checksum}
        before, edits = earlier.get("reward_checksums", {}), earlier.get("reward_edits", [])
        changed = {
            file
            for name, files in now.items()
            for file, checksum in files.items()
            if before.get(name, {}).get(file, checksum) != checksum
        }
        # An edit from after the checkpoint now holds from the checkpoint on, since those steps are run again.
        changed |= {file for edit in edits if edit["step"] > step for file in edit["files"]}
        edits = [edit for edit in edits if edit["step"] <= step]
        if changed:
            edits.append({"step": step + 1, "files": sorted(changed)})
            names = " and ".join(sorted(changed))
            console.warn(f"{names} was edited since step {step:,}. The new reward scores from step {step + 1:,} on")
        played = {"plays_episodes": True} if self.player else {}
        return {"rewards": self.names, "reward_checksums": now, "reward_edits": edits} | played

    def _check_references(self, rows: Sequence[Attempt]) -> str:
        """Returns a checksum of the references, and of the columns that a reward can ask for."""
        fix = "Name the column that holds them with --columns answer=COLUMN, or take another reward."
        for metric in self._scorers:
            metric.check(rows)
            cause = f"--reward {metric.name} needs references that hold {metric.needs}, and none does."
            require(any(map(metric.fits, rows)), f"{cause} {_example(rows[0])}", fix)
        unscored, checksum, reads = [], 0, functools.cache(self.reads)
        for at, row in enumerate(rows):
            cells = sorted((name, cell) for name, cell in row.question.columns.items() if reads(name))
            checksum = zlib.crc32(ascii((row.reference, cells)).encode(), checksum)
            is_fit = any(metric.fits(row) for metric in self._scorers)
            # tool_call also scores a reference in words, where any call is wrong.
            if not is_fit and all(metric.score([row]) == [None] for metric in self._scorers):
                unscored.append(at)
        if unscored:
            needs = " or ".join(dict.fromkeys(metric.needs for metric in self._scorers))
            cause = f"--reward needs references that hold {needs}, and {len(unscored):,} of {len(rows):,} do not."
            fix = "Mend or remove those rows, or add a reward for them."
            raise InputError(f"{cause} {_example(rows[unscored[0]])}", fix)
        return f"{checksum:08x}"


class _References(Sequence[Attempt]):
    """Each prompt with its reference and no answer. It is read when it is asked for, so no list of all is held."""

    def __init__(self, rows: Prepared) -> None:
        self._rows = rows
        self._indices = np.concatenate([rows.text.indices(one) for one in (rows.train, rows.eval) if one is not None])

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return [self[one] for one in range(len(self))[at]]
        question = self._rows.text.at(int(self._indices[at]), tokenized=False)
        return Attempt(question, grading.reference_of(self._rows.tokenizer, question), "")


def _example(row: Attempt) -> str:
    where = row.question.where
    return f"That of {where} is {row.reference[:100]!r}." if row.reference else f"{where} has no reference."

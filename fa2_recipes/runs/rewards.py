"""The rewards of a GRPO run. They are the scorers of `eval --metric`, given the text behind each row."""

import functools
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from fa2_recipes.batching.sequences import Row
from fa2_recipes.config.model import require
from fa2_recipes.data import Prepared, Question
from fa2_recipes.errors import InputError
from fa2_recipes.evaluation import grading, metrics
from fa2_recipes.evaluation.metrics import functions
from fa2_recipes.evaluation.metrics.metric import Attempt
from fa2_recipes.generation.answering import Answer
from fa2_recipes.objectives.rollouts import Rewards, Rollout
from fa2_recipes.terminal import console

_warn_once = functools.cache(console.warn)


class RowRewards(Rewards):
    """Refuses at once a row that no reward could score, since its answers could not be compared."""

    def __init__(self, given: Sequence[metrics.Given], rows: Prepared, trust_remote_code: bool = False) -> None:
        self._scorers, self._tokenizer = metrics.load_rewards(given, trust_remote_code), rows.tokenizer
        self.names = [metric.name for metric in self._scorers]
        # A step asks for each prompt's question once for every answer to it.
        self._question = functools.lru_cache(1024)(lambda **place: rows.text.of(place))
        self._checksum = self._check_references(_References(rows))

    def question(self, row: Row) -> Question:
        return self._question(source=row.origin.source, record=row.origin.record)

    def reads(self, column: str) -> bool:
        """Whether a reward can ask for the column of this name."""
        return any(metric.reads(column) for metric in self._scorers)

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
        return {"rewards": self.names, "reward_checksums": now, "reward_edits": edits}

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

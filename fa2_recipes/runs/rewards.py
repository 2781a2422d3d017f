"""The rewards of a GRPO run. They are the scorers of `eval --metric`, given the text behind each row."""

import functools
from collections.abc import Sequence
from typing import Any

from fa2_recipes import console
from fa2_recipes.batching.rows import Row
from fa2_recipes.config.model import require
from fa2_recipes.data import Prepared, Question
from fa2_recipes.errors import InputError
from fa2_recipes.evaluation import grading, kept, metrics
from fa2_recipes.evaluation.metrics import functions
from fa2_recipes.evaluation.metrics.metric import Attempt
from fa2_recipes.inference.generation import Answer
from fa2_recipes.objectives.rollouts import Rewards, Verdict

_warn_once = functools.cache(console.warn)


class RowRewards(Rewards):
    """Refuses at once a row that no reward could score, since its answers could not be compared."""

    def __init__(self, given: Sequence[metrics.Given], rows: Prepared, trust_remote_code: bool = False) -> None:
        self._scorers, self._tokenizer = metrics.load_rewards(given, trust_remote_code), rows.tokenizer
        self.names = [metric.name for metric in self._scorers]
        self._questions: dict[tuple[int, int], Question] = {}
        for dataset in (rows.train, rows.eval) if rows.eval is not None else (rows.train,):
            places = dataset.with_format("arrow").select_columns(["source", "record"])[:].to_pydict()
            keys = sorted(set(zip(places["source"], places["record"], strict=True)))
            questions = map(kept.portable, rows.questions(dataset))
            self._questions |= dict(zip(keys, questions, strict=True))
        self._check_references()

    def question(self, row: Row) -> Question:
        return self._questions[row.fields["source"], row.fields["record"]]

    def where(self, prompt: Row) -> str:
        return self.question(prompt).where

    def score(self, prompts: Sequence[Row], answers: Sequence[Answer]) -> list[Verdict]:
        attempts = grading.attempts(self._tokenizer, [self.question(row) for row in prompts], answers)
        verdicts = [Verdict() for _ in attempts]
        for name, scored in zip(self.names, functions.score_all(self._scorers, attempts), strict=True):
            for verdict, score in zip(verdicts, scored.scores, strict=True):
                verdict.scores.append(score)
            for metric, numbers in scored.metrics.items():
                verdicts[0].metrics.setdefault(metric, []).extend(numbers)
            for column, values in scored.extras.items():
                if len(values) != len(verdicts):
                    _warn_once(f"{name} gave log_extra too few or too many values of {column!r}, so they are not saved")
                    continue
                key = f"{name}/{column}" if column in verdicts[0].extras else column
                for verdict, value in zip(verdicts, values, strict=True):
                    verdict.extras[key] = value
        return verdicts

    def record(self, earlier: dict[str, Any], step: int) -> dict[str, Any]:
        """The rewards' entries in the `results` of run.json. Says if their files differ from those in `earlier`.

        `step` is the one that the run goes on from, or 0.
        """
        now = {metric.name: functions.checksums(metric) for metric in self._scorers}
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

    def _check_references(self) -> None:
        questions = (question for _, question in sorted(self._questions.items()))
        rows = [Attempt(one, grading.reference_of(self._tokenizer, one), "") for one in questions]
        fix = "Name the column that holds them with --columns answer=COLUMN, or take another reward."
        for metric in self._scorers:
            metric.check(rows)
            cause = f"--reward {metric.name} needs references that hold {metric.needs}, and none does."
            require(any(map(metric.fits, rows)), f"{cause} {_example(rows[0])}", fix)
        # tool_call also scores a reference in words, where any call is wrong.
        unfit = (row for row in rows if not any(metric.fits(row) for metric in self._scorers))
        if unscored := [row for row in unfit if all(metric.score([row]) == [None] for metric in self._scorers)]:
            needs = " or ".join(dict.fromkeys(metric.needs for metric in self._scorers))
            cause = f"--reward needs references that hold {needs}, and {len(unscored):,} of {len(rows):,} do not."
            raise InputError(f"{cause} {_example(unscored[0])}", "Mend or remove those rows, or add a reward for them.")


def _example(row: Attempt) -> str:
    where = row.question.where
    return f"That of {where} is {row.reference[:100]!r}." if row.reference else f"{where} has no reference."

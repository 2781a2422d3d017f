"""The rewards of a GRPO run. They are the scorers of `eval --metric`, given the text behind each row."""

from collections.abc import Sequence

from fa2_recipes.batching.rows import Row
from fa2_recipes.config.model import require
from fa2_recipes.data import Prepared, Question
from fa2_recipes.errors import InputError
from fa2_recipes.evaluation import grading, kept, metrics
from fa2_recipes.evaluation.metrics.metric import Attempt
from fa2_recipes.inference.generation import Answer
from fa2_recipes.objectives.rollouts import Rewards


class RowRewards(Rewards):
    """Refuses at once a row that no reward could score, since its answers could not be compared."""

    def __init__(self, given: Sequence[metrics.Given], rows: Prepared) -> None:
        self._scorers, self._tokenizer = metrics.load_rewards(given), rows.tokenizer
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

    def score(self, prompts: Sequence[Row], answers: Sequence[Answer]) -> list[list[float | None]]:
        attempts = grading.attempts(self._tokenizer, [self.question(row) for row in prompts], answers)
        scores = [list(values) for values in zip(*(metric.score(attempts) for metric in self._scorers), strict=True)]
        for attempt, values in zip(attempts, scores, strict=True):
            if all(value is None for value in values):
                row = f"{attempt.question.where}, whose answer is {attempt.reply[:200]!r}"
                fix = "Return a number, such as 0 for a wrong answer. None is for a row that another reward scores."
                raise InputError(f"No reward scores {row}: {' and '.join(self.names)} gave None.", fix)
        return scores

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

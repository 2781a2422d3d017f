"""Scores the answers of `generate` with --reward, and says which are good."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from fa2_recipes.bulk.asking import InputRows
from fa2_recipes.bulk.generate_flags import GenerateFlags
from fa2_recipes.data import Question
from fa2_recipes.errors import require
from fa2_recipes.evaluation import grading
from fa2_recipes.evaluation.metrics import functions, tool_calls
from fa2_recipes.evaluation.metrics.metric import Attempt, Metric
from fa2_recipes.generation.answering import Answer


class Verdict(NamedTuple):
    scores: dict[str, float | None]
    total: float | None
    """The weighted sum of the scores. None if no reward gave one."""
    is_good: bool
    error: str = ""
    """Why a reward cannot score the answer. It then has no scores."""


class Rewarding:
    """Refuses at once a reward that cannot be called, or that fits no row's reference."""

    def __init__(self, flags: GenerateFlags, rewards: Sequence[Metric], rows: InputRows) -> None:
        self._rewards, self._least, self._tokenizer = rewards, flags.min_reward, rows.tokenizer
        self._weights = flags.reward_weights or [1.0] * len(rewards)
        references = _References(rows)
        for reward in rewards:
            reward.check(references)
            cause = f"--reward {reward.name} needs references that hold {reward.needs}, and none does."
            fix = "Name the column that holds them with --columns answer=COLUMN, or take another reward."
            require(any(map(reward.fits, references)), cause, fix)

    def judge(self, questions: Sequence[Question], answers: Sequence[Answer], calls: Sequence[bool]) -> list[Verdict]:
        """`calls` says which answers call a tool. Without a reward every answer is good."""
        if not (self._rewards and answers):
            return [Verdict({}, None, True)] * len(answers)
        attempts = grading.attempts(self._tokenizer, questions, answers)
        errors = [next(filter(None, (reward.obstacle(one) for reward in self._rewards)), "") for one in attempts]
        readable = [one for one, error in zip(attempts, errors, strict=True) if not error]
        scored = functions.score_all(self._rewards, readable) if readable else []
        scores = zip(*(one.scores for one in scored), strict=True)
        blank: dict[str, float | None] = {reward.name: None for reward in self._rewards}
        return [
            Verdict(blank, None, False, error) if error else self._verdict(next(scores), attempt, is_call)
            for attempt, is_call, error in zip(attempts, calls, errors, strict=True)
        ]

    def _verdict(self, scores: Sequence[float | None], attempt: Attempt, is_call: bool) -> Verdict:
        if is_call and not tool_calls.METRIC.fits(attempt):
            # A call is not the answer in words that the reference wants, even if its arguments hold that.
            scores = [0.0 if score and one.needs else score for one, score in zip(self._rewards, scores, strict=True)]
        named = {reward.name: score for reward, score in zip(self._rewards, scores, strict=True)}
        every = list(zip(self._rewards, self._weights, scores, strict=True))
        if all(score is None for score in scores):
            return Verdict(named, None, False)
        total = float(sum(weight * (score or 0) for _, weight, score in every))
        if self._least is not None:
            return Verdict(named, total, total >= self._least)
        # By the sum, an answer in the right format would be good although it is wrong, or has no reference.
        is_good = all((score or 0) > 0 for one, weight, score in every if one.has_zero and weight > 0)
        return Verdict(named, total, is_good)


class _References(Sequence[Attempt]):
    """Each prompt with its reference and no answer. Each pass reads the input again, so no list of all is held."""

    def __init__(self, rows: InputRows) -> None:
        self._rows = rows

    def __iter__(self) -> Iterator[Attempt]:
        for row in self._rows:
            self._rows.read(row)
            if row.question:
                yield Attempt(row.question, grading.reference_of(self._rows.tokenizer, row.question), "")

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, at: Any) -> Any:
        return list(islice(self, at.start, at.stop)) if isinstance(at, slice) else self[at : at + 1][0]

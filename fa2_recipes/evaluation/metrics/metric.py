"""What a metric is, and what it is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fa2_recipes.data import Question

Scores = list[float | None]
"""One for each answer. None leaves a row out, as when its reference holds no number."""


@dataclass(frozen=True)
class Attempt:
    """A model's answer to one row. Both texts are without their reasoning."""

    question: "Question"
    reference: str
    reply: str
    ids: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Metric:
    name: str
    score: Callable[[Sequence[Attempt]], Scores]
    compare: Callable[[str, str], bool | None] | None = None
    """Whether a reply matches a reference, for a metric that needs only these two texts."""
    needs: str = ""
    """What some reference must hold for the metric to mean anything, as in "a number"."""
    fits: Callable[[Attempt], bool] = lambda _: True
    """Whether a row's reference holds that."""
    check: Callable[[Sequence[Attempt]], None] = lambda _: None
    """Raises if `score` could not be called on these rows. It needs no replies."""


def of_texts(name: str, compare: Callable[[str, str], bool | None], needs: str) -> Metric:
    """A metric that is 1 where `compare(reply, reference)` holds. That gives None for a reference it cannot use."""

    def outcome_of(reply: str, reference: str) -> bool | None:
        return compare(reply, reference) if reference.strip() else None

    def score(attempts: Sequence[Attempt]) -> Scores:
        outcomes = (outcome_of(one.reply, one.reference) for one in attempts)
        return [None if outcome is None else float(outcome) for outcome in outcomes]

    return Metric(name, score, compare, needs, lambda one: outcome_of("", one.reference) is not None)

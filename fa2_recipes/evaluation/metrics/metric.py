"""What a metric is, and what it is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fa2_recipes.data import Question
    from fa2_recipes.rollouts.episodes import Episode

Scores = list[float | None]
"""One for each answer. None leaves a row out, as when its reference holds no number."""


@dataclass(frozen=True)
class Attempt:
    """A model's answer to one row. Both texts are without their reasoning."""

    question: "Question"
    reference: str
    reply: str
    ids: list[int] = field(default_factory=list)
    text: str = field(default="", kw_only=True)
    """The whole answer, with its reasoning."""
    completion: Any = None
    """What TRL would pass a reward function: text, or a list of messages."""
    episode: "Episode | None" = field(default=None, kw_only=True)
    """If the model had tools or an environment. `reply` and `text` are then those of its last turn."""
    last_call: str = field(default="", kw_only=True)
    """That turn, if it calls a tool and a limit has ended the episode there. It is no answer, so `reply` is empty."""

    @property
    def references(self) -> list[str]:
        """The answers that count as right: each item of a reference that is a list, or else the reference."""
        return getattr(self.question, "accepted", None) or [self.reference]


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
    obstacle: Callable[[Attempt], str] = field(default=lambda _: "", kw_only=True)
    """Why `score` would refuse this one answer, as when it is too long for a reward model. Empty if it would not."""
    reads: Callable[[str], bool] = lambda _: False
    """Whether it can ask for the column of this name."""
    checksums: Callable[[], dict[str, str]] = dict
    """Of the files that decide its scores, by their names: a function's code, or a reward run's weights."""
    has_zero: bool = True
    """Whether a score of 0 or less marks a bad answer. A reward model's scores only rank answers."""
    agree: Callable[[Attempt, Attempt], bool | None] | None = None
    """Whether two answers to one row give the same result, for a vote. None if the second gives no result."""


def of_environment(name: str) -> Metric:
    """The reward that the environments of this class give."""

    def score(attempts: Sequence[Attempt]) -> Scores:
        return [one.episode.reward if one.episode and one.episode.environment == name else None for one in attempts]

    return Metric(name, score)


def of_texts(
    name: str,
    compare: Callable[[str, str], bool | None],
    needs: str,
    references: Callable[[Attempt], list[str]] = lambda one: one.references,
) -> Metric:
    """A metric that is 1 where `compare(reply, reference)` holds for any of a row's `references`.

    `compare` gives None for a reference that it cannot use.
    """

    def outcome_of(reply: str, attempt: Attempt) -> float | None:
        outcomes = {compare(reply, reference) for reference in references(attempt) if reference.strip()} - {None}
        return float(True in outcomes) if outcomes else None

    def score(attempts: Sequence[Attempt]) -> Scores:
        return [outcome_of(one.reply, one) for one in attempts]

    def agree(one: Attempt, other: Attempt) -> bool | None:
        return compare(one.reply, other.reply)

    return Metric(name, score, compare, needs, lambda one: outcome_of("", one) is not None, agree=agree)

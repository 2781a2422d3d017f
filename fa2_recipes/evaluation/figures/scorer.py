"""The base class of the scorers, which compute an objective's figures."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from fa2_recipes.data.tokens import IGNORED
from fa2_recipes.errors import GuardError
from fa2_recipes.evaluation import intervals
from fa2_recipes.inference import scoring

Figures = dict[str, intervals.Figure]
Labels = dict[str, tuple[str, str]]
"""For each figure: its name in the table, and the format of its value."""


class Scorer:
    """Measures several models on the same held-out rows. This class gives no figure."""

    labels: ClassVar[Labels] = {}

    def __init__(self, rows: list[dict[str, Any]], pad: int, flags: dict[str, Any], loss_type: str | None) -> None:
        """`flags` are the run's, and `loss_type` is its loss if that needs no reference."""
        self.rows, self.pad, self.flags, self.loss_type = rows, pad, flags, loss_type
        self.scores: dict[str, Any] = {}
        """What `measure` keeps of each model for `against`."""

    def measure(self, name: str, model: Any) -> Figures:
        """The figures of one model."""
        return {}

    def against(self, tuned: str, reference: str) -> Figures:
        """The figures that compare two measured models. Empty if the objective has no reference."""
        return {}

    @staticmethod
    def note(result: dict[str, Any]) -> str:
        """What the table says below the figures of this result."""
        return ""

    def answer_log_probs(self, model: Any, columns: Sequence[str]) -> list[float]:
        """The log-probability of each answer after its prompt, row by row. `columns` hold a row's answers."""
        sides = [(row["prompt_ids"], row[column]) for row in self.rows for column in columns]
        labels = [[IGNORED] * len(prompt) + answer for prompt, answer in sides]
        return finite(scoring.log_probs(model, [prompt + answer for prompt, answer in sides], labels, self.pad))


def finite(scores: Iterable[float]) -> list[float]:
    if not all(map(math.isfinite, scores := list(scores))):
        raise GuardError("The model's scores are not finite.", "Take --precision fp32. If they stay so, it is damaged.")
    return scores

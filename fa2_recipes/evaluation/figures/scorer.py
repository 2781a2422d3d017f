"""The base class of the scorers, which compute an objective's figures."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

from fa2_recipes.batching.sequences import Row
from fa2_recipes.batching.steps import row_of
from fa2_recipes.errors import DivergedError
from fa2_recipes.evaluation import intervals
from fa2_recipes.execution.forward import Forward
from fa2_recipes.terminal import meter
from fa2_recipes.trained.variants import Variants

Figures = dict[str, intervals.Figure]
Labels = dict[str, tuple[str, str]]
"""For each figure: its name in the table, and the format of its value."""


class Scorer:
    """Measures several models on the same held-out rows. This class gives no figure."""

    labels: ClassVar[Labels] = {}
    headline: ClassVar[str] = ""
    """The figure by which runs are compared with each other, whatever their beta is."""
    note: ClassVar[str] = ""
    """What the table says below the figures if they were measured. Braces name the result's fields."""

    def __init__(self, rows: list[dict[str, Any]], flags: dict[str, Any], loss_type: str | None) -> None:
        """`flags` are the run's, and `loss_type` is its loss if that needs no reference."""
        self.rows, self.flags, self.loss_type = list(map(row_of, rows)), flags, loss_type
        self.scores: dict[str, Any] = {}
        """What `measure` keeps of each model for `against`."""
        self.by_row: dict[str, list[float]] = {}
        """For each model, the `headline` as a value for each row. Their mean is the figure."""

    def open(self, variants: Variants, names: Sequence[str]) -> None:
        """Is called once, outside `variants.use`, with the names of the models that will be measured."""

    def measure(self, name: str, forward: Forward) -> Figures:
        """The figures of one model."""
        return {}

    def against(self, tuned: str, reference: str) -> Figures:
        """The figures that compare two measured models. Empty if the objective has no reference."""
        return {}


def totals(forward: Forward, rows: Sequence[Row]) -> list[float]:
    """`sums`, with a bar that shows how far it has come."""
    with meter.showing("scoring", len(rows), "rows") as show:
        return sums(forward, rows, show)


def sums(forward: Forward, rows: Sequence[Row], progress: Callable[[int], None] = lambda _: None) -> list[float]:
    """For each sequence of each row: the log-probability of its scored tokens, or a score head's score."""
    found = [values for some in forward.log_probs(rows, progress) for values in some]
    scores = torch.stack([values.double().sum() for values in found]).tolist() if found else []
    if not all(map(math.isfinite, scores)):
        raise DivergedError(
            "The model's scores are not finite.", "Take --precision fp32. If they stay so, it is damaged."
        )
    return scores

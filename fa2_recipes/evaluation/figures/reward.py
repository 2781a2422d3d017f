"""A reward model: how its scores rank the answers of a pair."""

from typing import Any

from fa2_recipes.evaluation.figures import pairs
from fa2_recipes.evaluation.figures.scorer import Figures, Scorer, totals
from fa2_recipes.execution.forward import Forward


class Rewards(Scorer):
    labels = pairs.LABELS

    def measure(self, name: str, forward: Forward) -> Figures:
        rewards = pairs.paired(totals(forward, self.rows))
        return pairs.preference(rewards, [row.values.get("margin", 0.0) for row in self.rows])

    @staticmethod
    def note(result: dict[str, Any]) -> str:
        return "An untrained head guesses: chance is 50%."

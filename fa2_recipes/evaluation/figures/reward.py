"""A reward model: how its scores rank the answers of a pair."""

from typing import Any

from fa2_recipes.evaluation.figures import pairs
from fa2_recipes.evaluation.figures.scorer import Figures, Scorer, finite
from fa2_recipes.inference import scoring


class Rewards(Scorer):
    labels = pairs.LABELS

    def measure(self, name: str, model: Any) -> Figures:
        sequences = [row["prompt_ids"] + row[side] for row in self.rows for side in pairs.SIDES]
        rewards = pairs.paired(finite(scoring.rewards(model, sequences, self.pad)))
        return pairs.preference(rewards, [row.get("margin") or 0.0 for row in self.rows])

    @staticmethod
    def note(result: dict[str, Any]) -> str:
        return "An untrained head guesses: chance is 50%."

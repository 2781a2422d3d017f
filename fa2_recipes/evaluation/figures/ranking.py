"""A reward model: how its scores rank the answers of a pair."""

from fa2_recipes.evaluation.figures import pair_figures
from fa2_recipes.evaluation.figures.scorer import Figures, Scorer, totals
from fa2_recipes.execution.forward import Forward


class Ranking(Scorer):
    labels = pair_figures.LABELS
    headline = "accuracy"
    note = "An untrained head guesses: chance is 50%."

    def measure(self, name: str, forward: Forward) -> Figures:
        rewards = pair_figures.paired(totals(forward, self.rows))
        self.by_row[name] = pair_figures.wins(rewards)
        return pair_figures.preference(rewards, [row.values.get("margin", 0.0) for row in self.rows])

"""DPO: an answer's reward is beta times the rise of its log-probability over the reference's."""

from fa2_recipes.evaluation.figures import pair_figures
from fa2_recipes.evaluation.figures.scorer import Figures, Scorer, totals
from fa2_recipes.execution.forward import Forward


class ImplicitRewards(Scorer):
    labels = pair_figures.LABELS
    headline = "accuracy"
    note = "Accuracy, margin and loss are DPO's, with {reference} as the reference."

    def measure(self, name: str, forward: Forward) -> Figures:
        self.scores[name] = pair_figures.paired(totals(forward, self.rows))
        return pair_figures.likelihood(self.scores[name])

    def against(self, tuned: str, reference: str) -> Figures:
        beta, both = self.flags.get("beta", 0.1), zip(self.scores[tuned], self.scores[reference], strict=True)
        rewards = [(beta * (now[0] - then[0]), beta * (now[1] - then[1])) for now, then in both]
        self.by_row[tuned] = pair_figures.wins(rewards)
        return pair_figures.preference(rewards)

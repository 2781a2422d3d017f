"""SFT: the loss of the trained tokens."""

import math
from typing import ClassVar

from fa2_recipes.evaluation import intervals
from fa2_recipes.evaluation.figures.scorer import Figures, Labels, Scorer, totals
from fa2_recipes.execution.forward import Forward


class TextLoss(Scorer):
    labels: ClassVar[Labels] = {"loss": ("loss", ".4f"), "perplexity": ("perplexity", ".4g")}
    headline = "loss"

    def measure(self, name: str, forward: Forward) -> Figures:
        sums, tokens = totals(forward, self.rows), [len(row.sequences[0].scored) for row in self.rows]
        loss = -sum(sums) / sum(tokens)
        self.by_row[name] = intervals.unweighted(
            [-one / count for one, count in zip(sums, tokens, strict=True)], tokens
        )
        return {"loss": {"value": loss}, "perplexity": {"value": math.exp(min(loss, 700))}}

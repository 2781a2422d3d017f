"""SFT: the loss of the trained tokens."""

import math
from typing import ClassVar

from fa2_recipes.batching.splitting import scored_tokens
from fa2_recipes.evaluation.figures.scorer import Figures, Labels, Scorer, totals
from fa2_recipes.execution.forward import Forward


class TextLoss(Scorer):
    labels: ClassVar[Labels] = {"loss": ("loss", ".4f"), "perplexity": ("perplexity", ".4g")}

    def measure(self, name: str, forward: Forward) -> Figures:
        loss = -sum(totals(forward, self.rows)) / scored_tokens(self.rows)
        return {"loss": {"value": loss}, "perplexity": {"value": math.exp(min(loss, 700))}}

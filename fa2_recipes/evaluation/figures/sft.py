"""SFT: the loss of the trained tokens."""

import math
from typing import Any, ClassVar

from fa2_recipes.data.tokens import IGNORED
from fa2_recipes.evaluation.figures.scorer import Figures, Labels, Scorer, finite
from fa2_recipes.inference import scoring


class TextLoss(Scorer):
    labels: ClassVar[Labels] = {"loss": ("loss", ".4f"), "perplexity": ("perplexity", ".4g")}

    def measure(self, name: str, model: Any) -> Figures:
        labels = [row["labels"] for row in self.rows]
        sums = finite(scoring.log_probs(model, [row["input_ids"] for row in self.rows], labels, self.pad))
        loss = -sum(sums) / sum(label != IGNORED for one in labels for label in one[1:])
        return {"loss": {"value": loss}, "perplexity": {"value": math.exp(min(loss, 700))}}

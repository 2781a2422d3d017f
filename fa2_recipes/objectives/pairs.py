"""What the trainers of a policy on pairs share."""

import trl
from torch import nn

from fa2_recipes.batching.rows import IGNORED, Row
from fa2_recipes.execution.runner import Scores
from fa2_recipes.objectives.reference_loop import OneModel


class PairTrainer(OneModel, trl.DPOTrainer):
    """TRL's DPOTrainer without a second model."""

    def padded_scores(self, model: nn.Module, rows: list[Row]) -> Scores:
        inputs = self.data_collator([row.fields for row in rows])
        scored = inputs.pop("completion_mask")
        if self.objective.scores_prompt:
            scored[: len(rows)] = inputs["attention_mask"][: len(rows)]
        inputs["labels"] = inputs["input_ids"].masked_fill(scored == 0, IGNORED)
        return self.stock_scores(model, inputs)

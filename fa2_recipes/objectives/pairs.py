"""What the trainers of a policy on pairs share."""

from typing import Any

import trl
from torch import nn

from fa2_recipes.batching.rows import IGNORED, Row
from fa2_recipes.config import TrainConfig
from fa2_recipes.execution.runner import Scores
from fa2_recipes.training.trl_loop import TrlLoop


class PairTrainer(TrlLoop, trl.DPOTrainer):
    """TRL's DPOTrainer without a second model."""

    def __init__(self, model: nn.Module, args: Any, *, recipe: TrainConfig, **kwargs: Any) -> None:
        # Pass a placeholder `ref_model`, so that TRL does not load a second model or copy the adapter.
        super().__init__(model, args, recipe=recipe, ref_model=nn.Identity(), **kwargs)

    @property
    def ref_model(self) -> None:
        return None

    @ref_model.setter
    def ref_model(self, _: Any) -> None:
        pass

    def padded_scores(self, model: nn.Module, rows: list[Row]) -> Scores:
        inputs = self.data_collator([row.fields for row in rows])
        scored = inputs.pop("completion_mask")
        if self.objective.scores_prompt:
            scored[: len(rows)] = inputs["attention_mask"][: len(rows)]
        inputs["labels"] = inputs["input_ids"].masked_fill(scored == 0, IGNORED)
        return self.stock_scores(model, inputs)

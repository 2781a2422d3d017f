"""Reward modelling: a score head learns to rank the chosen answer of a pair above the rejected one."""

import torch
import trl
from torch import Tensor, nn

from fa2_recipes.batching.rows import Row
from fa2_recipes.batching.splitting import MicroBatch
from fa2_recipes.config.objective import Objective
from fa2_recipes.execution.runner import Scores
from fa2_recipes.objectives.weighting import weighted
from fa2_recipes.training.loop import Step
from fa2_recipes.training.trl_loop import TrlLoop

OBJECTIVE = Objective("reward", rows="dpo", head="score")


class RewardTrainer(TrlLoop, trl.RewardTrainer):
    """TRL's RewardTrainer on the same pairs as DPO."""

    objective = OBJECTIVE

    def padded_scores(self, model: nn.Module, rows: list[Row]) -> Scores:
        pairs = [{"chosen_ids": row.sequences[0].ids, "rejected_ids": row.sequences[1].ids} for row in rows]
        return {"logits": model(**self.to_device(self.data_collator(pairs)), use_cache=False).logits.float()}

    def share_of_loss(self, model: nn.Module, step: Step, batch: MicroBatch) -> tuple[Tensor, dict[str, float]]:
        scores = self.scores(model, batch)
        loss, metrics = self.trl_loss({"logits": scores["logits"]}, {"attention_mask": torch.zeros(1)})
        return loss * step.row_share(batch), weighted(self.objective, metrics, step, batch)

"""Supervised fine-tuning: the mean negative log-probability of the trained tokens."""

import trl
from torch import Tensor, nn

from fa2_recipes.batching.sequences import Row
from fa2_recipes.batching.splitting import MicroBatch, Step
from fa2_recipes.config import recipes
from fa2_recipes.objectives.weighting import weighted
from fa2_recipes.training.trl_loop import TrlLoop


class SFTTrainer(TrlLoop, trl.SFTTrainer):
    """TRL's SFTTrainer without padding."""

    objective = recipes.SFT

    def collated(self, rows: list[Row]) -> dict[str, Tensor]:
        texts = (row.sequences[0] for row in rows)
        return self.data_collator([{"input_ids": one.ids.tolist(), "labels": one.labels.tolist()} for one in texts])

    def share_of_loss(self, model: nn.Module, step: Step, batch: MicroBatch) -> tuple[Tensor, dict[str, float]]:
        scores = self.scores(model, batch)
        loss, metrics = self.trl_loss(scores, {"attention_mask": scores["label_mask"]})
        return loss * step.token_share(batch), weighted(self.objective, metrics, step, batch)

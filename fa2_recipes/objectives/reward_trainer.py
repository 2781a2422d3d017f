"""Reward modelling: a score head learns to rank the chosen answer of a pair above the rejected one."""

import numpy as np
import torch
import trl
from datasets import Dataset
from torch import Tensor, nn

from fa2_recipes.batching.sequences import Row
from fa2_recipes.batching.splitting import MicroBatch, Step
from fa2_recipes.config import recipes
from fa2_recipes.errors import InputError
from fa2_recipes.objectives.weighting import weighted
from fa2_recipes.training.trl_loop import TrlLoop


class RewardTrainer(TrlLoop, trl.RewardTrainer):
    """TRL's RewardTrainer on the same pairs as DPO. A pair's `margin` is how far apart its scores should be."""

    objective = recipes.REWARD

    def start(self) -> None:
        for rows in (self.train_dataset, self.eval_dataset):
            if isinstance(rows, Dataset) and "margin" in rows.column_names:
                for at in np.flatnonzero(~np.isfinite(rows.with_format("numpy")["margin"][:]))[:1]:
                    cause = f"The margin of the pair on line {rows[int(at)].get('line', at + 1)} is not a number."
                    raise InputError(cause, "Write it as 0.5, or do without margins with --columns margin=none.")
        super().start()

    def collated(self, rows: list[Row]) -> dict[str, Tensor]:
        pairs = [{"chosen_ids": row.sequences[0].ids, "rejected_ids": row.sequences[1].ids} for row in rows]
        return self.data_collator(pairs)

    def share_of_loss(self, model: nn.Module, step: Step, batch: MicroBatch) -> tuple[Tensor, dict[str, float]]:
        scores = self.scores(model, batch)
        inputs = {"attention_mask": torch.zeros(1)}
        if "margin" in batch.rows[0].values:
            inputs["margin"] = scores["logits"].new_tensor([row.values["margin"] for row in batch.rows])
        loss, metrics = self.trl_loss({"logits": scores["logits"]}, inputs)
        return loss * step.row_share(batch), weighted(self.objective, metrics, step, batch)

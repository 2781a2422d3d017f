"""ORPO and SimPO: an answer's reward is beta times the mean log-probability of its tokens."""

from typing import Any

import torch

from fa2_recipes.config.reference_free import SIMPO_FLAGS
from fa2_recipes.evaluation.figures import pairs
from fa2_recipes.evaluation.figures.scorer import Figures, Scorer, finite
from fa2_recipes.inference import scoring
from fa2_recipes.objectives import pair_losses


class OwnLoss(Scorer):
    labels = pairs.LABELS

    def measure(self, name: str, model: Any) -> Figures:
        flags, rows = {"beta": 0.1, "label_smoothing": 0.0} | SIMPO_FLAGS | self.flags, self.rows
        log_probs = pairs.paired(self.answer_log_probs(model, pairs.SIDES))
        beta, sums = flags["beta"], torch.tensor(log_probs, dtype=torch.float64)
        lengths = torch.tensor([[len(row[side]) for side in pairs.SIDES] for row in rows])
        means, nll, tokens = sums / lengths, -sums[:, 0], lengths[:, 0]
        chosen, rejected = means.T
        if self.loss_type == "orpo":
            prompts = [row["prompt_ids"] for row in rows]
            nll = nll - torch.tensor(finite(scoring.log_probs(model, prompts, prompts, self.pad)))
            tokens = tokens + torch.tensor([len(prompt) - 1 for prompt in prompts])
            terms, sft_weight = pair_losses.orpo(chosen, rejected, beta), 1.0
        else:
            terms = pair_losses.simpo(chosen, rejected, beta, flags["simpo_gamma"], flags["label_smoothing"])
            sft_weight = flags["cpo_alpha"]
        # As in training, the SFT term is a mean over the tokens of each step, and a step counts by its pairs.
        steps = torch.arange(len(rows)).split(flags["batch_size"])
        sft = sum(len(step) * nll[step].sum() / tokens[step].sum() for step in steps) / len(rows)
        loss = {"value": float(terms.mean() + sft_weight * sft)}
        return pairs.preference((beta * means).tolist()) | {"loss": loss} | pairs.likelihood(log_probs)

    @staticmethod
    def note(result: dict[str, Any]) -> str:
        return f"Accuracy, margin and loss are those of --loss_type {result['loss_type']}, which has no reference."

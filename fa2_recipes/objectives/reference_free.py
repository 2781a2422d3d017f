"""ORPO and SimPO: preference losses on the answers' mean log-probabilities, with no reference.

TRL's trainers for them are experimental and read whole logits, so the losses are computed here. They and the metrics
are those of its ORPOTrainer, and of its CPOTrainer with `loss_type="simpo"`.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from fa2_recipes.batching.sequences import Row
from fa2_recipes.batching.splitting import MicroBatch, Step, scored_tokens
from fa2_recipes.config import TrainConfig, reference_free
from fa2_recipes.config.model import require
from fa2_recipes.config.objective import Objective
from fa2_recipes.objectives import pair_losses
from fa2_recipes.objectives.pairs import PairTrainer


def _with_answers_marked(row: Row) -> Row:
    return replace(row, sequences=[replace(one, values={"is_answer": one.mask}) for one in row.sequences])


def _with_prompt_scored(row: Row) -> Row:
    """ORPO's SFT term covers all of the chosen sequence. The rejected one still borrows the prompt."""
    chosen, rejected = _with_answers_marked(row).sequences
    return replace(row, sequences=[replace(chosen, mask=np.ones_like(chosen.mask)), rejected])


OBJECTIVES = {
    "orpo": Objective("orpo", rows="dpo", prepare=_with_prompt_scored),
    "simpo": Objective("simpo", rows="dpo", prepare=_with_answers_marked),
}


class ReferenceFreeTrainer(PairTrainer):
    """Takes a DPOConfig whose `loss_type` is orpo or simpo. SimPO's other two settings are the recipe's flags."""

    def __init__(self, model: nn.Module, args: Any, *, recipe: TrainConfig, **kwargs: Any) -> None:
        is_known = len(args.loss_type) == 1 and args.loss_type[0] in OBJECTIVES
        require(is_known, f"loss_type is {args.loss_type}.", "Give orpo or simpo alone, or take DPOTrainer.")
        self.objective = OBJECTIVES[args.loss_type[0]]
        simpo = {name: getattr(recipe, name, default) for name, default in reference_free.SIMPO_FLAGS.items()}
        self._gamma = simpo["simpo_gamma"]
        self._sft_weight = 1.0 if self.objective.name == "orpo" else simpo["cpo_alpha"]
        super().__init__(model, args, recipe=recipe, **kwargs)

    def share_of_loss(self, model: nn.Module, step: Step, batch: MicroBatch) -> tuple[Tensor, dict[str, float]]:
        scores = self.scores(model, batch)
        # On the host, as DPO's loss is: the GPU would stand idle for these tiny operations.
        log_probs, scored = scores["log_probs"].cpu(), scores["label_mask"].cpu()
        answer = batch.values("is_answer", scored).bool()
        chosen, rejected = ((log_probs * answer).sum(1) / answer.sum(1)).chunk(2)
        means = self._means_over_pairs(chosen, rejected)
        if self.aux_loss_enabled:
            means["aux_loss"] = scores["aux_loss"].cpu()
            means["loss"] = means["loss"] + self.router_aux_loss_coef * means["aux_loss"]
        shares = {name: value * step.row_share(batch) for name, value in means.items()}
        # The SFT term is a mean over the step's tokens, not over its pairs.
        nll = -(log_probs * scored)[: len(batch.rows)].sum()
        shares["nll_loss"] = nll * (1 / scored_tokens(step.rows))
        loss = shares.pop("loss") + self._sft_weight * shares["nll_loss"]
        return loss, {name: value.item() for name, value in shares.items()}

    def _means_over_pairs(self, chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
        """The preference term as `loss`, and the metrics."""
        values = {
            "rewards/chosen": self.beta * chosen,
            "rewards/rejected": self.beta * rejected,
            "rewards/accuracies": (chosen > rejected).float(),
            "rewards/margins": self.beta * (chosen - rejected),
            "logps/chosen": chosen,
            "logps/rejected": rejected,
        }
        if self.objective.name == "orpo":
            ratio = pair_losses.log_odds_ratio(chosen, rejected)
            values |= {"log_odds_chosen": ratio, "log_odds_ratio": logsigmoid(ratio)}
            values["loss"] = pair_losses.orpo(chosen, rejected, self.beta)
        else:
            values["loss"] = pair_losses.simpo(chosen, rejected, self.beta, self._gamma, self.label_smoothing)
        return {name: value.mean() for name, value in values.items()}

"""ORPO and SimPO: preference losses on the answers' mean log-probabilities, with no reference.

TRL's trainers for them are experimental and read whole logits, so the losses are computed here. They and the metrics
are those of its ORPOTrainer, and of its CPOTrainer with `loss_type="simpo"`.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from fa2_recipes.batching.splitting import MicroBatch, Step, scored_tokens
from fa2_recipes.config import TrainConfig, recipes
from fa2_recipes.errors import require
from fa2_recipes.objectives import pair_losses
from fa2_recipes.objectives.pairs import PairTrainer


class ReferenceFreeTrainer(PairTrainer):
    """Takes a DPOConfig whose `loss_type` is orpo or simpo. SimPO's other two settings are the recipe's flags."""

    def __init__(self, model: nn.Module, args: Any, *, recipe: TrainConfig, **kwargs: Any) -> None:
        is_known = len(args.loss_type) == 1 and bool(recipes.free_loss(args))
        require(is_known, f"loss_type is {args.loss_type}.", "Give orpo or simpo alone, or take DPOTrainer.")
        self.objective = recipes.DPO.under(args)
        self._is_orpo = self.objective is recipes.ORPO
        simpo = {name: getattr(recipe, name, default) for name, default in recipes.SIMPO_FLAGS.items()}
        self._gamma = simpo["simpo_gamma"]
        self._sft_weight = 1.0 if self._is_orpo else simpo["cpo_alpha"]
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
        if self._is_orpo:
            ratio = pair_losses.log_odds_ratio(chosen, rejected)
            values |= {"log_odds_chosen": ratio, "log_odds_ratio": logsigmoid(ratio)}
            values["loss"] = pair_losses.orpo(chosen, rejected, self.beta)
        else:
            values["loss"] = pair_losses.simpo(chosen, rejected, self.beta, self._gamma, self.label_smoothing)
        return {name: value.mean() for name, value in values.items()}

"""Direct preference optimization: TRL's losses on the log-probabilities of a pair and of its reference."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fa2_recipes.batching.sequences import Row
from fa2_recipes.batching.splitting import MicroBatch, Step, scored_tokens
from fa2_recipes.config import recipes
from fa2_recipes.execution.heads import Scores
from fa2_recipes.inspection.architecture import overridden
from fa2_recipes.objectives.pairs import PairTrainer
from fa2_recipes.objectives.reference_loop import ReferenceLoop
from fa2_recipes.objectives.weighting import weighted
from fa2_recipes.system import processes


class DPOTrainer(ReferenceLoop, PairTrainer):
    """TRL's DPOTrainer with each prompt computed once, and with the model's own start for its reference."""

    objective = recipes.DPO
    loss_weights: list[float]

    def prepare_step(self, model: nn.Module, step: Step) -> None:
        self.require_reference(model, step)
        # AOT sorts the step's pairs, and the weighted SFT term is a product of two means over them.
        coupled = {"aot", "aot_unpaired", *(["sft"] if self.use_weighting else [])} & set(self.loss_types)
        is_split = processes.count() * len(step.batches) > 1
        self._whole = self._whole_step(model, step) if coupled and is_split else None

    def share_of_loss(self, model: nn.Module, step: Step, batch: MicroBatch) -> tuple[Tensor, dict[str, float]]:
        scores = self.scores(model, batch)
        share = step.row_share(batch)
        # The SFT term is a mean over the chosen tokens; the others are means over the pairs.
        per_token = scored_tokens(batch.rows) * len(step.rows) / (scored_tokens(step.rows) * len(batch.rows))
        kinds = zip(self.loss_types, self.loss_weights, strict=True)
        with overridden((self, "loss_weights", [w * (per_token if kind == "sft" else 1) for kind, w in kinds])):
            loss, metrics = self._pair_loss(scores, batch.rows)
        if self._whole is not None:
            # The value is the whole step's loss, and the gradient that loss's with respect to these rows.
            whole_loss, grads = self._whole
            grad = torch.cat([grads[row][side] for side in (0, 1) for row in batch.rows])
            term = (scores["log_probs"][scores["label_mask"]] * grad).sum() * len(step.rows) / len(batch.rows)
            loss = whole_loss + term - term.detach()
            loss = loss + self.router_aux_loss_coef * scores["aux_loss"] if self.aux_loss_enabled else loss
        return loss * share, weighted(self.objective, metrics, step, batch)

    def _pair_loss(self, scores: Scores, rows: list[Row]) -> tuple[Tensor, dict[str, float]]:
        """On the host: the GPU would stand idle for TRL's hundred tiny operations, and for each metric's copy."""
        scores = {name: values.cpu() for name, values in scores.items()}
        mask = pad(scores["label_mask"].long(), (1, 0))
        inputs = {"input_ids": mask, "attention_mask": mask, "completion_mask": mask}
        chosen, rejected = self._reference.sums(rows)
        return self.trl_loss(scores, inputs | {"ref_chosen_logps": chosen, "ref_rejected_logps": rejected})

    def _whole_step(self, model: nn.Module, step: Step) -> tuple[float, dict[Row, tuple[Tensor, Tensor]]]:
        """One more forward pass, for a loss that is no sum over pairs: its value, and its grad at each token."""
        count, place = len(step.rows), {row: index for index, row in enumerate(step.rows)}
        device = self.args.device
        lengths = torch.tensor([len(row.sequences[side].scored) for side in (0, 1) for row in step.rows], device=device)
        mask = torch.arange(int(lengths.max()), device=device) < lengths[:, None]
        names = ("log_probs", "log_sum_sq_probs") if self.use_weighting else ("log_probs",)
        tables = torch.zeros(len(names), *mask.shape, device=device)
        for batch in step.batches:
            with torch.no_grad():
                scores = self.scores(model, batch)
            sequences = [side * count + place[row] for side in (0, 1) for row in batch.rows if batch.weight]
            for local, sequence in enumerate(sequences):
                for table, name in zip(tables, names, strict=True):
                    table[sequence, mask[sequence]] = scores[name][local, scores["label_mask"][local]]
        zeros = torch.zeros_like(tables[0])
        whole = {"label_mask": mask, "is_top1": mask, "entropy": zeros, "mean_logits": zeros, "aux_loss": zeros[0, 0]}
        whole |= dict(zip(names, processes.add(tables), strict=True))
        with torch.enable_grad():
            whole["log_probs"] = whole["log_probs"].clone().requires_grad_()
            loss, _ = self._pair_loss(whole, step.rows)
            (grad,) = torch.autograd.grad(loss, whole["log_probs"])
        return loss.item(), {row: (grad[i, mask[i]], grad[count + i, mask[count + i]]) for row, i in place.items()}

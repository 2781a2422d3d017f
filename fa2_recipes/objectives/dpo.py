"""Direct preference optimization: TRL's losses on the log-probabilities of a pair and of its reference."""

import itertools
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fa2_recipes import console, processes
from fa2_recipes.batching.rows import Row
from fa2_recipes.batching.splitting import MicroBatch
from fa2_recipes.config.objective import Objective
from fa2_recipes.errors import InputError
from fa2_recipes.execution import route
from fa2_recipes.execution.runner import Scores
from fa2_recipes.objectives.pairs import PairTrainer
from fa2_recipes.objectives.reference import Reference
from fa2_recipes.objectives.weighting import weighted
from fa2_recipes.training.loop import Step, trained_tokens

OBJECTIVE = Objective(
    "dpo",
    rows="dpo",
    needs_reference=True,
    per_token_metrics={"entropy": (0, 1), "mean_token_accuracy": (0,), "logits/chosen": (0,), "logits/rejected": (1,)},
)


class DPOTrainer(PairTrainer):
    """TRL's DPOTrainer with each prompt computed once, and with the model's own start for its reference."""

    objective = OBJECTIVE
    loss_weights: list[float]

    def start(self) -> None:
        if not self._is_started:
            super().start()
            self._reference = Reference(self.engine, route.keeps_start(self.recipe), self.ld_alpha)
            self._is_precomputed = route.keeps_start(self.recipe)
            self.precompute_ref_logps = True

    def save_extras(self, folder: Path) -> None:
        self._reference.save(folder)

    def load_extras(self, folder: Path) -> None:
        """Runs while the model still has its first weights, so a run that was made longer gets its new pairs too."""
        self._reference.load(folder)
        if not route.keeps_start(self.recipe):
            with self.engine.running():
                self._precompute(self.model_wrapped)

    def prepare_step(self, model: nn.Module, step: Step) -> None:
        if not self._is_precomputed:
            self._precompute(model)
        if not self._reference.knows(step.rows):
            if self.state.global_step and not route.keeps_start(self.recipe):
                cause = "These pairs have no reference, and the model has moved from its start."
                raise InputError(cause, "Give them to the trainer's constructor as eval_dataset.")
            self._reference.compute(model, step.batches)
        # AOT sorts the step's pairs, and the weighted SFT term is a product of two means over them.
        coupled = {"aot", "aot_unpaired", *(["sft"] if self.use_weighting else [])} & set(self.loss_types)
        is_split = processes.count() * len(step.batches) > 1
        self._whole = self._whole_step(model, step) if coupled and is_split else None

    def share_of_loss(self, model: nn.Module, step: Step, batch: MicroBatch) -> tuple[Tensor, dict[str, float]]:
        scores = self.scores(model, batch)
        share = step.row_share(batch)
        # The SFT term is a mean over the chosen tokens; the others are means over the pairs.
        per_token = trained_tokens(batch.rows) * len(step.rows) / (trained_tokens(step.rows) * len(batch.rows))
        weights = self.loss_weights
        self.loss_weights = [
            w * (per_token if kind == "sft" else 1) for kind, w in zip(self.loss_types, weights, strict=True)
        ]
        try:
            loss, metrics = self._pair_loss(scores, batch.rows)
        finally:
            self.loss_weights = weights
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
        loss, metrics = self.trl_loss(scores, inputs | self._reference.inputs(rows))
        return loss.to(self.args.device), metrics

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
            sequences = [side * count + place[row] for side in (0, 1) for row in batch.rows if not batch.filler]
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

    def _precompute(self, model: nn.Module) -> None:
        """Where the start is too large to keep: every pair that the run will meet, before the first update."""
        self._is_precomputed = True
        steps = itertools.islice(self.get_train_dataloader(), self.args.max_steps if self.args.max_steps > 0 else None)
        held_out = self.get_eval_dataloader() if self.eval_dataset is not None else ()
        missing = (inputs["rows"] for inputs in itertools.chain(steps, held_out))
        training = self.model.training
        self.set_mode(model, training=True)
        for count, rows in enumerate(rows for rows in missing if not self._reference.knows(rows)):
            if count == 0:
                console.say("reference", "computing it for all pairs first, so that no second model is needed")
            self._reference.compute(model, self.engine.split(rows))
            self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        self.set_mode(model, training)

"""Kahneman-Tversky optimization: TRL's loss on single answers that are labelled good or bad."""

import dataclasses
import itertools

import numpy as np
import torch
import trl
from datasets import Dataset
from torch import Tensor, nn
from torch.nn.functional import pad

from fa2_recipes.batching.sequences import Row, TokenSequence
from fa2_recipes.batching.splitting import MicroBatch, Step
from fa2_recipes.batching.steps import Steps
from fa2_recipes.config import recipes
from fa2_recipes.data.tokens import IGNORED
from fa2_recipes.errors import require
from fa2_recipes.objectives.reference_loop import ReferenceLoop
from fa2_recipes.objectives.weighting import counted
from fa2_recipes.system import processes
from fa2_recipes.terminal import console


class KTOTrainer(ReferenceLoop, trl.KTOTrainer):
    """TRL's KTOTrainer on packed rows. It estimates the KL divergence once for a whole step, however that is split."""

    objective = recipes.KTO

    def start(self) -> None:
        if not self._is_started:
            super().start()
            if self.train_dataset is not None:
                labels = np.asarray(self.train_dataset.with_format("arrow")["label"])
                good = f"{labels.sum():,} good rows at --desirable_weight {self.desirable_weight:g}"
                bad = f"{(~labels).sum():,} bad rows at --undesirable_weight {self.undesirable_weight:g}"
                console.say("weights", f"{good}, {bad}")

    def get_train_dataloader(self) -> Steps:
        """As in TRL, `sequential` shuffles once. Each epoch then has the same steps, and needs no new reference."""
        if self.args.train_sampling_strategy != "sequential":
            return super().get_train_dataloader()
        return Steps(self.train_dataset, self.recipe.batch_size, self.args.seed, reshuffles=False)

    def get_eval_dataloader(self, eval_dataset: Dataset | None = None) -> Steps:
        """Shuffled too: in a file, neighbours often share their prompt, and would not be mismatched by a swap."""
        return dataclasses.replace(super().get_eval_dataloader(eval_dataset), seed=self.args.seed)

    def collated(self, rows: list[Row]) -> dict[str, Tensor]:
        parts = (
            (row.sequences[0].prompt.tolist(), row.sequences[0].answer.tolist(), row.values["label"]) for row in rows
        )
        inputs = self.data_collator(
            [dict(zip(("prompt_ids", "completion_ids", "label"), one, strict=True)) for one in parts]
        )
        labels = inputs["input_ids"].masked_fill(inputs["completion_mask"] == 0, IGNORED)
        return {"input_ids": inputs["input_ids"], "attention_mask": inputs["attention_mask"], "labels": labels}

    def compared(self, rows: list[Row]) -> list[list[Row]]:
        return [rows, self._mismatched(rows)] if self.calculate_KL else [rows]

    def prepare_step(self, model: nn.Module, step: Step) -> None:
        self.require_reference(model, step)
        self._kl: dict[str, Tensor] = {}
        if self.calculate_KL:
            rows = self._mismatched(step.rows)
            mismatched = self.forward.step(rows)
            self.require_reference(model, mismatched)
            self._kl = {"KL_logps": self._log_probs(model, mismatched), "ref_KL_logps": self._reference.sums(rows)[0]}

    def share_of_loss(self, model: nn.Module, step: Step, batch: MicroBatch) -> tuple[Tensor, dict[str, float]]:
        # On the host, where the reference is added up too.
        scores = {name: values.cpu() for name, values in self.scores(model, batch).items()}
        mask = pad(scores["label_mask"].long(), (1, 0))
        good = torch.tensor([row.values["label"] for row in batch.rows], dtype=torch.bool)
        inputs = {"input_ids": mask, "attention_mask": mask, "completion_mask": mask, "label": good}
        loss, metrics = self.trl_loss(scores, inputs | {"ref_logps": self._reference.sums(batch.rows)[0]} | self._kl)
        metrics.pop("rewards/margins", None)
        shares: dict[str, float] = {}
        for name, value in metrics.items():
            kind, _, side = name.partition("/")
            own = good == (side == "chosen") if side else torch.ones_like(good)
            weight = int(mask[own].sum() if kind in ("entropy", "logits") else own.sum()) / len(step.rows)
            shares |= counted(name, value, weight)
        return loss * step.row_share(batch), shares

    def finish_metrics(self, totals: dict[str, float]) -> dict[str, float]:
        metrics = super().finish_metrics(totals)
        if "rewards/chosen" in metrics and "rewards/rejected" in metrics:
            metrics["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"]
        return metrics

    def _mismatched(self, rows: list[Row]) -> list[Row]:
        """Each prompt with the answer of the row before it, as TRL pairs them within a batch."""
        mismatched = []
        for row, before in zip(
            rows, [rows[-1] if len(rows) > 1 else self._other_than(rows[0]), *rows[:-1]], strict=True
        ):
            prompt = row.sequences[0].prompt
            answer = before.sequences[0].answer[: self.args.max_length and self.args.max_length - len(prompt)]
            mismatched.append(Row([TokenSequence.of(prompt, answer, row.sequences[0].media)], group=row.group))
        return mismatched

    def _other_than(self, row: Row) -> Row:
        """For a step of one row, as an epoch's last may be: the first training row with another answer and prompt."""
        own, rows = row.sequences[0], (step["rows"][0] for step in Steps(self.train_dataset, 1))
        others = (one for one in rows if not np.array_equal(one.sequences[0].answer, own.answer))
        found = list(itertools.islice(others, 64))
        cause = "Every row has the same answer, and KTO estimates the KL divergence from other rows' answers."
        require(bool(found), cause, "Add other rows, or take --loss_type apo_zero_unpaired.")
        return min(
            found,
            key=lambda one: one.sequences[0].common_length(own) >= len(own.prompt) == len(one.sequences[0].prompt),
        )

    def _log_probs(self, model: nn.Module, step: Step) -> Tensor:
        """The policy's log-probability of each row's answer, from all processes and without a gradient."""
        with torch.no_grad():
            queued = [(batch, self.scores(model, batch)["log_probs"]) for batch in step.batches]
        own = {
            row.key: total
            for batch, log_probs in queued
            for row, total in zip(batch.rows, log_probs.cpu().sum(1).tolist(), strict=True)
            if batch.weight
        }
        found = {key: total for some in processes.gather(own) for key, total in some.items()}
        return torch.tensor([found[row.key] for row in step.rows])

"""TRL's trainers on our loop. The losses and metrics stay TRL's own. The only module that uses its private names."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import trl
from torch import Tensor, nn
from torch.nn.functional import pad

from fa2_recipes import architecture, console, processes
from fa2_recipes.config import TrainConfig
from fa2_recipes.errors import InputError
from fa2_recipes.fast import route
from fa2_recipes.fast.engine import Scores
from fa2_recipes.fast.loop import Step, trained_tokens
from fa2_recipes.fast.reference import Reference
from fa2_recipes.fast.rows import Row
from fa2_recipes.fast.saving import Saving
from fa2_recipes.fast.splitting import MicroBatch

_PER_TOKEN_METRICS = ("entropy", "mean_token_accuracy", "logits/chosen", "logits/rejected")


class _OnLoop(Saving):
    def __init__(self, model: nn.Module, args: Any, *, recipe: TrainConfig, **kwargs: Any) -> None:
        """Takes the arguments of TRL's trainer, the recipe's flags, and rows that `data.prepare` made."""
        self.recipe = recipe
        # With several GPUs in sight, one process would wrap the model in DataParallel, which TRL refuses.
        args._n_gpu = min(args.n_gpu, 1)
        config = architecture.base_of(model).config
        if args.ddp_find_unused_parameters is None:
            # An expert, or a vision tower, may get no gradient.
            text = config.get_text_config()
            args.ddp_find_unused_parameters = text is not config or hasattr(text, "num_experts_per_tok")
        try:
            super().__init__(model=model, args=args, **kwargs)
        except (ValueError, NotImplementedError) as error:
            raise InputError(f"TRL refuses these settings: {error}", "Change the flag or --trainer_args.") from error
        if getattr(args, "disable_dropout", False):
            # TRL turns off nn.Dropout modules. Many models keep a rate as a number, and would get a noisy reference.
            for module in model.modules():
                for name, value in list(vars(module).items()):
                    if isinstance(value, float) and name.endswith(("dropout", "pdrop", "layerdrop")):
                        setattr(module, name, 0.0)

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset

    def report(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._metrics["train"][name].append(value)
        self._metrics["train"]["num_tokens"] = [metrics["num_tokens"]]

    def trl_loss(self, scores: Scores, inputs: dict[str, Tensor]) -> tuple[Tensor, dict[str, float]]:
        """TRL's loss and metrics for this process's rows alone. The forward pass has run, and gave `scores`."""
        with self._alone(next(iter(scores.values())).device) as metrics:
            loss = self.compute_loss(lambda **_: SimpleNamespace(**scores), inputs)
        return loss, {name: values[-1] for name, values in metrics.items() if name != "num_tokens"}

    @contextmanager
    def _alone(self, device: torch.device) -> Iterator[dict[str, list[float]]]:
        # TRL gathers its metrics, which needs equally many rows on each process. The loop combines them instead.
        mode = "train" if self.model.training else "eval"
        accelerator, logged = self.accelerator, self._metrics[mode]
        self.accelerator, self._metrics[mode] = _OneProcess(accelerator, device), type(logged)(list)
        try:
            yield self._metrics[mode]
        finally:
            self.accelerator, self._metrics[mode] = accelerator, logged

    def _stock_scores(self, model: nn.Module, inputs: dict[str, Tensor]) -> Scores:
        extra = {"output_router_logits": True} if self.aux_loss_enabled else {}
        return dict(model(**self._prepare_inputs(inputs), fused_lm_head=True, use_cache=False, **extra))

    def _scores(self, model: nn.Module, batch: MicroBatch) -> Scores:
        with self.engine.autocast():
            return self.engine.scores(model, batch)


class _OneProcess:
    num_processes = 1

    def __init__(self, accelerator: Any, device: torch.device) -> None:
        self._accelerator, self.device = accelerator, device

    def gather(self, tensor: Tensor) -> Tensor:
        return tensor

    gather_for_metrics = gather

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)


def _weighted(metrics: dict[str, float], step: Step, batch: MicroBatch) -> dict[str, float]:
    rows, tokens = step.row_share(batch), step.token_share(batch)
    return {
        name: value * (1 if name.startswith(("min_", "max_")) else tokens if name in _PER_TOKEN_METRICS else rows)
        for name, value in metrics.items()
    }


class SFTTrainer(_OnLoop, trl.SFTTrainer):
    """TRL's SFTTrainer without padding."""

    task = "sft"

    def padded_scores(self, model: nn.Module, rows: list[Row]) -> Scores:
        fields = [{name: row.fields[name] for name in ("input_ids", "labels")} for row in rows]
        return self._stock_scores(model, self.data_collator(fields))

    def share_of_loss(self, model: nn.Module, step: Step, batch: MicroBatch) -> tuple[Tensor, dict[str, float]]:
        scores = self._scores(model, batch)
        loss, metrics = self.trl_loss(scores, {"attention_mask": scores["label_mask"]})
        return loss * step.token_share(batch), _weighted(metrics, step, batch)


class DPOTrainer(_OnLoop, trl.DPOTrainer):
    """TRL's DPOTrainer with each prompt computed once, and with the model's own start for its reference."""

    task = "dpo"
    loss_weights: list[float]

    def __init__(self, model: nn.Module, args: Any, *, recipe: TrainConfig, **kwargs: Any) -> None:
        # Told of a reference, TRL neither loads a second model nor copies the adapter. The property drops it.
        super().__init__(model, args, recipe=recipe, ref_model=nn.Identity(), **kwargs)

    @property
    def ref_model(self) -> None:
        return None

    @ref_model.setter
    def ref_model(self, _: Any) -> None:
        pass

    def start(self) -> None:
        if not self._is_started:
            super().start()
            self._reference = Reference(self.engine, route.keeps_start(self.recipe), self.ld_alpha)
            self._is_precomputed = route.keeps_start(self.recipe)
            self.precompute_ref_logps = True

    def _precompute_ref_logps(self, dataset: Any, *_: Any) -> Any:
        return dataset

    def save_extras(self, folder: Path) -> None:
        self._reference.save(folder)

    def load_extras(self, folder: Path) -> None:
        self._reference.load(folder)
        self._is_precomputed = True

    def padded_scores(self, model: nn.Module, rows: list[Row]) -> Scores:
        inputs = self.data_collator([row.fields for row in rows])
        inputs["labels"] = inputs["input_ids"].masked_fill(inputs.pop("completion_mask") == 0, -100)
        return self._stock_scores(model, inputs)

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
        scores = self._scores(model, batch)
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
            whole_loss, slopes = self._whole
            slope = torch.cat([slopes[row][side] for side in (0, 1) for row in batch.rows])
            term = (scores["log_probs"][scores["label_mask"]] * slope).sum() * len(step.rows) / len(batch.rows)
            loss = whole_loss + term - term.detach()
            loss = loss + self.router_aux_loss_coef * scores["aux_loss"] if self.aux_loss_enabled else loss
        return loss * share, _weighted(metrics, step, batch)

    def _pair_loss(self, scores: Scores, rows: list[Row]) -> tuple[Tensor, dict[str, float]]:
        """On the host: the GPU would stand idle for TRL's hundred tiny operations, and for each metric's copy."""
        scores = {name: values.cpu() for name, values in scores.items()}
        mask = pad(scores["label_mask"].long(), (1, 0))
        inputs = {"input_ids": mask, "attention_mask": mask, "completion_mask": mask}
        loss, metrics = self.trl_loss(scores, inputs | self._reference.inputs(rows))
        return loss.to(self.args.device), metrics

    def _whole_step(self, model: nn.Module, step: Step) -> tuple[float, dict[Row, tuple[Tensor, Tensor]]]:
        """One more forward pass, for a loss that is no sum over pairs: its value, and its slope at each token."""
        count, place = len(step.rows), {row: index for index, row in enumerate(step.rows)}
        device = self.args.device
        lengths = torch.tensor([len(row.sequences[side].scored) for side in (0, 1) for row in step.rows], device=device)
        mask = torch.arange(int(lengths.max()), device=device) < lengths[:, None]
        names = ("log_probs", "log_sum_sq_probs") if self.use_weighting else ("log_probs",)
        tables = torch.zeros(len(names), *mask.shape, device=device)
        for batch in step.batches:
            with torch.no_grad():
                scores = self._scores(model, batch)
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
            (slope,) = torch.autograd.grad(loss, whole["log_probs"])
        return loss.item(), {row: (slope[i, mask[i]], slope[count + i, mask[count + i]]) for row, i in place.items()}

    def _precompute(self, model: nn.Module) -> None:
        """Where the start is too large to keep: every pair that the run will meet, before the first update."""
        self._is_precomputed = True
        console.say("reference", "computing it for all pairs first, so that no second model is needed")
        limit = self.state.max_steps or None
        steps = itertools.islice(self.get_train_dataloader(), limit)
        held_out = self.get_eval_dataloader() if self.eval_dataset is not None else ()
        training = self.model.training
        self.set_mode(model, training=True)
        for inputs in itertools.chain(steps, held_out):
            self._reference.compute(model, self.engine.split(inputs["rows"]))
            self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        self.set_mode(model, training)


class RewardTrainer(_OnLoop, trl.RewardTrainer):
    """TRL's RewardTrainer on the same pairs as DPO."""

    task = "reward"

    def padded_scores(self, model: nn.Module, rows: list[Row]) -> Scores:
        pairs = [{"chosen_ids": row.sequences[0].ids, "rejected_ids": row.sequences[1].ids} for row in rows]
        return {"logits": model(**self._prepare_inputs(self.data_collator(pairs)), use_cache=False).logits.float()}

    def share_of_loss(self, model: nn.Module, step: Step, batch: MicroBatch) -> tuple[Tensor, dict[str, float]]:
        scores = self._scores(model, batch)
        loss, metrics = self.trl_loss(scores, {"attention_mask": torch.zeros(1)})
        return loss * step.row_share(batch), _weighted(metrics, step, batch)

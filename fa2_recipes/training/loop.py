"""The Trainer's loop with one whole optimizer step for a batch, which is split here and adds up to the same update."""

import dataclasses
import gc
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput
from typing_extensions import override

from fa2_recipes.batching.sequences import Row
from fa2_recipes.batching.splitting import MicroBatch, Step, scored_tokens
from fa2_recipes.batching.steps import Steps
from fa2_recipes.config import TrainConfig
from fa2_recipes.config.objective import Objective
from fa2_recipes.errors import GuardError
from fa2_recipes.execution.planned import PlannedForward
from fa2_recipes.parallel.strategy import Strategy
from fa2_recipes.system import processes
from fa2_recipes.terminal import console

WEIGHT = "weight of "
"""Begins the name of a share that the metric of the remaining name is divided by, once both are added up."""


def is_extreme(metric: str) -> Callable[[Iterable[float]], float] | None:
    """`min` or `max`, if the metric is one. The other metrics of a step are sums of its micro-batches' shares."""
    for word, extreme in (("min", min), ("max", max)):
        if metric.startswith(f"{word}_") or metric.endswith((f"/{word}", f"_{word}")):
            return extreme
    return None


@dataclasses.dataclass
class Outcome:
    """What the last optimizer step saw, for the guards."""

    rows: list[Row]
    loss: float
    grad_norm: Tensor | float = 0.0


class StepLoop(Trainer):
    """A subclass gives `objective` and `share_of_loss`."""

    objective: Objective
    recipe: TrainConfig
    strategy: Strategy
    forward: PlannedForward
    collate: Callable[[MicroBatch], dict[str, Tensor]] | None = None
    """Pads a micro-batch in place of the forward pass's own way."""
    outcome: Outcome
    accelerator: Any
    control: Any
    optimizer: Any
    more_metrics: Callable[[], dict[str, float]] | None = None
    """Called on every process in each evaluation. Its figures join that evaluation's."""
    _is_started = False
    _is_training: bool | None = None
    _upcoming: Callable[[], list[Row]] | None = None

    def share_of_loss(self, model: nn.Module, step: Step, batch: MicroBatch) -> tuple[Tensor, dict[str, float]]:
        """What `batch` adds to the step's loss, and to each metric. The loop applies the batch's weight."""
        raise NotImplementedError

    def answered(self, rows: list[Row]) -> tuple[list[Row], dict[str, float]]:
        """The rows that a step computes, and metrics of them. An objective that samples its answers does so here."""
        return rows, {}

    def prepare_step(self, model: nn.Module, step: Step) -> None:
        """Runs before the micro-batches of each training or evaluation step."""

    def finish_metrics(self, totals: dict[str, float]) -> dict[str, float]:
        """The metrics to log, from the added shares of a training step or of a whole evaluation."""
        names = (name for name in totals if not name.startswith(WEIGHT))
        return {name: totals[name] / totals.get(WEIGHT + name, 1) for name in names}

    def new_forward(self, dtype: torch.dtype) -> PlannedForward:
        """The model's forward pass, before it is checked and planned."""
        return PlannedForward(self.model, dtype, self.recipe, self.objective, getattr(self, "aux_loss_enabled", False))

    def start(self) -> None:
        """Shards, checks and plans. Not in the constructor, because the weights are final only after it."""
        if self._is_started:
            return
        self._is_started = True
        dtype = torch.bfloat16 if self.args.bf16 else torch.float16 if self.args.fp16 else torch.float32
        self.forward = self.new_forward(dtype)
        self.forward.collate = self.collate or self.forward.collate
        self.strategy.wrap(self.model, self.accelerator, dtype)
        self._trainable = [weight for weight in self.model.parameters() if weight.requires_grad]
        datasets = [rows for rows in (self.train_dataset, self.eval_dataset) if rows is not None]
        self.forward.start(datasets)
        max_norm = self.args.max_grad_norm
        if own := self.strategy.wrap_optimizer(self.model, self.accelerator, self.create_optimizer, dtype, max_norm):
            self.model_wrapped, self.optimizer = own

    @override
    def train(self, *args: Any, **kwargs: Any) -> Any:
        self.start()
        self._is_training = None
        # The GPU stands idle between two steps. Walking every module, or every object for garbage, would prolong that.
        self.model.zero_grad = self._zero_grad
        gc.freeze()
        try:
            return super().train(*args, **kwargs)
        finally:
            gc.unfreeze()
            del self.model.zero_grad
            self.forward.release()

    @override
    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # Resumed from the checkpoint of its last step, the Trainer would take one more.
        self.control.should_training_stop |= self.state.global_step >= self.state.max_steps
        if not self.control.should_training_stop:
            super()._run_epoch(*args, **kwargs)

    @override
    def _evaluate(self, trial: Any, ignore_keys_for_eval: Any, skip_scheduler: bool = False) -> dict[str, float]:
        # A schedule that follows a metric must also see an evaluation that a resumed run makes up for.
        return super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler and self.state.global_step == 0)

    def _zero_grad(self, set_to_none: bool = True) -> None:
        for weight in self._trainable:
            weight.grad = None

    @property
    def rows_per_step(self) -> int:
        return self.objective.rows_per_step(self.recipe.batch_size)

    @override
    def get_train_dataloader(self) -> Steps:
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        shuffled = self.args.train_sampling_strategy != "sequential"
        return Steps(self.train_dataset, self.rows_per_step, seed if shuffled else None)

    @override
    def get_resumed_dataloader(self, dataloader: Steps, num_batches: int) -> Steps:
        return dataclasses.replace(dataloader, skip=num_batches)

    @override
    def get_eval_dataloader(self, eval_dataset: Dataset | None = None) -> Steps:
        return Steps(self.eval_dataset if eval_dataset is None else eval_dataset, self.rows_per_step)

    @override
    def get_total_train_batch_size(self, args: Any) -> int:
        return self.recipe.batch_size

    @override
    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        self.set_mode(model, training=True)
        self.forward.read_ahead(inputs)
        rows, metrics = self.answered(inputs["rows"])
        self._upcoming = None if self.objective.answers else inputs.get("upcoming")
        metrics = self.finish_metrics(metrics | self._fitted(model, rows))
        self.get_ready()
        self.outcome = Outcome(rows, metrics.pop("loss"))
        self.state.num_input_tokens_seen += sum(row.length for row in rows)
        self.report(metrics | {"num_tokens": self.state.num_input_tokens_seen})
        return torch.full((), self.outcome.loss, device=self.args.device)

    @override
    def evaluation_loop(self, dataloader: Steps, *_: Any, metric_key_prefix: str = "eval", **__: Any) -> Any:
        self.start()
        model = self.model_wrapped
        self.set_mode(model, training=False)
        self.callback_handler.eval_dataloader = dataloader
        sums: dict[str, float] = defaultdict(float)
        total = 0
        for inputs in dataloader:
            self.forward.read_ahead(inputs)
            rows, metrics = self.answered(inputs["rows"])
            weight = scored_tokens(rows) if self.objective.mean_over == "tokens" else len(rows)
            with torch.no_grad():
                for name, value in (metrics | self._fitted(model, rows)).items():
                    sums[name] += weight * value
            total += weight
            self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        means = self.finish_metrics({name: value / total for name, value in sums.items()})
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in means.items()}
        if self.more_metrics:
            metrics |= {f"{metric_key_prefix}_{name}": value for name, value in self.more_metrics().items()}
        return EvalLoopOutput(None, None, metrics, len(dataloader.dataset))

    def report(self, metrics: dict[str, float]) -> None:
        """Hands a training step's metrics to the next log."""
        raise NotImplementedError

    def get_ready(self) -> None:
        """Prepares the next training step's batches, once. Call it where the host would only wait for the GPU."""
        upcoming, self._upcoming = self._upcoming, None
        if upcoming:
            self.forward.get_ready(upcoming())

    def set_mode(self, model: nn.Module, training: bool) -> None:
        # Walking the modules takes milliseconds, during which the GPU would stand idle.
        if training != self._is_training or training != self.model.training:
            model.train(training)
            self._is_training = training
            if switch := getattr(self.optimizer, "train" if training else "eval", None):
                switch()

    def _fitted(self, model: nn.Module, rows: list[Row]) -> dict[str, float]:
        """One step, begun again in smaller pieces whenever the memory runs out."""
        while True:
            try:
                return self._run(model, self.forward.step(rows))
            except torch.OutOfMemoryError as error:
                if processes.count() > 1 or self.strategy.shards_state:
                    fix = "Run the same command with a lower --max_memory: it goes on from the last checkpoint."
                    raise GuardError(f"Step {self.state.global_step + 1} ran out of memory.", fix) from error
            model.zero_grad()
            self.forward.shrink(rows)
            console.say(
                "memory", f"ran out; doing the step again with {self.forward.plan.describe(self.forward.workload)}"
            )

    def _run(self, model: nn.Module, step: Step) -> dict[str, float]:
        shares = []
        with self.forward.running():
            self.prepare_step(model, step)
            for index, batch in enumerate(step.batches, start=1):
                is_last = index == len(step.batches)
                self.forward.arrange(batch)
                with self.strategy.micro_batch(model, self.accelerator, is_last):
                    loss, metrics = self.share_of_loss(model, step, batch)
                    loss = loss * batch.weight
                    shares.append({"loss": loss.item()} | (metrics if batch.weight else {}))
                    # The processes' gradients are averaged, and these shares must add up.
                    if torch.is_grad_enabled():
                        self.strategy.backward(loss * processes.count(), self.accelerator)
        totals: dict[str, float] = {}
        for share in (share for some in processes.gather(shares) for share in some):
            for name, value in share.items():
                totals[name] = (is_extreme(name) or sum)((totals[name], value)) if name in totals else value
        return totals

    @override
    def _clip_grad_norm(self, model: nn.Module) -> Any:
        return self.strategy.clip(self._trainable, self.accelerator, self.args.max_grad_norm)

    @override
    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        if grad_norm is None:
            grad_norm = self.strategy.clip(self._trainable, self.accelerator, math.inf)
        self.outcome.grad_norm = grad_norm
        return grad_norm

    @override
    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if not self.strategy.places_model:
            super()._move_model_to_device(model, device)

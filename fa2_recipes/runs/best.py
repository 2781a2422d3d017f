"""Keeps the checkpoint of the best evaluation, and stops a run that has ceased to improve.

All that it knows is in metrics.jsonl, so a resumed run chooses as an unbroken one does.
"""

import math
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from fa2_recipes.config import TrainConfig
from fa2_recipes.errors import InputError, did_you_mean
from fa2_recipes.stored import records
from fa2_recipes.system import processes
from fa2_recipes.terminal import console


class BestStep(TrainerCallback):
    """The evaluation before the first step is no candidate. Of equal ones, the earliest is the best."""

    def __init__(self, config: TrainConfig, trainer: Any, folder: Path) -> None:
        self._trainer, self._folder = trainer, folder
        self._name, self._sign = config.best_metric, 1 if config.best_is_greatest else -1
        self._loads, self._patience = config.loads_best, config.early_stopping_patience
        self._values: dict[int, float | None] = {}
        self._best: int | None = None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._values, self._best = processes.on_first(self._recorded)
        self._decide(state, control)
        every = args.eval_steps * (state.max_steps if args.eval_steps < 1 else 1) if args.eval_steps else math.inf
        count = math.ceil(state.max_steps / every if args.eval_strategy == "steps" else state.num_train_epochs)
        if self._patience and self._patience + 1 >= count:
            cause = f"--early_stopping_patience {self._patience} cannot stop a run of {count} evaluations early"
            console.warn(f"{cause}. Lower it, or evaluate more often with --eval_steps")

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, metrics: dict[str, float], **_: Any
    ) -> None:
        if f"eval_{self._name}" not in metrics:
            known = [name.removeprefix("eval_") for name in metrics if name.startswith("eval_")]
            fix = f"{did_you_mean(self._name, known)} Give one of: {', '.join(known)}.".strip()
            raise InputError(f"--metric_for_best_model is {self._name}, which no evaluation measures.", fix)
        if not (step := state.global_step):
            return
        value = metrics[f"eval_{self._name}"]
        self._values[step] = value if math.isfinite(value) else None
        self._best = self._best_of([step] if self._best is None else [self._best, step])
        self._decide(state, control)
        ends_with_checkpoint = control.should_training_stop and args.save_strategy == "steps"
        control.should_save |= (self._loads and self._best == step) or ends_with_checkpoint

    def finish(self) -> dict[str, Any]:
        """Puts the best weights in the model, if the flags ask for that. Returns the `results` for run.json."""
        state = self._trainer.state
        results: dict[str, Any] = {"stopped_early": state.global_step < state.max_steps and self._is_out_of_patience}
        if self._loads and self._best is None:
            console.warn(f"No evaluation gave a finite {self._name}, so the last weights are saved")
        elif self._loads and self._best is not None:
            if self._best != state.global_step:
                checkpoint = self._checkpoint(self._best)
                if damage := processes.on_first(lambda: records.checkpoint_damage(checkpoint)):
                    cause = f"{checkpoint} held the best weights, but {damage}."
                    raise InputError(cause, "Run the same command again: it takes the best checkpoint that is whole.")
                self._trainer.load_weights(checkpoint)
            value = self._values[self._best]
            results["best"] = {"step": self._best, "metric": self._name, "value": value}
            console.say(
                "best", f"step {self._best:,}, with a held-out {self._name} of {value:.4g}; its weights are saved"
            )
        return results

    @property
    def _is_out_of_patience(self) -> bool:
        return self._patience is not None and sum(step > (self._best or 0) for step in self._values) >= self._patience

    def _decide(self, state: TrainerState, control: TrainerControl) -> None:
        if self._loads:
            self._trainer.kept_step = self._best
        if self._is_out_of_patience and state.global_step < state.max_steps:
            control.should_training_stop = True
            reason = f"{self._name} has not improved since step {self._best or 0:,}"
            console.say("run", f"stops early after step {state.global_step:,}: the held-out {reason}")

    def _recorded(self) -> tuple[dict[int, float | None], int | None]:
        """The values up to the step that the run goes on from, and the best step whose weights are at hand."""
        key = f"eval_{self._name}"
        entries = records.read_metrics(self._folder)
        self._values = {entry["step"]: entry[key] for entry in entries if key in entry and entry["step"]}
        best = self._best_of(list(self._values))
        if self._loads and best is not None and (damage := records.checkpoint_damage(self._checkpoint(best))):
            console.warn(f"Step {best:,} was the best, but its checkpoint is lost: {damage}. The next best counts")
            best = self._best_of(
                [step for step in self._values if not records.checkpoint_damage(self._checkpoint(step))]
            )
        return self._values, best

    def _best_of(self, steps: list[int]) -> int | None:
        ranks = {step: self._sign * value for step in steps if (value := self._values[step]) is not None}
        return max(sorted(ranks), key=ranks.__getitem__, default=None)

    def _checkpoint(self, step: int) -> Path:
        return self._folder / f"checkpoint-{step}"

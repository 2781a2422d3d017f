"""Callbacks that stop a run before it spoils its weights, and that save it before it is stopped."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import DefaultFlowCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from fa2_recipes.errors import DivergedError, Stopped
from fa2_recipes.rollouts import watch
from fa2_recipes.runs.signals import Signals
from fa2_recipes.system import hardware, processes
from fa2_recipes.terminal import console
from fa2_recipes.training.checkpoints import Checkpoints
from fa2_recipes.training.loop import StepLoop

# The loss scale starts at 65,536 and halves at each skip. After this many it is below 1, and not the cause.
MOST_SKIPS = 18
CHECKPOINT_SECONDS = 600


class FiniteGuard(TrainerCallback):
    """Raises on a loss or a gradient that is not finite, and keeps it from the weights."""

    def __init__(self, trainer: StepLoop, where: Callable[[dict[str, Any]], str]) -> None:
        self._trainer, self._where = trainer, where
        self._skips = 0
        self._told: Any = None

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, *_: Any, optimizer: Any, **__: Any
    ) -> None:
        outcome, optimizer = self._trainer.outcome, getattr(optimizer, "optimizer", optimizer)
        # Fused AdamW can skip its step on the device, as it does for a loss scaler. Told to, it is queued while the
        # backward pass still runs. To read the norm first would leave the GPU idle for that long.
        can_skip = isinstance(optimizer, torch.optim.AdamW) and optimizer.defaults["fused"] and not args.fp16
        if can_skip and not self._trainer.strategy.shards_state and math.isfinite(outcome.loss):
            self._told = optimizer
            self._told.found_inf = torch.as_tensor(outcome.grad_norm).isfinite().logical_not().float()
        else:
            self._check(args, state)

    def on_optimizer_step(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if self._told is not None:
            del self._told.found_inf
            self._told = None
            self._check(args, state)

    def _check(self, args: TrainingArguments, state: TrainerState) -> None:
        outcome = self._trainer.outcome
        norm = float(outcome.grad_norm)
        self._skips = 0 if math.isfinite(norm) else self._skips + 1
        if not math.isfinite(outcome.loss):
            fault = f"the loss is {outcome.loss}"
        elif self._skips and not args.fp16:
            fault = f"the gradient's norm is {norm}"
        elif self._skips >= MOST_SKIPS:
            fault = f"the gradients have overflowed in {self._skips} steps in a row"
        else:
            return
        rows = [origin._asdict() for origin in sorted(row.origin for row in outcome.rows)]
        fix = "Look at those rows with `fa2-recipes preview`. If they are sound, lower --learning_rate."
        if args.fp16:
            wider = "bf16 or fp32" if hardware.has_native_bf16() else "fp32"
            fix = f"The model's values have probably passed the range of fp16. Start again with --precision {wider}"
            fix += ", or with a lower --learning_rate." if state.global_step else "."
        raise DivergedError(
            f"At step {state.global_step + 1} {fault}. The weights were not touched, and the checkpoints are kept. "
            f"The step's rows: {', '.join(dict.fromkeys(map(self._where, rows)))}.",
            fix,
        )


class Checkpointing(TrainerCallback):
    """Asks for a checkpoint on the clock, and saves one and stops on a signal. All processes decide together.

    It must be the last callback, so that the others have seen a step when it stops the run.
    """

    def __init__(self, trainer: Checkpoints, signals: Signals, evaluated: set[int]) -> None:
        """`evaluated` holds the steps whose evaluation is in metrics.jsonl."""
        self._trainer, self._signals, self._evaluated = trainer, signals, evaluated
        self._saved_at = self._stepped_at = time.monotonic()
        self._has_ended = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Wraps the training. A signal then ends any sampling or scoring at once, and that step is not trained."""
        seconds = getattr(self._trainer.recipe, "reward_timeout", math.inf)
        before = watch.CURRENT.set(watch.Watch(lambda: self._signals.number, seconds, self._trainer))
        try:
            yield
        except watch.Signalled as signalled:
            self._stop_on(signalled.number)
        finally:
            watch.CURRENT.reset(before)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        # A resumed Trainer would save and evaluate as often as the checkpoint says, not as the flags now do.
        state.compute_steps(args, state.max_steps)
        if state.global_step and state.global_step not in self._evaluated:
            # A signal may have cut short the evaluation after the checkpoint's step.
            flow, control = DefaultFlowCallback(), TrainerControl()
            flow.on_step_end(args, state, control)
            if control.should_training_stop or float(state.epoch).is_integer():
                flow.on_epoch_end(args, state, control)
            args.eval_on_start = control.should_evaluate

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._signals.has_unsaved_step = True

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any
    ) -> None:
        if "loss" not in logs:
            return
        now = time.monotonic()
        due = now - self._saved_at + 2 * (now - self._stepped_at) >= CHECKPOINT_SECONDS
        self._stepped_at = now
        numbers, dues = zip(*processes.gather((self._signals.number, due)), strict=True)
        self._stop_on(max(numbers))
        # Saved here, since the Trainer's own request would wait for an evaluation, and may be withdrawn after it.
        if any(dues) and state.global_step < state.max_steps:
            self._trainer.save_checkpoint()

    def on_save(self, *_: Any, **__: Any) -> None:
        self._saved_at, self._signals.has_unsaved_step = time.monotonic(), False
        self._stop_on(self._signals.anywhere())

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if not self._has_ended:
            self._stop_on(self._signals.anywhere())

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._has_ended = True

    def _stop_on(self, number: int) -> None:
        if not number:
            return
        step = self._trainer.state.global_step
        if step == 0:
            raise Stopped("stopped before the first step.", 128 + number)
        if self._trainer.saved_step != step:
            console.say("run", f"saving a checkpoint of step {step:,}, after {signal.Signals(number).name}")
            self._trainer.save_checkpoint()
        overwrite = self._trainer.recipe.overwrite
        again = "Run it again to go on, with or without --overwrite." if overwrite else "The same command goes on."
        raise Stopped(f"stopped after step {step}. {again}", 128 + number)

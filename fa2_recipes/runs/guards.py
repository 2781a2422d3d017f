"""Callbacks that stop a run before it spoils its weights, and that save it before it is stopped."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from fa2_recipes import console, processes
from fa2_recipes.errors import GuardError, Stopped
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
        rows = sorted((row.fields for row in outcome.rows), key=lambda row: (row["source"], row["line"]))
        other = "--precision bf16 or fp32" if args.fp16 else "a lower --learning_rate"
        raise GuardError(
            f"At step {state.global_step + 1} {fault}. The weights were not touched, and the checkpoints are kept. "
            f"The step's rows: {', '.join(map(self._where, rows))}.",
            f"Look at those rows with `fa2-recipes preview`. If they are sound, start again with {other}.",
        )


class Checkpointing(TrainerCallback):
    """Asks for a checkpoint on the clock and on SIGTERM or Ctrl-C. All processes decide together."""

    def __init__(self) -> None:
        self._signal = self._stopping = 0
        self._saved_at = self._stepped_at = time.monotonic()

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        handlers = {number: signal.signal(number, self._hear) for number in (signal.SIGTERM, signal.SIGINT)}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _hear(self, number: int, _frame: Any) -> None:
        # A launcher passes on the Ctrl-C that its processes got too, so there a second one is no impatience.
        if self._signal == number == signal.SIGINT and processes.count() == 1:
            raise KeyboardInterrupt
        self._signal = number

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        # A resumed Trainer would save and evaluate as often as the checkpoint says, not as the flags now do.
        state.compute_steps(args, state.max_steps)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        now = time.monotonic()
        due = now - self._saved_at + 2 * (now - self._stepped_at) >= CHECKPOINT_SECONDS
        self._stepped_at = now
        signals, dues = zip(*processes.gather((self._signal, due)), strict=True)
        if state.global_step >= state.max_steps:
            # The finished model is saved next. A checkpoint here would leave a resumed run no step to end on.
            control.should_save = False
        elif max(signals):
            self._stopping = max(signals)
            console.say("run", f"got {signal.Signals(self._stopping).name}: saving a checkpoint")
            control.should_save = True
        else:
            control.should_save |= any(dues)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        control.should_save &= state.global_step < state.max_steps

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        self._saved_at = time.monotonic()
        if self._stopping:
            raise Stopped(f"stopped after step {state.global_step}. The same command goes on.", 128 + self._stopping)

    def on_prediction_step(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if state.global_step == 0 and (number := max(processes.gather(self._signal))):
            raise Stopped("stopped before the first step.", 128 + number)

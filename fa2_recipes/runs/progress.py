"""Writes each step to metrics.jsonl, and shows it: as a bar on a terminal, as a line now and then elsewhere.

A step that samples its answers is slow and has more to say, so each gets a line.
"""

import math
import re
import time
from collections import deque
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from transformers import TrainerCallback, TrainerState, TrainingArguments

from fa2_recipes.runs import storage
from fa2_recipes.stored import records
from fa2_recipes.system import processes
from fa2_recipes.terminal import console

_SECONDS_BETWEEN_LINES = 15
_LENGTH = "completions/mean_length"


class Reporter(TrainerCallback):
    def __init__(self, folder: Path, metrics: list[str]) -> None:
        self._folder, self._scores = folder, metrics
        terminal = console.terminal()
        columns = (TextColumn("step"), MofNCompleteColumn(), BarColumn(20), TextColumn("{task.description}"))
        self._bar = Progress(*columns, console=terminal, disable=not terminal.is_terminal, refresh_per_second=2)
        self._recent: deque[tuple[float, int]] = deque(maxlen=20)
        self._printed_at = 0.0
        self._shown = ExitStack()

    def close(self) -> None:
        self._shown.close()

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        self._tokens = state.num_input_tokens_seen
        self._task = self._bar.add_task("", total=state.max_steps, completed=state.global_step)
        if not self._bar.disable:
            self._shown.enter_context(console.drawing(self._bar))
        self._restart_clock()

    def on_log(self, args: TrainingArguments, state: TrainerState, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        entry = {"step": state.global_step} | logs
        if "loss" in logs:
            # From the end of the last step, so that fetching rows and logging count too.
            seconds, tokens = time.perf_counter() - self._since, state.num_input_tokens_seen - self._tokens
            self._restart_clock()
            self._tokens += tokens
            entry |= {"seconds": seconds, "tokens_per_second": tokens / seconds}
            self._recent.append((seconds, tokens))
            self._show(state, logs)
        elif "eval_loss" in logs:
            console.say("held out", f"step {state.global_step}: {held_out(logs, self._scores)}")
        else:
            return
        if processes.rank() == 0:
            with storage.writing(self._folder):
                records.append_step(self._folder / records.METRICS, entry)

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self._restart_clock()

    on_save = on_evaluate

    def _restart_clock(self) -> None:
        self._since = time.perf_counter()

    def _show(self, state: TrainerState, logs: dict[str, Any]) -> None:
        seconds, tokens = map(sum, zip(*self._recent, strict=True))
        left = timedelta(seconds=round(seconds / len(self._recent) * (state.max_steps - state.global_step)))
        speed, samples = f"{tokens / seconds:,.0f} tokens/s, {left} left", _LENGTH in logs
        self._bar.update(self._task, completed=state.global_step, description=f"{_main_figure(logs)}, {speed}")
        is_due = self._since - self._printed_at > _SECONDS_BETWEEN_LINES or state.global_step == state.max_steps
        if samples or (self._bar.disable and is_due):
            text = f"{_main_figure(logs)}{_answers(logs) if samples else ''}, {speed}"
            self._printed_at = self._since
            console.say("step", f"{state.global_step}/{state.max_steps}: {text}")


class ScheduleNote(TrainerCallback):
    """Says what becomes of the learning rate when a resumed run has been made longer."""

    def __init__(self, steps_before: int) -> None:
        self._steps_before = steps_before

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, optimizer: Any, **__: Any) -> None:
        if state.max_steps > self._steps_before:
            last = next((entry["learning_rate"] for entry in reversed(state.log_history) if "loss" in entry), 0)
            console.say(
                "schedule",
                f"the {args.lr_scheduler_type.value} schedule now spans {state.max_steps:,} steps, not "
                f"{self._steps_before:,}: after a learning rate of {last:.2e}, step {state.global_step + 1:,} takes "
                f"{optimizer.param_groups[0]['lr']:.2e}, as in a run that was this long from the start",
            )


def _main_figure(entry: dict[str, Any], prefix: str = "") -> str:
    """GRPO's loss stays near 0 however well it learns, so its reward is shown."""
    name = "reward" if prefix + _LENGTH in entry else "loss"
    if (value := entry.get(prefix + name)) is None or (name == "reward" and math.isnan(value)):
        return "no answer was scored" if name == "reward" else "loss not finite"
    return f"{name} {value:.4f}"


def _answers(entry: dict[str, Any]) -> str:
    """Each reward's mean before its weight, and the answers' lengths."""
    parts = [f"{found[1]} {entry[key]:.4g}" for key in entry if (found := re.fullmatch("rewards/(.+)/mean", key))]
    text = f" ({', '.join(parts)})" * bool(parts)
    text += f", mean length {entry[_LENGTH]:,.0f} tokens, {entry['completions/clipped_ratio']:.0%} cut off"
    text += f", {turns:.1f} turns" if (turns := entry.get("episodes/turns")) else ""
    if calls := entry.get("tools/call_frequency"):
        text += f", {calls:.1f} calls ({entry['tools/failure_frequency']:.0%} failed)"
    return text + (f", {share:.0%} not scored" if (share := entry.get("frac_unscored")) else "")


def held_out(entry: dict[str, Any], metrics: list[str]) -> str:
    """One evaluation in words. `metrics` are the names that --metric gave."""
    is_users = metrics or f"eval_{_LENGTH}" in entry  # A user's function may also log an "accuracy".
    accuracy = entry.get("eval_rewards/accuracies", None if is_users else entry.get("eval_accuracy"))
    text = _main_figure(entry, "eval_")
    if (low := entry.get("eval_reward_low")) is not None:
        text += f" ({low:.3g} to {entry['eval_reward_high']:.3g})"
    text += "".join(f", {name} {value:.4g}" for name in metrics if (value := entry.get(f"eval_{name}")) is not None)
    if accuracy is None and (margin := entry.get("eval_rewards/margins")):
        text += f", margin {margin:.3g}"
    # At its start, DPO's rewards all tie.
    is_tie = entry.get("eval_rewards/margins") == 0
    return text if accuracy is None or is_tie else f"{text}, chosen preferred in {accuracy:.0%}"

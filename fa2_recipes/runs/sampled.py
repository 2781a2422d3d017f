"""Tells what a GRPO run samples: its plan, a group of answers from each step, and whether these can teach."""

import itertools
import math
from pathlib import Path
from statistics import pstdev
from typing import Any

from transformers import TrainerCallback, TrainerState, TrainingArguments

from fa2_recipes.errors import GuardError
from fa2_recipes.objectives.rollouts import AnsweredRow
from fa2_recipes.reporting import groups, scores, thumbnails
from fa2_recipes.reporting.transcripts import Transcript
from fa2_recipes.rollouts.episodes import Episode
from fa2_recipes.runs import storage
from fa2_recipes.stored import records
from fa2_recipes.system import processes
from fa2_recipes.terminal import console


class Sampled(TrainerCallback):
    def __init__(self, trainer: Any, folder: Path) -> None:
        self._trainer, self._folder = trainer, folder
        self._warned: set[str] = set()

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        """Says what the run will do, and drops the groups of the steps that will be run again."""
        trainer = self._trainer
        console.say(
            "steps",
            f"{state.max_steps:,}, each of {trainer.rows_per_step:,} prompts with a group of "
            f"{args.num_generations} answers of up to {args.max_completion_length:,} tokens; "
            f"learning rate {args.learning_rate:g}",
        )
        if (steps := args.steps_per_generation * args.num_iterations) > 1:
            prompts = trainer.rows_per_step * args.steps_per_generation
            console.say("rounds", f"the answers to {prompts:,} prompts are sampled at once, and train {steps} steps")
        weights = zip(trainer.rewards.names, trainer.reward_weights.tolist(), strict=True)
        console.say("rewards", ", ".join(f"{name} (weight {weight:g})" for name, weight in weights))
        if processes.rank() == 0:
            with storage.writing(self._folder):
                records.rewind(self._folder / groups.FILE, state.global_step)

    def on_log(self, args: TrainingArguments, state: TrainerState, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if "loss" not in logs or processes.rank():
            return
        if self._trainer.place == 0:
            group = {"step": state.global_step} | self._most_varied(self._trainer.round.rows)
            with storage.writing(self._folder):
                records.append_step(self._folder / groups.FILE, group)
            if self._trainer.prints_samples:
                _show(group, args.num_completions_to_print)
        if state.global_step >= min(groups.WINDOW, state.max_steps):
            for title, text in groups.concerns(state.log_history[-2 * groups.WINDOW :]):
                if title not in self._warned:
                    self._warned.add(title)
                    console.warn(f"{title}. {text.removesuffix('.')}")

    def on_train_end(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        """Fails a run in which no answer ever counted."""
        if not groups.trained_nothing(state.log_history):
            return
        steps = [entry for entry in state.log_history if "loss" in entry]
        if args.mask_truncated_completions and all(entry["completions/clipped_ratio"] == 1 for entry in steps):
            cause = f"every answer was cut off at {args.max_completion_length:,} tokens, and such answers are masked"
            fix = "Raise --max_completion_length, or leave out --mask_truncated_completions."
        elif all(entry.get("frac_unscored") == 1 for entry in steps):
            cause, fix = (
                "every reward gave None for every answer",
                "Return a number for each answer that can be judged.",
            )
        else:
            return
        raise GuardError(f"The run trained nothing: {cause}.", f"{fix} Then start anew, with --overwrite.")

    def _most_varied(self, rows: list[AnsweredRow]) -> dict[str, Any]:
        found = [list(group) for _, group in itertools.groupby(rows, key=lambda row: row.group)]
        group = max(found, key=lambda group: pstdev([r for row in group if (r := _reward(row)) is not None] or [0]))
        question = self._trainer.rewards.question(group[0])
        return {
            "where": question.where,
            "question": question.messages[-1]["content"],
            "reference": question.reference["content"],
            "answers": [self._answer(row) for row in group],
        } | thumbnails.of(question.pictures)

    def _answer(self, row: AnsweredRow) -> dict[str, Any]:
        rollout = row.rollout
        return {
            "text": rollout.answer.text,
            "ended": rollout.answer.ended,
            "tokens": len(rollout.answer.drawn),
            "reward": _reward(row),
            "rewards": dict(zip(self._trainer.rewards.names, rollout.scores, strict=True)),
            "advantage": row.values["advantage"],
            "extra": rollout.extras,
        } | ({"episode": rollout.answer.record()} if isinstance(rollout.answer, Episode) else {})


def _reward(row: AnsweredRow) -> float | None:
    return None if math.isnan(row.values["reward"]) else row.values["reward"]


def _show(group: dict[str, Any], count: int | None) -> None:
    """Prints the first `count` answers of a saved group."""
    rows = []
    for one in group["answers"][:count]:
        figures = (*one["rewards"].values(), one["advantage"])
        text = str(Transcript(**one["episode"])) if "episode" in one else one["text"]
        cells = [text + " (cut off)" * (not one["ended"]), one["tokens"]]
        rows.append([*cells, *("" if value is None else f"{value:.4g}" for value in figures)])
    header = ["answer", "tokens", *group["answers"][0]["rewards"], "advantage"]
    console.table(f"Step {group['step']:,}, {group['where']}: {scores.excerpt(group['question'])}", header, rows)

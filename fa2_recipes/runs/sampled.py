"""Watches what a GRPO run samples: keeps a group of answers from each step, and warns if they cannot teach."""

import itertools
import json
from pathlib import Path
from statistics import pstdev
from typing import Any

from transformers import TrainerCallback, TrainerState, TrainingArguments

from fa2_recipes import console, processes, records
from fa2_recipes.batching.rows import CHAT, Row
from fa2_recipes.reporting import groups, scores
from fa2_recipes.runs import storage


class Sampled(TrainerCallback):
    def __init__(self, trainer: Any, folder: Path) -> None:
        self._trainer, self._folder = trainer, folder
        self._warned: set[str] = set()

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        """Drops the groups of the steps that will be run again."""
        if processes.rank() == 0:
            kept = (one for one in scores.read_answers(self._folder, groups.FILE) if one["step"] <= state.global_step)
            with storage.writing(self._folder):
                records.write_whole(self._folder / groups.FILE, "".join(json.dumps(one) + "\n" for one in kept))

    def on_log(self, args: TrainingArguments, state: TrainerState, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if "loss" not in logs or processes.rank():
            return
        with storage.writing(self._folder), (self._folder / groups.FILE).open("a") as file:
            file.write(json.dumps({"step": state.global_step} | self._most_varied(self._trainer.outcome.rows)) + "\n")
        if state.global_step >= min(groups.WINDOW, state.max_steps):
            for title, text in groups.concerns(state.log_history[-2 * groups.WINDOW :]):
                if title not in self._warned:
                    self._warned.add(title)
                    console.warn(f"{title}. {text.removesuffix('.')}")

    def _most_varied(self, rows: list[Row]) -> dict[str, Any]:
        found = [list(group) for _, group in itertools.groupby(rows, key=lambda row: row.fields[CHAT])]
        group = max(found, key=lambda group: pstdev(row.fields["reward"] for row in group))
        question = self._trainer.rewards.question(group[0])
        return {
            "where": question.where,
            "question": question.messages[-1]["content"],
            "reference": question.reference["content"],
            "answers": [
                {"text": answer.text, "ended": answer.ended, "reward": row.fields["reward"]}
                for row in group
                for answer in [row.fields["rollout"].answer]
            ],
        }

"""Generates and scores answers to the held-out rows at each evaluation of a run that has --metric."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fa2_recipes.config import TrainConfig
from fa2_recipes.errors import GuardError, InputError
from fa2_recipes.evaluation import played_rows
from fa2_recipes.evaluation.grading import Graded, Grader
from fa2_recipes.generation.engine import Engine
from fa2_recipes.generation.requests import Sampling
from fa2_recipes.objectives.rollouts import RolloutLoop, own_answers
from fa2_recipes.reporting import scores, thumbnails
from fa2_recipes.rollouts.playing import Player
from fa2_recipes.rollouts.watch import Signalled
from fa2_recipes.runs import storage
from fa2_recipes.stored import records
from fa2_recipes.system import processes
from fa2_recipes.trained.variants import BASE, START, TUNED

_SAMPLES = 3


class Scoring:
    """Every process must call each method, except `compare`, which is for the first."""

    def __init__(self, config: TrainConfig, grader: Grader, folder: Path, limit: int) -> None:
        """`limit` is the most tokens in an answer."""
        self._config, self._grader, self._folder, self._limit = config, grader, folder, limit

    def measure(self, trainer: Any) -> dict[str, float]:
        """Each metric's score for the weights as they are now. A failure loses no step."""
        with trainer.losing_no_step(InputError, GuardError):
            player = trainer.rewards.player if isinstance(trainer, RolloutLoop) else None
            if player and not self._grader.equipment:
                self._grader = self._grader.playing_with(player.equipment)
            shares = processes.together(lambda: self._own_answers(trainer, player))
            # The run stops here if a process has left early for a signal.
            trainer.control = trainer.callback_handler.on_prediction_step(trainer.args, trainer.state, trainer.control)
            answers = [shares[at % len(shares)][at // len(shares)] for at in range(len(self._grader.prompts))]
            step = trainer.state.global_step
            return processes.on_first(lambda: self._noted(answers if player else self._grader.grade(answers), step))

    def compare(self, step: int) -> None:
        """Writes how the answers at `step` differ from those before training, for the report."""
        by_step = {line["step"]: line["answers"] for line in records.read_steps(self._folder / scores.ANSWERS)}
        if step not in by_step:
            return
        steps = {START if self._config.adapter else BASE: 0, TUNED: step}
        graded = {name: by_step[at] for name, at in steps.items() if at in by_step}
        result = {
            "data": {"source": "the rows that the run held out"},
            "models": {name: self._grader.figures(answers) for name, answers in graded.items()},
            "step": step,
        }
        result = scores.with_thumbnails(result | self._grader.compare(graded), self._grader.questions)
        with storage.writing(self._folder):
            records.write_whole(self._folder / scores.SCORES, json.dumps(result))

    def _own_answers(self, trainer: Any, player: Player | None) -> list[Any]:
        """Episodes come graded already, since their environments are in this process."""
        try:
            with torch.no_grad(), trainer.forward.adding_before_rounding():
                # A new engine, so that the graphs of its large batches are freed for the next training step.
                engine = Engine(trainer.forward)
                if player:
                    rules = replace(trainer.rules(Sampling()), tokens=self._limit)
                    return played_rows.graded(player, engine, self._grader, rules, "held out", 0)
                return own_answers(trainer, engine, "held out", self._grader.prompts, self._limit)
        except Signalled:
            return []
        except torch.OutOfMemoryError as error:
            cause = f"Generating the answers for --metric ran out of memory after step {trainer.state.global_step}."
            raise GuardError(cause, "Free the GPU, or raise --max_memory.") from error

    def _noted(self, graded: Graded, step: int) -> dict[str, float]:
        spread = range(0, len(graded), -(-len(graded) // _SAMPLES))
        samples = [
            self._grader.row(at) | {"reply": graded[at]["reply"]} | thumbnails.of(self._grader.questions[at].pictures)
            for at in spread
        ]
        with storage.writing(self._folder):
            records.append_step(self._folder / scores.ANSWERS, {"step": step, "answers": graded, "samples": samples})
        figures = self._grader.figures(graded)
        return {metric.name: figures.get(metric.name, {}).get("value", math.nan) for metric in self._grader.metrics}

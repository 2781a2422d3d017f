"""What a run does with its held-out rows besides their loss: keeps them, scores answers, and picks the best step."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fa2_recipes.config import TrainConfig
from fa2_recipes.data import Prepared, Question
from fa2_recipes.errors import require
from fa2_recipes.evaluation import held_out, intervals, kept, limits, metrics, training_rows
from fa2_recipes.evaluation.grading import Grader
from fa2_recipes.lookup import hub
from fa2_recipes.reporting import groups, scores
from fa2_recipes.runs import storage
from fa2_recipes.runs.best import BestStep
from fa2_recipes.runs.held_out_answers import Scoring
from fa2_recipes.stored import records
from fa2_recipes.system import processes


class Evaluations:
    """It is made before the model is loaded, so that a metric that cannot be used is refused early."""

    def __init__(self, config: TrainConfig, rows: Prepared, folder: Path) -> None:
        self._config, self._rows, self._folder = config, rows, folder
        chosen = metrics.load(config.metric, config.recipe_objective, config.trust_remote_code)
        self.names = [metric.name for metric in chosen]
        self.readers = [metric.reads for metric in chosen]
        """For each of the run's metrics and rewards, whether it can ask for a column."""
        is_missing = config.best_metric in metrics.BUILT_IN and config.best_metric not in self.names
        cause = f"--metric_for_best_model is {config.best_metric}, which the run does not measure."
        require(not is_missing, cause, f"Add --metric {config.best_metric}.")
        if flag := config.flag_that_needs_evaluations:
            fix = (
                "Evaluate on rows that are not in --data."
                if rows.summary["overlap"]
                else "Give --eval_data or --eval_fraction."
            )
            require(rows.eval is not None, f"--{flag} needs held-out rows.", fix)
        self._questions: list[Question] = []
        # A copied recipe may have put rows of its own in place, which do not say where they come from.
        if (
            rows.eval is not None
            and "record" in rows.eval.column_names
            and (chosen or os.environ.get("RANK", "0") == "0")
        ):
            self._questions = [kept.portable(question) for question in rows.questions(rows.eval)]
        self._grader = Grader(rows.tokenizer, self._questions, chosen) if chosen else None
        self._scoring: Scoring | None = None
        self.files = [*kept.FILES * (rows.eval is not None), *[scores.ANSWERS] * bool(chosen)]
        """The names of the files with the rows and with the answers to them."""
        self.files += [kept.IMAGES] * (rows.eval is not None and kept.has_images(rows.eval))
        self.files += [training_rows.FILE, *[groups.FILE, scores.REWARDS] * bool(config.recipe_objective.answers)]

    def check(self, trainer: Any, is_new: bool) -> None:
        if self._grader:
            cause = "--metric scores generated answers, and this model writes none."
            require(trainer.objective.head.writes_text, cause, "Leave it out.")
            # A ZeRO run cannot change its strategy, so one that an earlier release began goes on as it was.
            if is_new and self._config.strategy == "zero3" and self._config.chosen_method.has_adapter:
                cause = "Under ZeRO-3 in bf16, --metric would score answers in which most of a young adapter is lost."
                fix = "Take --strategy fsdp or zero2. Or leave --metric out, and give it to eval afterwards."
                require(not trainer.args.bf16, cause, fix)
            limit = limits.choose(self._config.max_new_tokens, self._grader.questions, trainer.objective.answer_tokens)
            self._scoring = Scoring(self._config, self._grader, self._folder, limit)

    def begin(self, step: int | None) -> None:
        """For the first process, once the folder is this run's. `step` is the one that it goes on from."""
        if step is None or not (self._folder / training_rows.FILE).exists():
            start = self._config.adapter or hub.base_name(self._config)
            training_rows.write(self._folder, self._rows.trained_prompts, start, self._config.trust_remote_code)
        if (rows := self._rows.eval) is not None:
            if "record" in rows.column_names:
                rows = rows.add_column(held_out.KEY, self._rows.keys(rows), new_fingerprint=held_out.KEY)
            kept.write(self._folder, rows, [kept.trimmed(one, self.readers) for one in self._questions])
        for name in {scores.ANSWERS, scores.REWARDS} & {*self.files}:
            records.rewind(self._folder / name, step)

    @contextmanager
    def during(self, trainer: Any, results: dict[str, Any]) -> Iterator[None]:
        """Wraps the training. At its end the model has the weights to save, and `results` says which they are."""
        best, scoring = BestStep(self._config, trainer, self._folder), self._scoring
        results.pop("best", None)
        results |= {"metrics": self.names, "stopped_early": False}
        trainer.add_callback(best)
        trainer.more_metrics = lambda: self._rewards(trainer) | (scoring.measure(trainer) if scoring else {})
        try:
            yield
        finally:
            trainer.more_metrics = None
            trainer.remove_callback(best)
        results |= best.finish()
        if scoring:
            step = results["best"]["step"] if "best" in results else trainer.state.global_step
            processes.on_first(lambda: scoring.compare(step))

    def _rewards(self, trainer: Any) -> dict[str, float]:
        """Stores each held-out prompt's mean reward, and returns their 95% interval.

        A prompt counts once, since its answers are not independent.
        """
        if not (rewards := getattr(trainer, "held_out_rewards", [])):
            return {}
        line, path = {"step": trainer.state.global_step, "rewards": rewards}, self._folder / scores.REWARDS
        processes.on_first(storage.writing(self._folder)(lambda: records.append_step(path, line)))
        scored = [reward for reward in rewards if not math.isnan(reward)]
        figure = intervals.score(scored) if scored else {}
        return {f"reward_{end}": figure[end] for end in ("low", "high") if end in figure}

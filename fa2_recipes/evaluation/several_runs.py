"""Compares several runs on the same rows. One model is in memory at a time."""

import gc
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import torch

from fa2_recipes.batching.steps import row_of
from fa2_recipes.config.sampling_flags import SamplingFlags
from fa2_recipes.data import Question
from fa2_recipes.errors import require
from fa2_recipes.evaluation import intervals, limits, measure
from fa2_recipes.evaluation.figures import scorer_of
from fa2_recipes.evaluation.grading import Graded, Grader
from fa2_recipes.evaluation.held_out import Rows
from fa2_recipes.evaluation.metrics.metric import Metric
from fa2_recipes.terminal import console
from fa2_recipes.trained.saved import SavedModel
from fa2_recipes.trained.variants import TUNED, Variants, compute_dtype

T = TypeVar("T")


def compare(
    runs: Sequence[SavedModel],
    held: Sequence[Rows],
    metrics: Sequence[Metric],
    precision: str,
    max_new_tokens: int | None,
    how: SamplingFlags,
) -> dict[str, Any]:
    """The object that `eval --json` prints for several runs. `held` has the rows of each, in its own tokens."""
    is_own = held[0].as_in_training is not None
    key_of: Callable[[Question], Hashable] = _gist if is_own else attrgetter("where")
    if is_own and (equipment := held[0].equipment):
        key_of = partial(_task, equipment.reads)
    questions, trained = _shared(
        zip(map(key_of, own.questions), own.questions, own.trained_questions, strict=True) for own in held
    )
    rows, trained_rows = _shared(
        zip((row_of(row).key for row in own.rows), own.rows, own.trained_rows, strict=True) for own in held
    )
    headline = _headline(runs) if rows[0] else ""
    cause = "No row is left: the runs did not hold out the same rows, or one of them trained on each."
    require(bool(questions[0] if metrics else rows[0] or questions[0]), cause, "Name new rows with --data.")
    fix = "Add --metric, to compare their answers."
    require(bool(metrics or headline), "The runs have no loss in common: their recipes or their tokens differ.", fix)
    count, left_out = (len(questions[0]), trained) if metrics else (len(rows[0]), trained_rows)
    source = "the rows that all runs held out" if is_own else held[0].source
    others = f"; {left_out:,} are left out, as a run trained on them or does not have them"
    console.say("data", f"{count:,} to score: {source}{others * bool(left_out)}")
    longest = [max(same, key=lambda one: len(one.answer_ids)) for same in zip(*questions, strict=True)]
    sampled = max(run.flags.get("max_completion_length") or 0 for run in runs)
    limit = limits.choose(max_new_tokens, longest, sampled) if metrics else 0

    scores: dict[str, dict[str, Sequence[float | None]]] = {}
    graded: dict[str, Graded] = {}
    for run, own_rows, own_questions in zip(runs, rows, questions, strict=True):
        variants = Variants(run, compute_dtype(run, precision))
        grader = Grader(
            variants.tokenizer, own_questions if metrics else [], metrics, how.num_generations, held[0].equipment
        )
        if headline and (values := measure.headline_by_row(variants, own_rows)):
            scores.setdefault(headline, {})[run.name] = values
        graded[run.name] = measure.answered(variants, [TUNED], grader, limit, how)[TUNED]
        for name in grader.names:
            scores.setdefault(name, {})[run.name] = [one["scores"][name] for one in graded[run.name]]
        del variants
        gc.collect()
        torch.cuda.empty_cache()

    models: dict[str, Any] = {run.name: {} for run in runs}
    differences: dict[str, Any] = {name: {other: {} for other in models if other != name} for name in models}
    shares = grader.shares([one for own in graded.values() for one in own])
    for figure, by_run in scores.items():
        figures, changes = intervals.paired(by_run if len(by_run) == len(runs) else {})
        for name, value in figures.items():
            models[name][figure] = intervals.within_0_and_1(value) if figure in shares else value
            for other, change in changes[name].items():
                # A row's part in a loss is not its own loss, so such rows are not counted as better or worse.
                hidden = ("better", "worse") if figure == headline else ()
                differences[name][other][figure] = {key: one for key, one in change.items() if key not in hidden}
    return {
        "runs": list(models),
        "data": {"source": source, "rows": count, "left_out": left_out},
        **measure.described(how),
        "metrics": grader.names,
        "models": models,
        "differences": differences,
        "answers": [
            grader.row(at) | {"runs": {name: own[at] for name, own in graded.items()}}
            for at in range(len(grader.questions))
        ],
    }


def _shared(each: Iterable[Iterable[tuple[Hashable, T, bool]]]) -> tuple[list[list[T]], int]:
    """For each run, its items that every run has and none has trained on, in one order. Then how many others exist.

    Each run gives its items with a key, and with whether it has trained on them.
    """
    untrained: list[dict[Hashable, T]] = []
    every: set[Hashable] = set()
    for items in each:
        seen = Counter[Hashable]()
        untrained.append({})
        for key, item, is_trained in items:
            seen[key] += 1
            every.add((key, seen[key]))
            untrained[-1] |= {} if is_trained else {(key, seen[key]): item}
    keys = [key for key in untrained[0] if all(key in own for own in untrained)]
    return [[own[key] for key in keys] for own in untrained], len(every) - len(keys)


def _gist(question: Question) -> Hashable:
    """Equal for one row in the copies of two runs, whatever their files, templates and system prompts."""
    said = (turn["content"] for turn in question.messages if turn["role"] != "system")
    return *said, *(one.sha for one in question.pictures), question.reference["content"]


def _task(reads: Callable[[str], bool], question: Question) -> Hashable:
    """The gist, with the cells that an environment can read."""
    return _gist(question), repr(sorted((name, cell) for name, cell in question.columns.items() if reads(name)))


def _headline(runs: Sequence[SavedModel]) -> str:
    """The figure that all runs measure alike without a metric, or ""."""
    scorers = {scorer_of(run.objective) for run in runs}
    scales = {repr([run.flags.get(flag) for flag in run.objective.rescaled_by]) for run in runs}
    return scorers.pop().headline if len(scorers) == len(scales) == 1 else ""

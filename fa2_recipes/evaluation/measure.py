"""Measures a run's model beside its base, and beside the adapter that it went on from."""

from collections.abc import Sequence
from itertools import compress
from statistics import fmean
from typing import Any

from fa2_recipes.evaluation import intervals, limits
from fa2_recipes.evaluation.figures import scorer_of
from fa2_recipes.evaluation.figures.scorer import Figures, Scorer
from fa2_recipes.evaluation.grading import Graded, Grader
from fa2_recipes.evaluation.held_out import Rows
from fa2_recipes.evaluation.metrics.metric import Metric
from fa2_recipes.execution.forward import Forward
from fa2_recipes.generation.answering import Answer, positions
from fa2_recipes.terminal import console, meter
from fa2_recipes.trained.variants import BASE, START, TUNED, Variants


def evaluate(
    variants: Variants, held: Rows, metrics: Sequence[Metric], answers: int, max_new_tokens: int | None
) -> dict[str, Any]:
    """The object that `eval --json` prints. With `metrics` every row is answered, and else the first `answers`.

    Rows that the model was trained on get figures of their own, under `training_rows`, unless there are no others.
    """
    run, tokenizer = variants.run, variants.tokenizer
    sides = sorted(set(held.trained_rows))
    asked = _asked(variants, held, None if metrics else answers, sides[0])
    grader = Grader(tokenizer, [held.questions[at] for at in asked], metrics)
    sampled = run.flags.get("max_completion_length") or 0
    limit = limits.choose(max_new_tokens, grader.questions, sampled) if asked else 0

    free_loss = run.objective.name if run.objective.variant_of else None
    parts = []
    for side in sides:
        rows = list(compress(held.rows, (trained == side for trained in held.trained_rows)))
        scorer = scorer_of(run.objective)(rows, run.flags, free_loss)
        parts.append(_Part(scorer, grader, [held.trained_questions[at] == side for at in asked]))

    graded: dict[str, Graded] = {}
    names = [BASE, START, TUNED] if variants.find_start() else [BASE, TUNED]
    for name in names:
        with variants.use(name) as forward:
            for part in parts:
                part.measure(name, forward)
    with meter.showing("answering", len(names) * len(grader.prompts)) as show:
        written = variants.generate(names, grader.prompts, limit, progress=show) if asked else {}
    for name in names:
        graded[name] = grader.grade(written[name]) if asked else []
        for part in parts:
            part.add_answers(name, graded[name], dict(zip(grader.keys, written.get(name, ()), strict=True)))
    for metric in metrics:
        if left_out := sum(one["scores"][metric.name] is None for one in graded[TUNED]):
            reason = f"their references do not hold {metric.needs}" if metric.needs else "it gave None"
            console.warn(f"{metric.name} leaves out {left_out:,} of {len(asked):,} rows: {reason}")

    reference = START if run.flags.get("adapter") else BASE
    main, *apart = (part.result(reference) for part in parts)
    about = {"source": held.source, "rows": main.pop("rows"), "as_in_training": held.as_in_training}
    if sides == [True]:
        about |= {"source": f"training rows: {held.source}", "trained": True}
    result = {
        "run": run.name,
        "task": run.task,
        "data": about,
        **({"loss_type": free_loss} if free_loss else {}),
        **main,
    }
    for other in apart:
        result["answers"] += [row | {"trained": True} for row in other.pop("answers")]
        result["training_rows"] = {key: other[key] for key in ("rows", "models", "differences", "confusion")}
    return result


def _asked(variants: Variants, held: Rows, most: int | None, trained: bool) -> list[int]:
    """The places of the questions to answer: all that leave the model room, or the first `most` of one kind."""
    room = positions(variants.model)
    fitting = [at for at, question in enumerate(held.questions) if len(question.prompt_ids) < room]
    if most is None:
        if count := len(held.questions) - len(fitting):
            console.warn(f"--metric leaves out {count:,} rows, whose prompts fill the model's {room:,} positions")
        return fitting
    distinct = {held.questions[at].key: at for at in fitting if held.trained_questions[at] == trained}
    return list(distinct.values())[:most] if variants.run.objective.head.writes_text else []


class _Part:
    """The figures of the training rows, or of the others. `own` says which of the grader's questions are theirs."""

    def __init__(self, scorer: Scorer, grader: Grader, own: list[bool]) -> None:
        self._scorer, self._grader, self._own = scorer, grader.of_some(own), own
        self._figures: dict[str, Figures] = {}
        self._graded: dict[str, Graded] = {}

    def measure(self, name: str, forward: Forward) -> None:
        self._figures[name] = self._scorer.measure(name, forward)

    def add_answers(self, name: str, graded: Graded, by_prompt: dict[tuple[int | str, ...], Answer]) -> None:
        self._graded[name] = list(compress(graded, self._own))
        if written := [by_prompt[key] for key in self._grader.keys]:
            self._figures[name] |= self._grader.figures(self._graded[name]) | {
                "ends_by_itself": intervals.share([answer.ended for answer in written]),
                "answer_tokens": {"value": fmean(len(answer.ids) for answer in written)},
            }

    def result(self, reference: str) -> dict[str, Any]:
        relative = self._scorer.against(TUNED, reference) if reference in self._figures else {}
        return {
            "rows": len(self._scorer.rows),
            "reference": reference if relative else None,
            "models": self._figures | {TUNED: relative | self._figures[TUNED]},
        } | self._grader.compare(self._graded)

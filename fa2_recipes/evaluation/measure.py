"""Measures a run's model beside its base, and beside the adapter that it went on from."""

from collections.abc import Sequence
from itertools import compress
from statistics import fmean
from typing import Any

from fa2_recipes.config.sampling_flags import SamplingFlags
from fa2_recipes.evaluation import intervals, limits, played_rows
from fa2_recipes.evaluation.figures import scorer_of
from fa2_recipes.evaluation.figures.scorer import Figures, Scorer
from fa2_recipes.evaluation.grading import Graded, Grader, samples
from fa2_recipes.evaluation.held_out import Rows
from fa2_recipes.evaluation.metrics.metric import Metric
from fa2_recipes.execution.forward import Forward
from fa2_recipes.generation.answering import positions
from fa2_recipes.generation.requests import Sampling
from fa2_recipes.rollouts.playing import Player, Rules
from fa2_recipes.terminal import console, meter
from fa2_recipes.trained.variants import BASE, START, TUNED, Variants

GREEDY = SamplingFlags()


def evaluate(
    variants: Variants,
    held: Rows,
    metrics: Sequence[Metric],
    answers: int,
    max_new_tokens: int | None,
    how: SamplingFlags = GREEDY,
) -> dict[str, Any]:
    """The object that `eval --json` prints. With `metrics` every row is answered, and else the first `answers`.

    Rows that the model was trained on get figures of their own, under `training_rows`, unless there are no others.
    """
    run, tokenizer = variants.run, variants.tokenizer
    sides = sorted(set(held.trained_rows))
    asked = _asked(variants, held, None if metrics else answers, sides[0])
    grader = Grader(tokenizer, [held.questions[at] for at in asked], metrics, how.num_generations, held.equipment)
    sampled = run.flags.get("max_completion_length") or 0
    limit = limits.choose(max_new_tokens, grader.questions, sampled) if asked else 0

    names = [BASE, START, TUNED] if variants.find_start() else [BASE, TUNED]
    parts = []
    for side in sides:
        rows = list(compress(held.rows, (trained == side for trained in held.trained_rows)))
        own = [held.trained_questions[at] == side for at in asked]
        parts.append(_Part(_scorer(variants, rows, names), grader, own))
    for name in names:
        with variants.use(name) as forward:
            for part in parts:
                part.measure(name, forward)
    graded = answered(variants, names, grader, limit, how)
    for name in names:
        for part in parts:
            part.add_answers(name, graded[name])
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
        **({"loss_type": run.objective.name} if run.objective.variant_of else {}),
        **described(how),
        **main,
    }
    for other in apart:
        result["answers"] += [row | {"trained": True} for row in other.pop("answers")]
        result["training_rows"] = {key: other[key] for key in ("rows", "models", "differences", "confusion")}
    return result


def answered(
    variants: Variants, names: Sequence[str], grader: Grader, limit: int, how: SamplingFlags
) -> dict[str, Graded]:
    """Has each of the models `names` answer the grader's questions, and grades them. All draw the same numbers."""
    if not grader.prompts:
        return {name: [] for name in names}
    if grader.equipment:
        player, found = Player(grader.equipment, variants.tokenizer), {}
        for name in names:
            with variants.engine(name) as (engine, adapted):
                rules = Rules(limit, Sampling(**how.sampling), adapted, played_rows.rounds_of_calls(variants.run))
                found[name] = played_rows.graded(player, engine, grader, rules, name, how.seed)
        return found
    prompts = [prompt for prompt in grader.prompts for _ in range(grader.generations)]
    seeds = [(how.seed, *divmod(at, grader.generations)) for at in range(len(prompts))]
    with meter.showing("answering", len(names) * len(prompts)) as show:
        written = variants.generate(names, prompts, limit, Sampling(**how.sampling), seeds=seeds, progress=show)
    return {name: grader.grade(written[name]) for name in names}


def described(how: SamplingFlags) -> dict[str, Any]:
    """What the result says of how the answers were drawn. Nothing if they are plainly greedy."""
    sampling = how.sampling | {"num_generations": how.num_generations, "seed": how.seed}
    return {} if how.sampling == GREEDY.sampling else {"sampling": sampling}


def headline_by_row(variants: Variants, rows: list[dict[str, Any]]) -> list[float]:
    """A value for each row, whose mean is the tuned model's headline figure. Empty if that cannot be measured."""
    run = variants.run
    names = [TUNED]
    if run.objective.needs_reference:
        if run.flags.get("adapter") and not variants.find_start():
            return []
        names.append(START if run.flags.get("adapter") else BASE)
    scorer = _scorer(variants, rows, names)
    for name in names:
        with variants.use(name) as forward:
            scorer.measure(name, forward)
    if run.objective.needs_reference:
        scorer.against(*names)
    return scorer.by_row.get(TUNED, [])


def _scorer(variants: Variants, rows: list[dict[str, Any]], names: Sequence[str]) -> Scorer:
    objective = variants.run.objective
    scorer = scorer_of(objective)(rows, variants.run.flags, objective.name if objective.variant_of else None)
    scorer.open(variants, names)
    return scorer


def _asked(variants: Variants, held: Rows, most: int | None, trained: bool) -> list[int]:
    """The places of the questions to answer: all that leave the model room, or the first `most` of one kind."""
    room = positions(variants.model)
    fitting = [at for at, question in enumerate(held.questions) if len(question.prompt_ids) < room]
    if most is None:
        if count := len(held.questions) - len(fitting):
            console.warn(f"--metric leaves out {count:,} rows, whose prompts fill the model's {room:,} positions")
        return fitting
    distinct = {
        at if held.equipment else held.questions[at].key: at for at in fitting if held.trained_questions[at] == trained
    }
    return list(distinct.values())[:most] if variants.run.objective.head.writes_text else []


class _Part:
    """The figures of the training rows, or of the others. `own` says which of the grader's questions are theirs."""

    def __init__(self, scorer: Scorer, grader: Grader, own: list[bool]) -> None:
        self._scorer, self._grader, self._own = scorer, grader.of_some(own), own
        self._figures: dict[str, Figures] = {}
        self._graded: dict[str, Graded] = {}

    def measure(self, name: str, forward: Forward) -> None:
        self._figures[name] = self._scorer.measure(name, forward)

    def add_answers(self, name: str, graded: Graded) -> None:
        self._graded[name] = list(compress(graded, self._own))
        self._figures[name] |= played_rows.figures(self._graded[name])
        if written := list(dict(zip(self._grader.row_keys, map(samples, self._graded[name]), strict=True)).values()):
            ends = intervals.score([fmean(one["ended"] for one in own) for own in written])
            self._figures[name] |= self._grader.figures(self._graded[name]) | {
                "ends_by_itself": intervals.within_0_and_1(ends),
                "answer_tokens": {"value": fmean(one["tokens"] for own in written for one in own)},
            }

    def result(self, reference: str) -> dict[str, Any]:
        relative = self._scorer.against(TUNED, reference) if reference in self._figures else {}
        return {
            "rows": len(self._scorer.rows),
            "reference": reference if relative else None,
            "models": self._figures | {TUNED: relative | self._figures[TUNED]},
        } | self._grader.compare(self._graded)

"""Measures a run's model beside its base, and beside the adapter that it went on from."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from fa2_recipes import console
from fa2_recipes.config import reference_free
from fa2_recipes.evaluation import intervals
from fa2_recipes.evaluation.figures import scorer_of
from fa2_recipes.evaluation.figures.scorer import Figures
from fa2_recipes.evaluation.grading import Graded, Grader
from fa2_recipes.evaluation.held_out import Rows
from fa2_recipes.evaluation.metrics.metric import Metric
from fa2_recipes.inference.generation import generate, positions, progress_bar
from fa2_recipes.inference.variants import BASE, START, TUNED, Variants


def evaluate(
    variants: Variants, held: Rows, metrics: Sequence[Metric], answers: int, max_new_tokens: int
) -> dict[str, Any]:
    """The object that `eval --json` prints. With `metrics` every row is answered, and else the first `answers`."""
    run, tokenizer, questions = variants.run, variants.tokenizer, held.questions
    if not metrics:
        fitting = {tuple(one.prompt_ids): one for one in questions if len(one.prompt_ids) < positions(variants.model)}
        questions = [] if run.is_reward_model else list(fitting.values())[:answers]
    grader = Grader(tokenizer, questions, metrics)
    if metrics:
        grader.warn_of_limits(max_new_tokens, positions(variants.model), run.flags.get("max_completion_length") or 0)

    figures: dict[str, Figures] = {}
    graded: dict[str, Graded] = {}
    free_loss = run.record["results"].get("objective") if run.record else None
    free_loss = free_loss if free_loss in reference_free.LOSSES else None
    scorer = scorer_of(run.task, free_loss)(held.rows, tokenizer.pad_token_id, run.flags, free_loss)
    for name in [BASE, START, TUNED] if variants.find_start() else [BASE, TUNED]:
        with variants.use(name) as model:
            figures[name] = scorer.measure(name, model)
            if not questions:
                graded[name] = []
                continue
            with progress_bar(name, len(grader.prompts)) as progress:
                written = generate(model, tokenizer, grader.prompts, max_new_tokens, progress=progress)
        graded[name] = grader.grade(written)
        figures[name] |= grader.figures(graded[name])
        figures[name]["ends_by_itself"] = intervals.share([answer.ended for answer in written])
        figures[name]["answer_tokens"] = {"value": fmean(len(answer.ids) for answer in written)}
    for metric in metrics:
        if (scored := figures[TUNED].get(metric.name, {}).get("rows", 0)) < len(questions):
            reason = f"their references do not hold {metric.needs}" if metric.needs else "it gave None"
            console.warn(f"{metric.name} leaves out {len(questions) - scored:,} of {len(questions):,} rows: {reason}")

    reference = START if run.flags.get("adapter") else BASE
    relative = scorer.against(TUNED, reference) if reference in figures else {}
    figures[TUNED] = relative | figures[TUNED]
    return {
        "run": run.name,
        "task": run.task,
        "data": {"source": held.source, "rows": len(held.rows), "as_in_training": held.as_in_training},
        "reference": reference if relative else None,
        **({"loss_type": free_loss} if free_loss else {}),
        "models": figures,
    } | grader.compare(graded)

"""Measures a run's model beside its base, and beside the adapter that it went on from."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from fa2_recipes import console
from fa2_recipes.config import reference_free
from fa2_recipes.config.recipes import RECIPES
from fa2_recipes.evaluation import intervals, losses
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
        questions = [] if run.task == "reward" else list(fitting.values())[:answers]
    grader = Grader(tokenizer, questions, metrics)
    if metrics:
        grader.warn_of_limits(max_new_tokens, positions(variants.model), run.flags.get("max_completion_length") or 0)

    shape = RECIPES[run.task].rows
    figures: dict[str, losses.Figures] = {}
    pairs: dict[str, losses.Pairs] = {}
    singles: dict[str, list[float]] = {}
    graded: dict[str, Graded] = {}
    free_loss = run.record["results"].get("objective") if run.record else None
    free_loss = free_loss if free_loss in reference_free.LOSSES else None
    for name in [BASE, START, TUNED] if variants.find_start() else [BASE, TUNED]:
        with variants.use(name) as model:
            figures[name] = {}  # Prompts have no loss.
            if shape == "sft":
                figures[name] = losses.text_figures(model, held.rows, tokenizer.pad_token_id)
            elif shape == "kto":
                singles[name] = losses.answer_scores(model, held.rows, tokenizer.pad_token_id)
                figures[name] = losses.by_label("log_prob", singles[name], held.rows)
            elif shape == "dpo":
                pairs[name] = losses.pair_scores(model, held.rows, tokenizer.pad_token_id, run.task == "reward")
                figures[name] = (losses.preference if run.task == "reward" else losses.likelihood)(pairs[name])
                if free_loss:
                    own = losses.without_reference(
                        model, held.rows, tokenizer.pad_token_id, pairs[name], free_loss, run.flags
                    )
                    figures[name] = own | figures[name]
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

    reference: str | None = START if run.flags.get("adapter") else BASE
    if run.task == "dpo" and not free_loss and reference in pairs:
        beta = run.flags.get("beta", 0.1)
        both = zip(pairs[TUNED], pairs[reference], strict=True)
        implicit = [(beta * (now[0] - then[0]), beta * (now[1] - then[1])) for now, then in both]
        figures[TUNED] = losses.preference(implicit) | figures[TUNED]
    elif reference in singles:
        changes = zip(singles[TUNED], singles[reference], strict=True)
        rewards = [run.flags.get("beta", 0.1) * (now - then) for now, then in changes]
        figures[TUNED] = losses.separation(rewards, held.rows) | figures[TUNED]
    else:
        reference = None
    return {
        "run": run.name,
        "task": run.task,
        "data": {"source": held.source, "rows": len(held.rows), "as_in_training": held.as_in_training},
        "reference": reference,
        **({"loss_type": free_loss} if free_loss else {}),
        "models": figures,
    } | grader.compare(graded)

"""Measures a run's model beside its base, and beside the adapter that it went on from."""

import math
from collections.abc import Iterable
from statistics import fmean
from typing import Any

import torch
from torch.nn.functional import softplus

from fa2_recipes.errors import GuardError
from fa2_recipes.inference import scoring
from fa2_recipes.inference.generation import Answer, generate, positions
from fa2_recipes.inference.held_out import Rows
from fa2_recipes.inference.variants import BASE, START, TUNED, Variants

Figures = dict[str, dict[str, float]]
"""Each figure has a `value`, and may have the `low` and `high` end of its 95% interval."""
Pairs = list[tuple[float, float]]

_PROMPTS_AT_ONCE = 8


def evaluate(variants: Variants, held: Rows, answers: int, max_new_tokens: int) -> dict[str, Any]:
    """The object that `eval --json` prints."""
    run, tokenizer = variants.run, variants.tokenizer
    names = [BASE, START, TUNED] if variants.find_start() else [BASE, TUNED]
    prompts = [prompt for prompt in held.prompts if len(prompt) < positions(variants.model)]
    prompts = [] if run.task == "reward" else prompts[:answers]
    figures: dict[str, Figures] = {}
    pairs: dict[str, Pairs] = {}
    written: dict[str, list[Answer]] = {}
    for name in names:
        with variants.use(name) as model:
            if run.task == "sft":
                figures[name] = _text_figures(model, held.rows, tokenizer.pad_token_id)
            else:
                pairs[name] = _pair_scores(model, held.rows, tokenizer.pad_token_id, run.task == "reward")
                figures[name] = _preference(pairs[name]) if run.task == "reward" else _likelihood(pairs[name])
            batches = (prompts[at : at + _PROMPTS_AT_ONCE] for at in range(0, len(prompts), _PROMPTS_AT_ONCE))
            written[name] = [one for batch in batches for one in generate(model, tokenizer, batch, max_new_tokens)]
        if prompts:
            figures[name]["ends_by_itself"] = scoring.share([answer.ended for answer in written[name]])
            figures[name]["answer_tokens"] = {"value": fmean(len(answer.ids) for answer in written[name])}

    reference: str | None = START if run.flags.get("adapter") else BASE
    if run.task == "dpo" and reference in pairs:
        beta = run.flags.get("beta", 0.1)
        both = zip(pairs[TUNED], pairs[reference], strict=True)
        implicit = [(beta * (now[0] - then[0]), beta * (now[1] - then[1])) for now, then in both]
        figures[TUNED] = _preference(implicit) | figures[TUNED]
    else:
        reference = None
    return {
        "run": str(run.folder),
        "task": run.task,
        "data": {"source": held.source, "rows": len(held.rows), "as_in_training": held.as_in_training},
        "reference": reference,
        "models": figures,
        "answers": [
            {"prompt": tokenizer.decode(prompt)}
            | {name: {"text": written[name][at].text, "ended": written[name][at].ended} for name in names}
            for at, prompt in enumerate(prompts)
        ],
    }


def _text_figures(model: Any, rows: list[dict[str, Any]], pad: int) -> Figures:
    labels = [row["labels"] for row in rows]
    sums = _finite(scoring.log_probs(model, [row["input_ids"] for row in rows], labels, pad))
    loss = -sum(sums) / sum(label != scoring.IGNORED for one in labels for label in one[1:])
    return {"loss": {"value": loss}, "perplexity": {"value": math.exp(min(loss, 700))}}


def _pair_scores(model: Any, rows: list[dict[str, Any]], pad: int, reward: bool) -> Pairs:
    """The chosen and the rejected answer's reward, or else their log-probability."""
    sides = [(row["prompt_ids"], row[side]) for row in rows for side in ("chosen_ids", "rejected_ids")]
    sequences = [prompt + answer for prompt, answer in sides]
    if reward:
        scores = _finite(scoring.rewards(model, sequences, pad))
    else:
        labels = [[scoring.IGNORED] * len(prompt) + answer for prompt, answer in sides]
        scores = _finite(scoring.log_probs(model, sequences, labels, pad))
    return list(zip(scores[::2], scores[1::2], strict=True))


def _preference(rewards: Pairs) -> Figures:
    margins = [chosen - rejected for chosen, rejected in rewards]
    return {
        "accuracy": scoring.share([margin > 0 for margin in margins]),
        "margin": scoring.mean(margins),
        "loss": {"value": float(softplus(-torch.tensor(margins, dtype=torch.float64)).mean())},
    }


def _likelihood(log_probs: Pairs) -> Figures:
    return {
        "chosen_likelier": scoring.share([chosen > rejected for chosen, rejected in log_probs]),
        "log_prob_chosen": {"value": fmean(chosen for chosen, _ in log_probs)},
        "log_prob_rejected": {"value": fmean(rejected for _, rejected in log_probs)},
    }


def _finite(scores: Iterable[float]) -> list[float]:
    if not all(map(math.isfinite, scores := list(scores))):
        raise GuardError("The model's scores are not finite.", "Take --precision fp32. If they stay so, it is damaged.")
    return scores

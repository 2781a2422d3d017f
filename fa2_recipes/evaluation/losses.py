"""The figures that need no generation: the loss of text, and the preference for chosen or good answers."""

import math
from collections.abc import Iterable
from statistics import fmean
from typing import Any

import torch
from torch.nn.functional import softplus

from fa2_recipes.config import reference_free
from fa2_recipes.data.tokens import IGNORED
from fa2_recipes.errors import GuardError
from fa2_recipes.evaluation import intervals
from fa2_recipes.inference import scoring
from fa2_recipes.objectives import pair_losses

Figures = dict[str, intervals.Figure]
Pairs = list[tuple[float, float]]


def text_figures(model: Any, rows: list[dict[str, Any]], pad: int) -> Figures:
    labels = [row["labels"] for row in rows]
    sums = _finite(scoring.log_probs(model, [row["input_ids"] for row in rows], labels, pad))
    loss = -sum(sums) / sum(label != IGNORED for one in labels for label in one[1:])
    return {"loss": {"value": loss}, "perplexity": {"value": math.exp(min(loss, 700))}}


def pair_scores(model: Any, rows: list[dict[str, Any]], pad: int, reward: bool) -> Pairs:
    """The chosen and the rejected answer's reward, or else their log-probability."""
    sides = [(row["prompt_ids"], row[side]) for row in rows for side in ("chosen_ids", "rejected_ids")]
    sequences = [prompt + answer for prompt, answer in sides]
    if reward:
        scores = _finite(scoring.rewards(model, sequences, pad))
    else:
        labels = [[IGNORED] * len(prompt) + answer for prompt, answer in sides]
        scores = _finite(scoring.log_probs(model, sequences, labels, pad))
    return list(zip(scores[::2], scores[1::2], strict=True))


def preference(rewards: Pairs) -> Figures:
    margins = [chosen - rejected for chosen, rejected in rewards]
    return {
        "accuracy": intervals.share([margin > 0 for margin in margins]),
        "margin": intervals.mean(margins),
        "loss": {"value": float(softplus(-torch.tensor(margins, dtype=torch.float64)).mean())},
    }


def without_reference(
    model: Any, rows: list[dict[str, Any]], pad: int, log_probs: Pairs, loss: str, flags: dict[str, Any]
) -> Figures:
    """The accuracy, margin and loss of ORPO or SimPO under a run's `flags`, from the answers' summed `log_probs`."""
    flags = {"beta": 0.1, "label_smoothing": 0.0} | reference_free.SIMPO_FLAGS | flags
    beta, sums = flags["beta"], torch.tensor(log_probs, dtype=torch.float64)
    lengths = torch.tensor([(len(row["chosen_ids"]), len(row["rejected_ids"])) for row in rows])
    means, nll, tokens = sums / lengths, -sums[:, 0], lengths[:, 0]
    chosen, rejected = means.T
    if loss == "orpo":
        prompts = [row["prompt_ids"] for row in rows]
        nll = nll - torch.tensor(_finite(scoring.log_probs(model, prompts, prompts, pad)))
        tokens = tokens + torch.tensor([len(prompt) - 1 for prompt in prompts])
        terms, sft_weight = pair_losses.orpo(chosen, rejected, beta), 1.0
    else:
        terms = pair_losses.simpo(chosen, rejected, beta, flags["simpo_gamma"], flags["label_smoothing"])
        sft_weight = flags["cpo_alpha"]
    # As in training, the SFT term is a mean over the tokens of each step, and a step counts by its pairs.
    steps = torch.arange(len(rows)).split(flags["batch_size"])
    sft = sum(len(step) * nll[step].sum() / tokens[step].sum() for step in steps) / len(rows)
    return preference((beta * means).tolist()) | {"loss": {"value": float(terms.mean() + sft_weight * sft)}}


def likelihood(log_probs: Pairs) -> Figures:
    return {
        "chosen_likelier": intervals.share([chosen > rejected for chosen, rejected in log_probs]),
        "log_prob_chosen": {"value": fmean(chosen for chosen, _ in log_probs)},
        "log_prob_rejected": {"value": fmean(rejected for _, rejected in log_probs)},
    }


def answer_scores(model: Any, rows: list[dict[str, Any]], pad: int) -> list[float]:
    """The log-probability of each labelled answer."""
    sequences = [row["prompt_ids"] + row["completion_ids"] for row in rows]
    labels = [[IGNORED] * len(row["prompt_ids"]) + row["completion_ids"] for row in rows]
    return _finite(scoring.log_probs(model, sequences, labels, pad))


def by_label(name: str, values: list[float], rows: list[dict[str, Any]]) -> Figures:
    """The mean of `values` over the good rows and over the bad ones, where there are any."""
    return {f"{name}_{side}": {"value": fmean(some)} for side, some in _classes(values, rows).items() if some}


def separation(rewards: list[float], rows: list[dict[str, Any]]) -> Figures:
    """KTO's margin: the mean reward of the good answers, less that of the bad ones."""
    good, bad = _classes(rewards, rows).values()
    return ({"margin": intervals.gap(good, bad)} if good and bad else {}) | by_label("reward", rewards, rows)


def _classes(values: list[float], rows: list[dict[str, Any]]) -> dict[str, list[float]]:
    both = list(zip(values, rows, strict=True))
    return {side: [value for value, row in both if row["label"] == (side == "good")] for side in ("good", "bad")}


def _finite(scores: Iterable[float]) -> list[float]:
    if not all(map(math.isfinite, scores := list(scores))):
        raise GuardError("The model's scores are not finite.", "Take --precision fp32. If they stay so, it is damaged.")
    return scores

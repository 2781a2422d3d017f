"""The figures that the objectives on pairs share."""

from collections.abc import Sequence
from statistics import fmean

import torch
from torch.nn.functional import softplus

from fa2_recipes.evaluation import intervals
from fa2_recipes.evaluation.figures.scorer import Figures

Pairs = list[tuple[float, float]]
"""A number for the chosen and for the rejected answer of each row."""

LABELS = {
    "accuracy": ("preference accuracy", ".0%"),
    "margin": ("margin", ".3f"),
    "loss": ("loss", ".4f"),
    "chosen_likelier": ("chosen is the likelier", ".0%"),
    "log_prob_chosen": ("log-probability of chosen", ".2f"),
    "log_prob_rejected": ("log-probability of rejected", ".2f"),
}


def paired(scores: list[float]) -> Pairs:
    return list(zip(scores[::2], scores[1::2], strict=True))


def wins(rewards: Pairs) -> list[float]:
    return [float(chosen > rejected) for chosen, rejected in rewards]


def preference(rewards: Pairs, wanted: Sequence[float] = (0.0,)) -> Figures:
    """`wanted` has the margin that the loss asks of each pair, or one for all."""
    margins = [chosen - rejected for chosen, rejected in rewards]
    return {
        "accuracy": intervals.share(wins(rewards)),
        "margin": intervals.mean(margins),
        "loss": {"value": float(softplus(torch.tensor(wanted) - torch.tensor(margins, dtype=torch.float64)).mean())},
    }


def likelihood(log_probs: Pairs) -> Figures:
    return {
        "chosen_likelier": intervals.share([chosen > rejected for chosen, rejected in log_probs]),
        "log_prob_chosen": {"value": fmean(chosen for chosen, _ in log_probs)},
        "log_prob_rejected": {"value": fmean(rejected for _, rejected in log_probs)},
    }

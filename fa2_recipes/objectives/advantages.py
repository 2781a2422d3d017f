"""Turns the rewards of a step into advantages, by the rules and with the metric names of TRL's GRPOTrainer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fa2_recipes.objectives.weighting import counted


def of(scores: Tensor, weights: Tensor, settings: Any, rloo: bool = False) -> tuple[Tensor, Tensor]:
    """Each answer's total reward and its advantage, as `[groups, answers]`.

    An answer that no reward scores has the total NaN and the advantage 0, and stays out of every mean.

    Args:
        scores: `[groups, answers, rewards]`, with NaN where a reward does not apply.
        weights: One for each reward.
        settings: Has `scale_rewards` and `multi_objective_aggregation`.
        rloo: Measure each answer against the mean of its group's others, as TRL's RLOOTrainer does.
    """
    totals = _summed(scores, weights)
    if rloo:
        count = (~totals.isnan()).sum(1, keepdim=True)
        advantages = _centred(totals, 1) * count / (count - 1)
        advantages = (_scaled(advantages) if settings.scale_rewards == "batch" else advantages).masked_fill(
            count < 2, 0
        )
    elif settings.multi_objective_aggregation == "normalize_then_sum":
        advantages = _scaled(_centred(_summed(_scaled(_centred(scores, 1), 1), weights)))
    elif settings.scale_rewards == "batch":
        advantages = _centred(totals, 1) / (_deviation(_centred(totals)) + 1e-4)
    else:
        advantages = _centred(totals, 1) if settings.scale_rewards == "none" else _scaled(_centred(totals, 1), 1)
    return totals, advantages.masked_fill(totals.isnan(), 0)


def differ(scores: Tensor, weights: Tensor) -> list[bool]:
    """For each group, whether two of its answers have unequal rewards. The other groups tie, and teach nothing."""
    return _differ(_summed(scores, weights)).tolist()


def metrics(scores: Tensor, weights: Tensor, names: Sequence[str]) -> dict[str, float]:
    """`frac_reward_zero_std` is the share of groups that teach nothing, as no two of their rewards differ."""
    totals = _summed(scores, weights)
    found = {"frac_unscored": float(totals.isnan().double().mean())}
    if totals.size(1) > 1:
        found["frac_reward_zero_std"] = float((~_differ(totals)).double().mean())
    found |= _spread(totals.flatten(), "reward", "reward_std" if totals.size(1) > 1 else None)
    for name, values in zip(names, scores.flatten(0, 1).T, strict=True):
        found |= _spread(values, f"rewards/{name}/mean", f"rewards/{name}/std")
    return found


def _differ(totals: Tensor) -> Tensor:
    return (totals[:, :, None] < totals[:, None, :]).flatten(1).any(1)


def _spread(values: Tensor, mean: str, deviation: str | None) -> dict[str, float]:
    """The mean and the deviation of the values that are known, under these names."""
    found: dict[str, float] = {}
    known = values[~values.isnan()]
    if len(known):
        found |= counted(mean, float(known.mean()), len(known) / len(values))
    if deviation and len(known) > 1:
        found |= counted(deviation, float(known.std()), len(known) / len(values))
    return found


def _summed(scores: Tensor, weights: Tensor) -> Tensor:
    return (scores * weights).nansum(2).masked_fill(scores.isnan().all(2), torch.nan)


def _centred(values: Tensor, dim: int | None = None) -> Tensor:
    centred = values - values.nanmean(dim, keepdim=True)
    # The mean of equal values may round. Adam would make a whole update of the rest.
    return centred.masked_fill(centred.abs() <= 1e-14 * values.abs(), 0)


def _deviation(centred: Tensor, dim: int | None = None) -> Tensor:
    count = (~centred.isnan()).sum(dim, keepdim=True)
    return (centred.square().nansum(dim, keepdim=True) / (count - 1).clamp(min=1)).sqrt()


def _scaled(centred: Tensor, dim: int | None = None) -> Tensor:
    return centred / (_deviation(centred, dim) + 1e-4)

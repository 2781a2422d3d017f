"""Turns the rewards of a step into advantages, by the rules and with the metric names of TRL's GRPOTrainer."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fa2_recipes.objectives.weighting import counted


def of(scores: Tensor, weights: Tensor, settings: Any) -> tuple[Tensor, Tensor]:
    """Each answer's total reward and its advantage, as `[groups, answers]`.

    Args:
        scores: `[groups, answers, rewards]`, with NaN where a reward does not apply. One applies to each answer.
        weights: One for each reward.
        settings: Has `scale_rewards` and `multi_objective_aggregation`.
    """
    totals = (scores * weights).nansum(2)
    if settings.multi_objective_aggregation == "normalize_then_sum":
        return totals, _scaled(_centred((_scaled(_centred(scores, 1), 1) * weights).nansum(2)))
    advantages = _centred(totals, 1)
    if settings.scale_rewards == "batch":
        return totals, advantages / (_deviation(_centred(totals)) + 1e-4)
    return totals, advantages if settings.scale_rewards == "none" else _scaled(advantages, 1)


def metrics(scores: Tensor, totals: Tensor, names: Sequence[str]) -> dict[str, float]:
    """`frac_reward_zero_std` is the share of groups whose answers all have the same reward."""
    found = {"reward": float(totals.mean())}
    if totals.size(1) > 1:
        found["reward_std"] = float(_deviation(_centred(totals)))
        found["frac_reward_zero_std"] = float((totals == totals[:, :1]).all(1).double().mean())
    for name, values in zip(names, scores.flatten(0, 1).T, strict=True):
        if len(known := values[~values.isnan()]):
            found |= counted(f"rewards/{name}/mean", float(known.mean()), len(known) / len(values))
        if len(known) > 1:
            found |= counted(f"rewards/{name}/std", float(known.std()), len(known) / len(values))
    return found


def _centred(values: Tensor, dim: int | None = None) -> Tensor:
    centred = values - values.nanmean(dim, keepdim=True)
    # The mean of equal values may round. Adam would make a whole update of the rest.
    return centred.masked_fill(centred.abs() <= 1e-14 * values.abs(), 0)


def _deviation(centred: Tensor, dim: int | None = None) -> Tensor:
    count = (~centred.isnan()).sum(dim, keepdim=True)
    return (centred.square().nansum(dim, keepdim=True) / (count - 1).clamp(min=1)).sqrt()


def _scaled(centred: Tensor, dim: int | None = None) -> Tensor:
    return centred / (_deviation(centred, dim) + 1e-4)

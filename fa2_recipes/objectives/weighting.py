"""Weighs a micro-batch's metrics, so that those of a step do not depend on how it was split."""

from fa2_recipes.batching.splitting import MicroBatch, Step
from fa2_recipes.config.objective import Objective
from fa2_recipes.training.loop import WEIGHT, is_extreme


def weighted(objective: Objective, metrics: dict[str, float], step: Step, batch: MicroBatch) -> dict[str, float]:
    """What each of a micro-batch's metrics adds to the step's. Minima and maxima are not weighted."""

    def share(name: str) -> float:
        if is_extreme(name):
            return 1.0
        sides = objective.per_token_metrics.get(name)
        return step.row_share(batch) if sides is None else step.token_share(batch, sides)

    return {name: value * share(name) for name, value in metrics.items()}


def counted(name: str, mean: float, weight: float) -> dict[str, float]:
    """The shares of a metric that is a mean over some rows or tokens only. `weight` says how many these are."""
    return {name: mean * weight, WEIGHT + name: weight}

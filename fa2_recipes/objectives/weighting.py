"""Weighs a micro-batch's metrics, so that those of a step do not depend on how it was split."""

from fa2_recipes.batching.rows import Row
from fa2_recipes.batching.splitting import MicroBatch
from fa2_recipes.config.objective import Objective
from fa2_recipes.training.loop import WEIGHT, Step, is_extreme


def weighted(objective: Objective, metrics: dict[str, float], step: Step, batch: MicroBatch) -> dict[str, float]:
    """What each of a micro-batch's metrics adds to the step's. Minima and maxima are not weighted."""

    def share(name: str) -> float:
        if is_extreme(name):
            return 1.0
        sides = objective.per_token_metrics.get(name)
        if sides is None or batch.filler:
            return step.row_share(batch)
        return _tokens(batch.rows, sides) / _tokens(step.rows, sides)

    return {name: value * share(name) for name, value in metrics.items()}


def counted(name: str, mean: float, weight: float) -> dict[str, float]:
    """The shares of a metric that is a mean over some rows or tokens only. `weight` says how many these are."""
    return {name: mean * weight, WEIGHT + name: weight}


def _tokens(rows: list[Row], sides: tuple[int, ...]) -> int:
    return sum(len(row.sequences[side].scored) for row in rows for side in sides)

"""A training run: its folder, checkpoints, guards and progress."""

from fa2_recipes.rollouts.equipment import count_tools
from fa2_recipes.runs.run import Run

__all__ = ["Run", "count_tools"]

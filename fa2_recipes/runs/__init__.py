"""A training run: its folder, checkpoints, guards and progress."""

from fa2_recipes.runs.run import Run

__all__ = ["Run"]

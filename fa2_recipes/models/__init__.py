"""Loads the model that a recipe trains."""

from fa2_recipes.models.loading import load

__all__ = ["load"]

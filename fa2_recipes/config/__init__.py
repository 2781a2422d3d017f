"""The flags that the commands share."""

from fa2_recipes.config.data import DataConfig

__all__ = ["DataConfig"]

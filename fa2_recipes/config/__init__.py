"""The flags that the commands share."""

from fa2_recipes.config.data import DataConfig
from fa2_recipes.config.objective import Objective
from fa2_recipes.config.train import TrainConfig

__all__ = ["DataConfig", "Objective", "TrainConfig"]

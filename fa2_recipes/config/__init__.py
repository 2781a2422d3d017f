"""The flags that the commands share."""

from fa2_recipes.config.data import DataConfig
from fa2_recipes.config.episode_flags import EpisodeFlags
from fa2_recipes.config.group_flags import GroupFlags
from fa2_recipes.config.objective import Objective
from fa2_recipes.config.train import TrainConfig

__all__ = ["DataConfig", "EpisodeFlags", "GroupFlags", "Objective", "TrainConfig"]

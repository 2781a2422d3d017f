"""The training objectives. Each is one module, with its `OBJECTIVE` and its trainer.

If the recipe's flags change the objective, the module also has a function `under` that takes them.
"""

import importlib

from fa2_recipes.config import TrainConfig
from fa2_recipes.config.objective import Objective
from fa2_recipes.config.recipes import RECIPES

NAMES = tuple(RECIPES)


def named(name: str, config: TrainConfig | None = None) -> Objective:
    """The objective of the recipe with one of `NAMES`, under these flags. This imports its trainer, and so TRL."""
    module = importlib.import_module(f"{__name__}.{name}")
    return module.under(config) if config and hasattr(module, "under") else module.OBJECTIVE

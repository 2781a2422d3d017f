"""The training objectives. Each is one module, with its `OBJECTIVE` and its trainer."""

import importlib

from fa2_recipes.config import TrainConfig
from fa2_recipes.config.objective import Objective
from fa2_recipes.config.reference_free import loss_of

NAMES = ("sft", "dpo", "kto", "reward")


def named(name: str, config: TrainConfig | None = None) -> Objective:
    """The objective of the recipe with one of `NAMES`, under these flags. This imports its trainer, and so TRL."""
    if name == "dpo" and (loss := loss_of(config)):
        return importlib.import_module(f"{__name__}.reference_free").OBJECTIVES[loss]
    return importlib.import_module(f"{__name__}.{name}").OBJECTIVE

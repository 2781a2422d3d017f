"""The training objectives. Each is one module, with its `OBJECTIVE` and its trainer."""

import importlib

from fa2_recipes.config.objective import Objective

NAMES = ("sft", "dpo", "reward")


def named(name: str) -> Objective:
    """The objective that has one of `NAMES`. This imports its trainer, and so TRL."""
    return importlib.import_module(f"{__name__}.{name}").OBJECTIVE

"""The flags that say how GRPO scores its groups of answers, and what it does about groups that teach nothing."""

import math
from dataclasses import dataclass
from typing import Literal

from fa2_recipes.config import fields
from fa2_recipes.errors import require


@dataclass(kw_only=True)
class GroupFlags:
    """It comes before `TrainConfig` among the bases of a `Config`."""

    reward_weights: tuple[float, ...] = ()
    """One weight for each --reward. Default: 1 each."""
    reward_timeout: float = 1200.0
    """The seconds that your functions may take for one step's answers. After that the run saves and stops."""
    advantage: Literal["grpo", "rloo"] = "grpo"
    """grpo measures an answer against its group's mean and spread, and rloo against the mean of the group's others."""
    max_refills: int = 0
    """How often a step may sample answers to fresh prompts, in place of the groups whose rewards tie."""
    exploration: float = 0.05
    """The weight of an entropy bonus for prompts that the model gets wrong while it tries few answers. 0 is off."""

    def __post_init__(self) -> None:
        getattr(super(), "__post_init__", lambda: None)()
        fields.check(self, ("advantage", "max_refills", "exploration"))
        for name in ("max_refills", "exploration"):
            require(0 <= (value := getattr(self, name)) < math.inf, f"--{name} is {value}.", "Give 0 or more.")

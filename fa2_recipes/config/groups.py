"""Checks the flags of a recipe that samples a group of answers to each prompt, as `grpo` does."""

import math
from collections.abc import Sequence
from typing import Any

from fa2_recipes.config import trl_fields
from fa2_recipes.config.model import require

SAMPLER_GAP = "sampling/sampling_logp_difference"
"""TRL's name for how far the sampler's log-probabilities lie from the trainer's. /mean and /max are logged."""


def samples(config: Any) -> bool:
    """Whether `config` is that of such a recipe."""
    return all(hasattr(config, name) for name in trl_fields.GRPO_FLAGS)


def check_weights(weights: Sequence[float], rewards: int) -> None:
    """Not a part of `check`, since a copied recipe may add rewards to those of --reward."""
    cause = f"--reward_weights has {len(weights)} numbers, and the run has {rewards} reward{'s' * (rewards != 1)}."
    require(len(weights) in (0, rewards), cause, "Give one weight for each reward.")


def check(config: Any) -> None:
    size, batch = config.num_generations, config.batch_size
    cause = f"--num_generations is {size}, and GRPO learns by comparing the answers to one prompt."
    require(size >= 2, cause, "Give 2 or more, such as 8.")
    cause = f"--batch_size is {batch}, and a step holds whole groups of --num_generations {size} answers."
    fix = f"Give a multiple, such as --batch_size {-(-batch // size) * size}. The number of processes plays no part."
    require(batch % size == 0, cause, fix)
    for name in ("max_completion_length", "temperature"):
        value = getattr(config, name)
        require(0 < value < math.inf, f"--{name} is {value}.", "Give a number above 0.")
    seconds = getattr(config, "reward_timeout", math.inf)
    require(seconds > 0, f"--reward_timeout is {seconds}.", "Give a number of seconds above 0, or inf for no limit.")
    require(0 <= config.beta < math.inf, f"--beta is {config.beta}.", "Give a number of 0 or more.")
    cause = "--beta needs the model's first weights, which are not kept under ZeRO-3."
    require(not config.beta or config.strategy != "zero3", cause, "Take --strategy fsdp, or --beta 0.")
    if weights := config.reward_weights:
        cause = f"--reward_weights is {' '.join(map(str, weights))}."
        require(all(map(math.isfinite, weights)) and any(weights), cause, "Give finite numbers, and not only 0.")

"""Which settings of `dpo` go with the losses that have no reference."""

from typing import Any

from fa2_recipes.config import trl_fields
from fa2_recipes.config.fields import key_values
from fa2_recipes.config.model import require

LOSSES = ("orpo", "simpo")
SIMPO_FLAGS = {"simpo_gamma": 0.5, "cpo_alpha": 0.0}
"""With their defaults."""


def loss_of(settings: Any) -> str | None:
    """The one of `LOSSES` that a recipe's flags or TRL's config name, if any."""
    named = getattr(settings, "loss_type", None) or ()
    return next((loss for loss in ([named] if isinstance(named, str) else named) if loss in LOSSES), None)


def check(config: Any) -> None:
    """Refuses the flags that the chosen loss would not read."""
    loss = loss_of(config)
    for name in SIMPO_FLAGS:
        trl_fields.check_numbers(name, value := getattr(config, name), f"--{name}")
        is_read = loss == "simpo" or value == getattr(type(config), name, value)
        require(is_read, f"--{name} belongs to SimPO.", "Give --loss_type simpo, or leave it out.")
    if loss is None:
        return
    cause = f"--loss_type {loss} has no reference, and cannot be added to another loss."
    fix = "For an SFT term, give --cpo_alpha." if loss == "simpo" else "It has an SFT term already."
    require(len(config.loss_type) == 1, cause, f"Name it alone. {fix}")
    unread = trl_fields.DPO_ONLY & key_values("trainer_args", config.trainer_args).keys()
    unread |= {"label_smoothing"} if loss == "orpo" and config.label_smoothing else set()
    names = ", ".join(f"--{name}" for name in sorted(unread))
    require(not unread, f"--loss_type {loss} does not use {names}.", "Leave that out, or take another loss.")

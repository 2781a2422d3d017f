"""The training recipes, as the commands, `eval` and the report know them. Needs no torch."""

from dataclasses import dataclass
from typing import Literal

from fa2_recipes.config.objective import Rows


@dataclass(frozen=True)
class Recipe:
    """A recipe is the command NAME.py and the module objectives/NAME.py."""

    title: str
    job: str
    """Its line in `fa2-recipes --help`."""
    rows: Rows
    figures: tuple[str, ...] = ()
    """What its evaluations measure besides the loss. A --metric cannot have one of these names."""
    has_score_head: bool = False
    """Whether it makes a reward model, which scores a text and writes none."""


Name = Literal["sft", "dpo", "kto", "grpo", "reward"]
"""The keys of `RECIPES`, as the type of a flag."""

RECIPES = {
    "sft": Recipe("Supervised fine-tuning", "teach a model the answers in your data", "sft"),
    "dpo": Recipe(
        "Direct preference optimization",
        "teach a model to prefer chosen answers",
        "dpo",
        ("accuracy", "margin", "chosen_likelier", "log_prob_chosen", "log_prob_rejected"),
    ),
    "kto": Recipe(
        "Kahneman-Tversky optimization",
        "teach a model from answers labelled good or bad",
        "kto",
        ("kl", "margin", "reward_good", "reward_bad", "log_prob_good", "log_prob_bad"),
    ),
    "grpo": Recipe(
        "Group relative policy optimization",
        "teach a model from rewards for its own answers",
        "grpo",
        ("kl", "reward", "reward_std", "frac_reward_zero_std"),
    ),
    "reward": Recipe("Reward modelling", "train a reward model on pairs", "dpo", has_score_head=True),
}


def has_score_head(name: object) -> bool:
    """Whether `name`, which may come from a run's record, is that of a recipe for a reward model."""
    return any(recipe.has_score_head for key, recipe in RECIPES.items() if key == name)

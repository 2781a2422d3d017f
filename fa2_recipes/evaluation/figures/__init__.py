"""The figures of `eval` that need no generation. Each objective that has its own has a file here."""

from fa2_recipes.config.recipes import RECIPES
from fa2_recipes.config.reference_free import LOSSES
from fa2_recipes.evaluation.figures.dpo import ImplicitRewards
from fa2_recipes.evaluation.figures.kto import Separation
from fa2_recipes.evaluation.figures.reference_free import OwnLoss
from fa2_recipes.evaluation.figures.reward import Rewards
from fa2_recipes.evaluation.figures.scorer import Scorer
from fa2_recipes.evaluation.figures.sft import TextLoss

_SCORERS = {"sft": TextLoss, "dpo": ImplicitRewards, "kto": Separation}


def scorer_of(task: str, loss_type: str | None) -> type[Scorer]:
    """A recipe without a scorer of its own takes that of its head or of its rows. Prompts have none."""
    if loss_type in LOSSES:
        return OwnLoss
    recipe = RECIPES[task]
    return _SCORERS.get(task) or (Rewards if recipe.has_score_head else _SCORERS.get(recipe.rows, Scorer))

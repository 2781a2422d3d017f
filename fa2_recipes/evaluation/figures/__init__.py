"""The figures of `eval` that need no generation. Each objective that has its own has a file here."""

from fa2_recipes.config.objective import Objective
from fa2_recipes.evaluation.figures.dpo import ImplicitRewards
from fa2_recipes.evaluation.figures.kto import Separation
from fa2_recipes.evaluation.figures.reference_free import OwnLoss
from fa2_recipes.evaluation.figures.reward import Rewards
from fa2_recipes.evaluation.figures.scorer import Scorer
from fa2_recipes.evaluation.figures.sft import TextLoss

_SCORERS = {scorer.__name__: scorer for scorer in (TextLoss, ImplicitRewards, OwnLoss, Separation, Rewards)}


def scorer_of(objective: Objective) -> type[Scorer]:
    return _SCORERS.get(objective.scorer, Scorer)

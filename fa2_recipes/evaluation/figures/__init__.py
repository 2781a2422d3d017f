"""The figures of `eval` that need no generation. Each objective that has its own has a file here."""

from fa2_recipes.config.objective import Objective
from fa2_recipes.evaluation.figures.divergence_figures import Divergence
from fa2_recipes.evaluation.figures.implicit_rewards import ImplicitRewards
from fa2_recipes.evaluation.figures.own_loss import OwnLoss
from fa2_recipes.evaluation.figures.ranking import Ranking
from fa2_recipes.evaluation.figures.scorer import Scorer
from fa2_recipes.evaluation.figures.separation import Separation
from fa2_recipes.evaluation.figures.text_loss import TextLoss

_SCORERS = {scorer.__name__: scorer for scorer in (TextLoss, ImplicitRewards, OwnLoss, Separation, Ranking, Divergence)}


def scorer_of(objective: Objective) -> type[Scorer]:
    return _SCORERS[objective.scorer] if objective.scorer else Scorer

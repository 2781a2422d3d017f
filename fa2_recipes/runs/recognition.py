"""Finds the objective of a copied recipe whose Config names none, or names one that the copy no longer trains."""

from fa2_recipes.config import TrainConfig, fields
from fa2_recipes.config.recipes import OBJECTIVES, REWARD
from fa2_recipes.errors import require


def by_task(config: TrainConfig, task: str, rows: str) -> None:
    """Sets `config.recipe_objective` from the name that `Run` got, or else from the shape of the rows."""
    declared = type(config).recipe_objective
    if config.has_own_objective:
        cause = f"The objective {declared.name} reads {declared.rows} rows, and the run got {rows} rows."
        require(declared.rows == rows, cause, f'Write data.prepare(config, "{declared.rows}").')
        return
    named = [one for one in map(OBJECTIVES.get, (task, declared.name)) if one and one.rows == rows]
    config.recipe_objective = named[0] if named else OBJECTIVES[rows]
    fields.check(config, config.recipe_objective.flags)
    # Pairs may be for a policy or for a reward model. Which of the two shows only in TRL's config.
    if named or rows != REWARD.rows:
        config.recipe_objective.check(config)


def by_trl_config(config: TrainConfig, config_class: type) -> None:
    """Corrects `config.recipe_objective` by the class of TRL's config, such as DPOConfig."""
    names = [kind.__name__.removesuffix("Config").lower() for kind in config_class.__mro__]
    if not config.has_own_objective:
        config.recipe_objective = next(filter(None, map(OBJECTIVES.get, names)), config.recipe_objective)

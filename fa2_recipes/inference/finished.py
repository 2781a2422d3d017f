"""The former way to open a run, until `merge` takes `SavedModel`."""

from fa2_recipes.config.opening import OpenFlags
from fa2_recipes.inference.saved import SavedModel


def FinishedRun(name: str) -> SavedModel:
    return SavedModel(OpenFlags(run=name))

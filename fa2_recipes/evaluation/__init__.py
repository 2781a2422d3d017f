"""Measures a trained model: its loss, and the scores of its answers."""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fa2_recipes.evaluation.trained_model import TrainedModel

__all__ = ["open_run"]


def open_run(run: str | os.PathLike[str], **flags: Any) -> "TrainedModel":
    """Loads a trained model as it was trained, to generate and to score.

    Args:
        run: A finished run's folder, one of its checkpoints, or a LoRA adapter from elsewhere.
        flags: `precision`, `model`, `load_in_4bit`, `allow_changed_base` and `trust_remote_code`, as `eval` has them.

    Raises:
        InputError: With the cause and the fix, if the folder or its base model cannot be used.

    Example:
        tuned = open_run("runs/tickets")
        tuned.generate("I was charged twice.")
        tuned.evaluate(metric="exact_match")["models"]["tuned"]["exact_match"]
    """
    from fa2_recipes.config.opening import ComputeFlags
    from fa2_recipes.trained.saved import SavedModel

    given = ComputeFlags(run=os.fspath(run), **flags)
    saved = SavedModel(given)

    from fa2_recipes.evaluation.trained_model import TrainedModel
    from fa2_recipes.trained.variants import Variants, compute_dtype

    return TrainedModel(Variants(saved, compute_dtype(saved, given.precision)))

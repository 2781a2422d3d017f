"""Which prompts a model has been trained on, as hashes, so that `eval` can score their rows apart."""

import io
from contextlib import redirect_stderr, suppress
from pathlib import Path
from typing import Any

import numpy as np

from fa2_recipes import data
from fa2_recipes.config.objective import Rows
from fa2_recipes.config.opening import OpenFlags
from fa2_recipes.data.pipeline import TRAINED_PROMPTS as FILE
from fa2_recipes.data.pipeline import stored_prompts
from fa2_recipes.errors import InputError
from fa2_recipes.stored import migration, records
from fa2_recipes.trained.saved import SavedModel

_NONE = np.zeros(0, np.uint64)


def write(folder: Path, prompts: np.ndarray, start: str, trust_remote_code: bool) -> None:
    """Stores a run's own `prompts`, with those of the run in `start`, which is its --adapter or its --model."""
    prompts = np.union1d(prompts, _of_start(start, trust_remote_code, (folder.resolve(),)))
    with records.replacing(folder / FILE) as partial, partial.open("wb") as file:
        np.save(file, prompts)


def read(run: SavedModel, later: tuple[Path, ...] = ()) -> np.ndarray | None:
    """None if they are not known. A run of an earlier release has not stored them, and its data is read again.

    `later` are the folders of the runs that went on from this one.
    """
    if run.run_folder is None:
        return None
    if (stored := stored_prompts(run.run_folder)) is not None:
        return stored
    try:
        own = prepared_again(run).trained_prompts
    except InputError:
        return None
    start = run.locate(run.flags.get("adapter") or run.base)
    return np.union1d(own, _of_start(start, run.trust_remote_code, (*later, run.run_folder.resolve())))


def prepared_again(run: SavedModel, task: Rows | None = None, **changes: Any) -> data.Prepared:
    """The rows that the run's data flags give now, with `changes` to those flags, or for another `task`."""
    config = run.data_config(**changes)
    config.ignored_columns = () if changes else migration.ignored_columns(run.record)
    # Its messages are about rows to train on.
    with redirect_stderr(io.StringIO()):
        return data.prepare(config, task or run.objective.rows)


def _of_start(name: str, trust_remote_code: bool, later: tuple[Path, ...]) -> np.ndarray:
    """Those of the run or checkpoint that training began from. A model from elsewhere has none that we know."""
    folder = records.run_folder(name)
    if folder in later or not (folder / records.RUN).exists():
        return _NONE
    if (found := stored_prompts(folder)) is None:
        with suppress(InputError):
            found = read(SavedModel(OpenFlags(run=name, trust_remote_code=trust_remote_code)), later)
    return _NONE if found is None else found

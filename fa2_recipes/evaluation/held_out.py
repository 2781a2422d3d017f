"""The rows that `eval` scores: those that the run held out, or those of other data."""

import io
from contextlib import redirect_stderr
from dataclasses import dataclass
from typing import Any

from fa2_recipes import console, data
from fa2_recipes.config.model import require
from fa2_recipes.config.recipes import RECIPES
from fa2_recipes.errors import InputError
from fa2_recipes.evaluation import kept
from fa2_recipes.inference.saved import SavedModel

_OTHER = "Name rows to evaluate on with --data."
_HELD_OUT = "the rows that the run held out"


@dataclass
class Rows:
    rows: list[dict[str, Any]]
    questions: list[data.Question]
    """The text of each row's last answer, and of what comes before it. Raw text has none."""
    source: str
    as_in_training: bool | None
    """Whether these are the very tokens that the run held out. None for other data."""


def of_run(run: SavedModel) -> Rows:
    """The run's own copy. A run from before there were such copies reads its data again."""
    if run.run_folder is None:
        raise InputError(f"{run.name} is an adapter from elsewhere, so it has no held-out rows.", _OTHER)
    require(bool(run.record["data"].get("eval")), f"The run in {run.run_folder} held out no rows.", _OTHER)
    if kept.TOKENS in run.record["files"]:
        if found := kept.read(run.run_folder):
            return Rows(*found, _HELD_OUT, as_in_training=True)
        console.warn(f"{' or '.join(kept.FILES)} is gone or damaged, so the run's data is read again")
    data.load_tokenizer(run.data_config())  # So that what fails below is the data, and not the model.
    try:
        prepared = _prepare(run)
    except InputError as error:
        cause = f"The run's own data cannot be read any more. {error.cause}"
        raise InputError(cause, f"Put it back. {_OTHER}") from error
    if prepared.eval is None:
        raise InputError("The run's data has changed, and none of its rows is held out now.", _OTHER)
    same = prepared.fingerprint == run.record["data"].get("fingerprint")
    if not same and (corrected := prepared.corrections(run.record["data"])):
        console.warn(f"The rows are not tokenized as in the run, and some may have been trained on: {corrected}")
    elif not same:
        console.warn("The data has changed since the run, so some of the rows held out now may have been trained on")
    return _rows(prepared, prepared.eval, _HELD_OUT if same else "a held-out share of the run's changed data", same)


def of_data(run: SavedModel, names: Any, split: str | None, columns: Any, encoding: str | None) -> Rows:
    """All rows of `names`, which is anything that a recipe's --data takes."""
    flags = {"data": names, "dataset_split": split, "data_weights": (), "encoding": encoding}
    flags |= {"eval_data": (), "eval_split": None, "eval_fraction": 0}
    if isinstance(names, tuple) and list(names) == run.flags.get("data"):
        flags["encoding"] = encoding or run.flags.get("encoding")
    else:
        flags["dataset_config"] = None
    if columns is not None:
        flags["columns"] = columns
    prepared = _prepare(run, **flags)
    for warning in prepared.summary["warnings"]:
        console.warn(warning)
    return _rows(prepared, prepared.kept, ", ".join(source["name"] for source in prepared.summary["sources"]), None)


def _prepare(run: SavedModel, **changes: Any) -> data.Prepared:
    # Its messages are about rows to train on.
    with redirect_stderr(io.StringIO()):
        return data.prepare(run.data_config(**changes), RECIPES[run.task].rows)


def _rows(prepared: data.Prepared, rows: Any, source: str, as_in_training: bool | None) -> Rows:
    return Rows(list(rows), [kept.portable(one) for one in prepared.questions(rows)], source, as_in_training)

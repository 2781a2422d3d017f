"""The rows that `eval` scores: those that the run held out, or those of other data."""

import io
from contextlib import redirect_stderr
from dataclasses import dataclass
from typing import Any

from fa2_recipes import console, data
from fa2_recipes.config.model import require
from fa2_recipes.errors import InputError
from fa2_recipes.inference.saved import SavedModel
from fa2_recipes.inference.scoring import IGNORED

_OTHER = "Name rows to evaluate on with --data."


@dataclass
class Rows:
    rows: list[dict[str, Any]]
    prompts: list[list[int]]
    """What comes before each row's last answer. Raw text has none."""
    source: str
    as_in_training: bool | None
    """Whether these are the very tokens that the run held out. None for other data."""


def of_run(run: SavedModel) -> Rows:
    require(bool(run.record["data"].get("eval")), f"The run in {run.folder} held out no rows.", _OTHER)
    data.load_tokenizer(run.data_config())  # So that what fails below is the data, and not the model.
    try:
        prepared = _prepare(run)
    except InputError as error:
        raise InputError(
            f"The run's own data cannot be read any more. {error.cause}", f"Put it back. {_OTHER}"
        ) from error
    same = prepared.fingerprint == run.record["data"].get("fingerprint")
    if not same:
        console.warn("The data has changed since the run, so some of the rows held out now may have been trained on")
    require(prepared.eval is not None, "The run's data has changed, and none of its rows is held out now.", _OTHER)
    with_prompts = _prepare(run, train_on="answers") if run.flags.get("train_on") == "all" else prepared
    source = "the rows that the run held out" if same else "a held-out share of the run's changed data"
    return Rows(list(prepared.eval or ()), _prompts(with_prompts.eval or ()), source, same)


def of_data(run: SavedModel, names: tuple[str, ...], split: str | None, columns: tuple[str, ...] | None) -> Rows:
    flags = {"data": names, "dataset_split": split, "eval_data": (), "eval_split": None, "eval_fraction": 0}
    if list(names) != run.flags.get("data"):
        flags["dataset_config"] = None
    if columns is not None:
        flags["columns"] = columns
    prepared = _prepare(run, **flags)
    for warning in prepared.summary["warnings"]:
        console.warn(warning)
    with_prompts = _prepare(run, **flags, train_on="answers") if run.flags.get("train_on") == "all" else prepared
    return Rows(list(prepared.kept), _prompts(with_prompts.kept), ", ".join(names), None)


def _prepare(run: SavedModel, **changes: Any) -> data.Prepared:
    # Its messages are about rows to train on.
    with redirect_stderr(io.StringIO()):
        return data.prepare(run.data_config(**changes), "sft" if run.task == "sft" else "dpo")


def _prompts(rows: Any) -> list[list[int]]:
    """Each prompt once: several pairs may share theirs."""
    return [list(prompt) for prompt in dict.fromkeys(tuple(_prompt(row)) for row in rows) if prompt]


def _prompt(row: dict[str, Any]) -> list[int]:
    if "prompt_ids" in row:
        return row["prompt_ids"]
    labels = row["labels"]
    starts = [at for at in range(2, len(labels)) if labels[at] != IGNORED and labels[at - 1] == IGNORED]
    return row["input_ids"][: starts[-1]] if starts else []

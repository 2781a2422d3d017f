"""The rows that `eval` scores: those that the run held out, or those of other data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fa2_recipes import data
from fa2_recipes.config.fields import as_items
from fa2_recipes.data import summary
from fa2_recipes.data.rows import Prompt
from fa2_recipes.data.table import prompt_keys
from fa2_recipes.errors import InputError, require
from fa2_recipes.evaluation import kept, training_rows
from fa2_recipes.evaluation.metrics.metric import Metric
from fa2_recipes.evaluation.training_rows import prepared_again
from fa2_recipes.rollouts.equipment import Equipment
from fa2_recipes.terminal import console
from fa2_recipes.trained.saved import SavedModel

KEY = "prompt_key"
"""The column of a run's held-out rows that has the hash of each prompt."""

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
    trained_rows: list[bool]
    trained_questions: list[bool]
    """Of each row and each question, whether the model was trained on its prompt."""
    file_mode: int = 0o666
    """The widest mode for a file that holds their text."""
    equipment: Equipment | None = None
    """The tools and the environment with which they are answered."""


def of_run(run: SavedModel, metrics: Sequence[Metric]) -> Rows:
    """The run's own copy. A run from before there were such copies reads its data again."""
    if run.run_folder is None:
        raise InputError(f"{run.name} is an adapter from elsewhere, so it has no held-out rows.", _OTHER)
    require(bool(run.record["data"].get("eval")), f"The run in {run.run_folder} held out no rows.", _OTHER)
    if kept.TOKENS in run.record["files"]:
        if found := kept.read(run.run_folder, run.data_config()):
            return _of_copy(run, *found, metrics)
        if kept.IMAGES in run.record["files"]:
            console.say("data", "the run has no whole copy of its held-out rows and images, so its data is read again")
        else:
            console.warn(f"{' or '.join(kept.FILES)} is gone or damaged, so the run's data is read again")
    data.load_tokenizer(run.data_config())  # So that what fails below is the data, and not the model.
    try:
        prepared = prepared_again(run)
    except InputError as error:
        cause = f"The run's own data cannot be read any more. {error.cause}"
        raise InputError(cause, f"Put it back. {_OTHER}") from error
    if prepared.eval is None:
        raise InputError("The run's data has changed, and none of its rows is held out now.", _OTHER)
    same = prepared.fingerprint == run.record["data"].get("fingerprint")
    if not same:
        cause = "The data has changed, or this release reads it otherwise"
        console.warn(f"{cause}. So these may not be the rows that the run held out")
    # Without the run's own hashes, no row of changed data can be told from a training row.
    is_known = same or (run.run_folder / training_rows.FILE).exists()
    changed = "a share of the run's changed data" + ", which may have been trained on" * (not is_known)
    return _rows(run, prepared, prepared.eval, _HELD_OUT if same else changed, same)


def of_data(run: SavedModel, names: Any, like: SavedModel | None = None, **reading: Any) -> Rows:
    """All rows of `names`, which is anything that a recipe's --data takes.

    `reading` may give `dataset_split`, `encoding`, `image_root`, `columns` and `good_if`.
    The last two default to the run's. With `like`, the rows are read as that run reads them, in this one's tokens.
    """
    flags: dict[str, Any] = {"data": names, "dataset_split": None, "data_weights": (), "encoding": None}
    flags |= {"eval_data": (), "eval_split": None, "eval_fraction": 0}
    own = (like or run).data_config()
    flags |= {name: getattr(own, name) for name in ("columns", "good_if", "train_on", "max_prompt_length")}
    if isinstance(names, tuple) and list(names) == (like or run).flags.get("data"):
        flags |= {name: getattr(own, name) for name in ("encoding", "dataset_config", "image_root")}
    else:
        flags |= {"dataset_config": None, "image_root": None}
    flags |= {name: value for name, value in reading.items() if value is not None}
    if not flags["dataset_split"]:
        # Unlike training, scoring keeps the rows that a `split` column marks as held out.
        flags["columns"] = (*as_items("columns", flags["columns"]), "split=none")
    prepared = prepared_again(run, (like or run).objective.rows, **flags)
    cause = "The rows hold images, and a reward model reads only text."
    require(run.objective.head.writes_text or not prepared.summary["images"], cause, "Give --columns image=none.")
    for warning in prepared.summary["warnings"]:
        console.warn(warning)
    return _rows(run, prepared, prepared.kept, ", ".join(one["name"] for one in prepared.summary["sources"]), None)


def _of_copy(
    run: SavedModel, rows: list[dict[str, Any]], questions: list[data.Question], metrics: Sequence[Metric]
) -> Rows:
    withheld = {name for one in questions for name in one.withheld if any(metric.reads(name) for metric in metrics)}
    if withheld:
        try:
            prepared = prepared_again(run)
            require(prepared.fingerprint == run.record["data"].get("fingerprint"), "It has changed.", "")
        except InputError as error:
            lost = f"The run kept no copy of {', '.join(sorted(withheld))}, and its data is not as it was."
            # A function with **columns can ask for any name, and most ask for none.
            is_named = any(metric.reads(name) and not metric.reads("") for name in withheld for metric in metrics)
            require(not is_named, f"{lost} {error.cause}", f"Put it back. {_OTHER}")
            console.say("data", f"{lost} So --metric gets only the other columns")
        else:
            return _rows(run, prepared, prepared.eval, _HELD_OUT, as_in_training=True)
    places = _places(run.record["data"], rows)
    if KEY in rows[0]:
        keys = [row.pop(KEY) for row in rows]
    else:
        asked = {one.where: prompt_keys(Prompt(one.messages, None))[-1] for one in questions}
        keys = [asked.get(place, 0) for place in places]
    trained = _trained(run, np.array(keys, np.uint64), places, questions, may_overlap=_may_overlap(run))
    return Rows(rows, questions, _HELD_OUT, True, *trained)


def _may_overlap(run: SavedModel) -> bool:
    """Whether a run's held-out rows can be training rows: its own, or those of the run that it went on from."""
    is_stored = training_rows.FILE in run.record["files"]
    return bool(is_stored or run.record["data"].get("overlap") or run.flags.get("adapter"))


def _rows(run: SavedModel, prepared: data.Prepared, rows: Any, source: str, as_in_training: bool | None) -> Rows:
    listed, questions = list(rows), [kept.portable(one) for one in prepared.questions(rows)]
    trained = _trained(run, prepared.keys(rows), _places(prepared.summary, listed), questions, may_overlap=True)
    return Rows(listed, questions, source, as_in_training, *trained, prepared.file_mode(run.run_folder or run.folder))


def _places(record: dict[str, Any], rows: list[dict[str, Any]]) -> list[str]:
    """Where each row comes from, as its question says it. A copied recipe's own rows do not tell."""
    every = record["sources"] + (record.get("eval_data") or {}).get("sources", [])
    return [summary.place(every[row["source"]], row["line"]) if "line" in row else "" for row in rows]


def _trained(
    run: SavedModel, keys: np.ndarray, places: list[str], questions: list[data.Question], may_overlap: bool
) -> tuple[list[bool], list[bool]]:
    known = training_rows.read(run) if may_overlap else keys[:0]
    if known is None:
        why = "the run's own data cannot be read" if run.run_folder else "the adapter does not record them"
        console.say("data", f"training rows cannot be told from the others: {why}")
    rows = np.isin(keys, keys[:0] if known is None else known).tolist()
    # A question is the last of the rows that its record makes.
    by_place = dict(zip(places, rows, strict=True))
    return rows, [by_place.get(question.where, False) for question in questions]

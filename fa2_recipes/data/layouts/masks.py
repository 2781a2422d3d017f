"""Reads the keys and columns which say that an answer must not be trained."""

from typing import Any

from fa2_recipes.data import corrections
from fa2_recipes.data.layouts import labels
from fa2_recipes.data.layouts.cells import fold
from fa2_recipes.data.rows import BadRow, Dropped, Findings, Message

# Names are folded. False or 0 under one of the first kind keeps a turn out of the loss, and true or 1 under the second.
_TRAINED = {"weight", "loss", "lossweight", "lossmask", "lossscale", "steplossmask", "useloss", "label", "learn"}
_TRAINED |= {"train", "trained", "trainable", "training", "trainon", "dotrain", "shouldtrain", "includeinloss"}
_TRAINED |= {"computeloss", "calculateloss", "istrainable", "istrained", "totrain", "withloss", "hasloss"}
_TRAINED |= {"trainonturn", "supervised"}
_MASKED = {"masked", "ismasked", "mask", "maskloss", "ignore", "ignoreloss", "noloss", "skiploss", "excludefromloss"}
_MASKED |= {"ignored", "notrain", "donottrain", "skiptraining", "excludefromtraining"}
KEYS = _TRAINED | _MASKED
# In a column of one of these names, 0 may be a class or a measurement.
_AMBIGUOUS = {"label", "loss", "mask"}
_WORDS = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)


def is_masked(fields: dict[str, Any], what: str, found: Findings) -> bool:
    """Whether a message, or a part of one, is to stay out of the loss. `fields` has folded keys."""
    masked = False
    for key in sorted(fields.keys() & KEYS):
        value = fields[key]
        # Some tools write 1 in a mask for what is trained, and others for what is not.
        truth = None if key == "mask" and not _is_boolean(value) else _WORDS.get(str(value).strip().lower())
        if truth is None and key == "weight":
            raise BadRow(f"{what} has the weight {str(value)[:40]}", "Give 0 to leave a turn out of the loss, or 1.")
        if truth is None:
            found.notes.add(f"an answer's {key!r} is neither true nor false, so it has no effect")
        elif truth == (key in _MASKED):
            masked = True
            found.corrections.update([corrections.MASKS] * (key != "weight"))
    return masked


def is_verdict(column: str) -> bool:
    """Whether a column may say that its row is not to be trained, as the `label` of thumbs-up data does."""
    return fold(column) in KEYS or fold(column) == "ktotag"


def check_verdict(column: str, value: Any, found: Findings) -> None:
    """Raises Dropped for a row that is marked as bad."""
    truth = _WORDS.get(str(value).strip().lower())
    is_bad = truth == (fold(column) in _MASKED)
    if is_bad and (_is_boolean(value) or fold(column) not in _AMBIGUOUS):
        found.corrections.add(corrections.MASKS)
        raise Dropped(f"{column} is {str(value).strip().lower()}")
    if not _is_boolean(value):
        found.unused_columns.append(column)
        if is_bad:
            hint = "true or false decide" + f"; {labels.POINTER}" * bool(labels.column_among([column]))
            found.notes.add(f"{column!r} is {value}, which may be a class, so the row is trained ({hint})")


def note_bad_label(cells: dict[str, Any], found: Findings) -> None:
    """Notes a label such as "bad" among the `cells` that SFT does not use, unless `check_verdict` speaks of it."""
    if (column := labels.column_among(cells)) and labels.is_bad(cells[column]):
        word = str(cells[column]).strip().lower()
        if not (is_verdict(column) and word in _WORDS):
            found.notes.add(f"{column!r} is {word}, and the answer is trained all the same ({labels.POINTER})")


def apply_list(column: str, values: list[Any], chat: list[Message], found: Findings) -> None:
    """Masks the answers of `chat` by a column that holds a value for each message, or for each answer."""
    answers = [turn for turn in chat if turn["role"] == "assistant"]
    turns = chat if len(values) == len(chat) else answers
    if len(values) != len(turns):
        found.notes.add(f"{column!r} has no effect, as it holds no value for each message or each answer")
        return
    for turn, value in zip(turns, values, strict=True):
        if turn["role"] == "assistant" and is_masked({fold(column): value}, repr(column), found):
            turn["weight"] = 0
            found.corrections.add(corrections.MASKS)


def _is_boolean(value: Any) -> bool:
    return str(value).strip().lower() in ("true", "false")

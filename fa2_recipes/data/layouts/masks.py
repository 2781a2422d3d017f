"""Reads the keys and columns which say that an answer must not be trained."""

import re
from typing import Any

from fa2_recipes.data.layouts import labels
from fa2_recipes.data.layouts.cells import fold
from fa2_recipes.data.rows import BadRow, Dropped, Findings, Message

# Names are folded. False or 0 under one of the first kind keeps a turn out of the loss, and true or 1 under the second.
_TRAINED = {"weight", "loss", "lossweight", "lossmask", "lossscale", "steplossmask", "useloss", "label", "learn"}
_TRAINED |= {"train", "trained", "trainable", "training", "trainon", "dotrain", "shouldtrain", "includeinloss"}
_TRAINED |= {"computeloss", "calculateloss", "istrainable", "istrained", "totrain", "withloss", "hasloss"}
_TRAINED |= {"trainonturn", "supervised", *map(fold, labels.COLUMNS)}
_MASKED = {"masked", "ismasked", "mask", "maskloss", "ignore", "ignoreloss", "noloss", "skiploss", "excludefromloss"}
_MASKED |= {"ignored", "notrain", "donottrain", "skiptraining", "excludefromtraining", "thumbsdown", "isbad"}
KEYS = _TRAINED | _MASKED
# These may also hold a class, a measurement or a comment.
_OPEN = {"label", "loss", "feedback"}
# A column of such a name may judge the answer, or else what the row is about, as the rating of a product does.
_RATING = re.compile(
    "(is|user|human|answer|response)?(labels?|rating|vote|verdict|quality|feedback|thumbs?|good|correct|approved"
    "|accepted|helpful|liked)"
)
_UNCLEAR = ("-1", "0", "false", "no")
# Words that may be a verdict or a class, each with its opposite.
_MAYBE_BAD = {"negative": "positive", "incorrect": "correct", "wrong": "right", "rejected": "accepted"}
_MAYBE_BAD |= {"reject": "accept", "dislike": "like", "disliked": "liked", "unhelpful": "helpful", "fail": "pass"}
_MAYBE_GOOD = {*_MAYBE_BAD.values(), "chosen", "approved"}
_ABOUT_LOSS = re.compile("loss|mask|train|weight|skip|exclu|target")
_SWITCH = ("-1", "0", "1")


def may_judge(column: str) -> bool:
    """Whether a column of this name may say that its row is not to be trained."""
    return fold(column) in KEYS or bool(_RATING.fullmatch(fold(column)))


def is_masked(item: dict[str, Any], what: str, found: Findings) -> bool:
    """Whether a message, or a part of one, is to stay out of the loss."""
    return sum(_masks(str(name), value, what, found) for name, value in item.items() if value is not None) > 0


def _masks(name: str, value: Any, what: str, found: Findings) -> bool:
    if (key := fold(name)) in found.good_if:
        return labels.is_ruled_bad(key, value, found)
    if key not in KEYS:
        word, meaning = labels.word(value), labels.meaning(value)
        if _RATING.fullmatch(key) and word not in _UNCLEAR:
            found.classes += [name] * (meaning is None and bool(word))
            return meaning is False
        if _RATING.fullmatch(key) or (_ABOUT_LOSS.search(key) and meaning is not None):
            found.doubts[name] = word
        return False
    # Some tools write 1 in a mask for what is trained, and others for what is not.
    if (word := labels.word(value)) in _SWITCH and (key == "mask" or (key in _OPEN and word == "-1")):
        found.doubts[name] = word
        return False
    if (meaning := labels.meaning(value)) is not None:
        return meaning == (key in _MASKED)
    if word and key not in _OPEN:
        fix = f"Give 0 to leave a turn out of the loss, or 1. --good_if {name}=any trains every turn alike."
        raise BadRow(f"{what} has the {name} {str(value)[:40]}, which is neither true nor false", fix)
    found.unused_keys.append(name)
    return False


def check_verdict(column: str, value: Any, answer: str, found: Findings) -> None:
    """Raises Dropped for a row that is marked as bad. A value that could mean either is noted in `found.doubts`."""
    key, word, meaning = fold(column), labels.word(value), labels.meaning(value)
    is_bad = meaning == (key in _MASKED)
    if key in found.good_if:
        is_bad = labels.is_ruled_bad(key, value, found)
    elif _is_doubtful(key, word, is_bad, answer):
        found.doubts[column], is_bad = word, False
    elif meaning is None or (key not in KEYS and word == labels.word(answer)):
        found.unused_columns.append(column)
        found.classes += [column] * bool(word and word not in _MAYBE_GOOD)
        is_bad = False
    if is_bad:
        raise Dropped(f"{column} is {word[:40] or 'empty'}")


def _is_doubtful(key: str, word: str, is_bad: bool, answer: str) -> bool:
    """Whether the `word` in a column may as well be a class, as it is where the `answer` names it."""
    if key == "mask":
        return word in _SWITCH
    if word in _MAYBE_BAD:
        return word not in answer.lower()
    if key not in KEYS:
        return word in _UNCLEAR and word != labels.word(answer)
    if word == "-1":
        return bool(labels.column_among([key]))
    return is_bad and key in _OPEN and word in ("0", labels.word(answer))


def apply_list(column: str, values: list[Any], chat: list[Message], found: Findings) -> None:
    """Masks the answers of `chat` by a column that holds a value for each message, or for each answer."""
    key, answers = fold(column), [turn for turn in chat if turn["role"] == "assistant"]
    turns = chat if len(values) == len(chat) else answers
    are_words = key in _OPEN and all(labels.meaning(one) is None for one in values)
    are_classes = key not in found.good_if and (are_words or key not in KEYS)
    if are_classes or not values or found.good_if.get(key) == labels.ANY:
        found.unused_columns.append(column)
        found.ruled.add(key)
        return
    if len(values) != len(turns):
        cause = f"{column!r} has {len(values):,} values, and the chat has {len(chat):,} messages"
        raise BadRow(cause, f"Give one for each message or each answer. --good_if {column}=any passes it over.")
    for turn, value in zip(turns, values, strict=True):
        if turn["role"] == "assistant" and value is not None and _masks(column, value, repr(column), found):
            turn["weight"] = 0

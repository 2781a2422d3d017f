"""Reads the label that says whether an answer is good or bad."""

import re
import shlex
from collections.abc import Iterable
from typing import Any

from fa2_recipes.data.layouts.cells import fold, text
from fa2_recipes.data.rows import BadRow, Dropped, Findings
from fa2_recipes.errors import InputError

COLUMNS = ("label", "kto_tag", "desirable", "thumbs_up", "thumbs", "feedback")
"""Of several in one row, the first here is the label."""
POINTER = "kto learns from bad answers too"
ANY = "any"
"""The value in --good_if which says that a column or a key does not judge the answer."""
_FOLDED = [fold(name) for name in COLUMNS]
_GOOD = "true 1 yes good up thumbsup desirable \N{THUMBS UP SIGN}"
_BAD = "false 0 no bad down thumbsdown undesirable \N{THUMBS DOWN SIGN}"
# A keyboard may put a skin tone or a variation selector after a thumb.
_EMOJI_MODIFIER = re.compile("[\ufe0f\U0001f3fb-\U0001f3ff]")
_WORDS = dict.fromkeys(_GOOD.split(), True) | dict.fromkeys(_BAD.split(), False)


def column_among(names: Iterable[str]) -> str | None:
    """The column that holds the label, if one has a usual name."""
    return min((name for name in names if fold(name) in _FOLDED), key=lambda n: _FOLDED.index(fold(n)), default=None)


def word(value: Any) -> str:
    """A label as it is compared: in lower case, with 1.0 and +1 as 1, and with plain thumbs."""
    said = "" if value is None else str(value).strip().lower().removesuffix(".0")
    return "1" if said == "+1" else _EMOJI_MODIFIER.sub("", said)


def meaning(value: Any) -> bool | None:
    """Whether a label says good, or None if it is none of the usual words."""
    # Folding would take the sign off -1, which may mean bad or unrated.
    return None if (said := word(value)).startswith("-") else _WORDS.get(fold(said[:40]))


def is_ruled_bad(key: str, value: Any, found: Findings) -> bool:
    """Whether `value` is another than the one that --good_if names for the folded `key`."""
    good, said = found.good_if[key], word(value)
    is_good = good in (ANY, said) or (meaning(good) is not None and meaning(good) == meaning(said))
    found.ruled.update([key] * is_good)
    return not is_good


def read(value: Any, column: str, found: Findings) -> bool:
    """Whether the answer is good. Raises Dropped for a row that nobody has rated, and BadRow."""
    said = str(value) if isinstance(value, list | dict) else text(value, repr(column)).strip()
    if not said:
        raise Dropped("no label")
    if fold(column) in found.good_if:
        return not is_ruled_bad(fold(column), said, found)
    if (is_good := meaning(said)) is None:
        fix = (
            f"Write true or false, 1 or 0, yes or no, good or bad. Or name the good value with --good_if {column}=VALUE"
            ", or another column with --columns label=COLUMN."
        )
        raise BadRow(f"{column!r} is {said[:40]!r}, which is neither good nor bad", fix)
    return is_good


class Doubts:
    """Collects the labels and masks that could mean good or bad, to refuse them once all rows are read."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[str, str]] = {}
        self._classes: set[str] = set()

    def add(self, found: Findings, where: str) -> None:
        for name, said in found.doubts.items():
            self._first.setdefault(name, (where, said))
        self._classes.update(found.classes)

    def refuse(self) -> None:
        """Raises InputError for the first doubt. A column that also holds 2 or 3 has classes, and is passed over."""
        for name, (where, said) in self._first.items():
            if name not in self._classes:
                cause = f"{where}: {name!r} is {said[:40]}, which may or may not mark an answer as not to be trained."
                values = ("1", "0") if said in ("-1", "0", "1") else ("VALUE",)
                flags = " or ".join(f"--good_if {shlex.quote(f'{name}={value}')}" for value in values)
                fix = (
                    f"Name the value of the answers to train: {flags}. "
                    f"If it says nothing about that, give --good_if {shlex.quote(f'{name}={ANY}')}."
                )
                raise InputError(cause, fix + f" {POINTER}." * bool(column_among([name])))

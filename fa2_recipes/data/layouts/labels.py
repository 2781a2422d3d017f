"""Reads the label that says whether an answer is good or bad."""

from collections.abc import Iterable
from typing import Any

from fa2_recipes.data.layouts.cells import fold, text
from fa2_recipes.data.rows import BadRow, Dropped

COLUMNS = ("label", "kto_tag", "desirable", "thumbs_up", "thumbs", "feedback")
"""Of several in one row, the first here is the label."""
POINTER = "kto learns from bad answers too"
_FOLDED = [fold(name) for name in COLUMNS]
_GOOD = "true 1 1.0 yes good up thumbsup desirable \N{THUMBS UP SIGN}"
_BAD = "false 0 0.0 no bad down thumbsdown undesirable \N{THUMBS DOWN SIGN}"
_WORDS = dict.fromkeys(_GOOD.split(), True) | dict.fromkeys(_BAD.split(), False)


def column_among(names: Iterable[str]) -> str | None:
    """The column that holds the label, if one has a usual name."""
    return min((name for name in names if fold(name) in _FOLDED), key=lambda n: _FOLDED.index(fold(n)), default=None)


def is_bad(value: Any) -> bool:
    return _meaning(str(value)) is False


def read(value: Any, what: str) -> bool:
    """Whether the answer is good. Raises Dropped for a row that nobody has rated, and BadRow."""
    word = str(value) if isinstance(value, list | dict) else text(value, what).strip()
    if not word:
        raise Dropped("no label")
    if (meaning := _meaning(word)) is None:
        fix = "Write true or false, 1 or 0, yes or no, good or bad, or name another column with --columns label=COLUMN."
        raise BadRow(f"{what} is {word[:40]!r}, which is neither good nor bad", fix)
    return meaning


def _meaning(word: str) -> bool | None:
    # Folding would take the sign off -1, which may mean bad or unrated.
    return None if word.lstrip().startswith("-") else _WORDS.get(fold(word[:40]))

"""Refuses a row that comes with a picture, a video or a sound, since the model would be trained without it."""

import re
from collections.abc import Sequence
from typing import Any

from fa2_recipes.data.layouts.cells import fold
from fa2_recipes.data.rows import BadRow

_COLUMN = re.compile(r"(?:decoded)?(?:image|img|picture|photo|video|audio)s?(?:\d|path|file|filename|(url|id|name))?s?")
_FILE = re.compile(r"\Adata:|\A/9j/|\AiVBOR|\.(jpe?g|png|gif|webp|bmp|tiff?|mp[34]|avi|mov|webm|wav|flac)\b", re.I)
_PLACEHOLDER = re.compile(r"<\|?(image|img|video|audio)(?:[ _]?\w+)?\|?>|\[IMG\]|<start_of_image>")


def is_column(name: str) -> bool:
    return bool(_COLUMN.fullmatch(fold(name)))


def refuse(record: dict[str, Any], media: Sequence[str], used: Sequence[Any]) -> None:
    """Raises BadRow if a `media` column holds a file or its content, or if a `used` cell has a place for one."""
    for name in media:
        if (cell := record[name]) is None or (isinstance(cell, str | list | dict) and not cell):
            continue
        # An address or a number beside the text may only say where the row comes from.
        is_reference = (found := _COLUMN.fullmatch(fold(name))) and found[1]
        if (_is_file(cell) and not is_reference) or _PLACEHOLDER.search(str(used)):
            cause = f"{name!r} holds an image, a video or a sound, and only text is trained"
            raise BadRow(cause, "Leave such rows out. If the text stands without it, give --columns image=none.")


def _is_file(cell: Any) -> bool:
    if isinstance(cell, list | dict):
        return any(map(_is_file, cell.values() if isinstance(cell, dict) else cell))
    return bool(_FILE.search(cell)) if isinstance(cell, str) else not isinstance(cell, int | float | None)

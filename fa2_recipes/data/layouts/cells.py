"""Reads one cell: as the text that was typed, or as JSON within the limits."""

import ast
import datetime
import decimal
import math
import re
import warnings
from functools import lru_cache
from typing import Any

from fa2_recipes.data.readers import json_rows
from fa2_recipes.data.rows import MAX_CHARACTERS, MAX_DEPTH, BadRow, too_deep, too_large

_SURROGATE = re.compile("[\ud800-\udfff]")


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """A name without its case, spaces and underscores."""
    return re.sub(r"[\s_\-\ufeff\u200b]", "", name).casefold()


def folded(item: dict[Any, Any]) -> dict[str, Any]:
    """An object under its folded keys, without its nulls."""
    return {fold(str(key)): value for key, value in item.items() if value is not None}


def first(fields: dict[str, Any], *keys: str) -> Any:
    """The value under the first of `keys` that is there, or None."""
    return next((fields[key] for key in keys if key in fields), None)


def text(value: Any, what: str) -> str:
    """A cell as the text that was typed. An absent one is empty."""
    if isinstance(value, str):
        if len(value) > MAX_CHARACTERS:
            raise too_large()
        if not value.isascii() and (found := _SURROGATE.search(value)):
            near = value[max(0, found.start() - 20) : found.start()]
            cause = f"{what} holds a damaged character, or one in another encoding, after {near!r}"
            raise BadRow(cause, "Mend the character, or name the file's encoding with --encoding.")
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    if isinstance(value, bytes):
        return text(value.decode("utf-8", "surrogateescape"), what)
    kind = "an object" if isinstance(value, dict) else f"a {type(value).__name__}"
    raise BadRow(f"{what} holds {kind}, not text or messages", "Write it as a string, or as messages with roles.")


def checked(value: Any, what: str, depth: int = 0) -> Any:
    """Free-form JSON, such as a tool's schema, within the limits."""
    if depth > MAX_DEPTH:
        raise too_deep()
    if isinstance(value, dict):
        return {text(key, what): checked(item, what, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [checked(item, what, depth + 1) for item in value]
    return value if value is None or isinstance(value, int | float) else text(value, what)


def unspell(cell: str, what: str) -> Any:
    """The list or object in a cell, written as JSON or as Python prints it."""
    try:
        return json_rows.parse(cell)
    except BadRow as error:
        # NumPy prints an array of objects without commas.
        spelled = cell.strip().replace("}\n {", "}, {")
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(spelled)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise BadRow(f"in {what}, {error.cause}", error.fix) from error

"""Writes JSON Lines and CSV as the rows come, and goes on in a file that a stopped command has begun."""

import base64
import csv
import datetime
import io
import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fa2_recipes.errors import InputError
from fa2_recipes.stored import records

# Spreadsheets skip white space before a formula, and in East Asian locales they take the wide signs too.
_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f\ufeff]*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NUMBER = re.compile(r"[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
# Some readers end a line at these.
_LINE_ENDS = re.compile("[\x85\u2028\u2029]")


def differs(path: Path) -> InputError:
    cause = f"{path} is not as this command writes it: the file, the rows or the rewards have changed since."
    return InputError(cause, "Move or delete it. The same command then writes it again, and loses no answer.")


def as_json(value: Any) -> str:
    text = json.dumps(_plain(value), ensure_ascii=False)
    return _LINE_ENDS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def as_text(cell: Any) -> str:
    """A cell where only text can stand. A list or an object is JSON."""
    cell = _plain(cell)
    # A number from JSON has the spelling that it was typed in.
    return str(cell) if isinstance(cell, str | float) else "" if cell is None else as_json(cell)


def _plain(value: Any) -> Any:
    """`value` in the types of JSON. Bytes are base64."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(float(value))
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value if isinstance(value, str | int | None) else str(value)


def _inert(cell: Any) -> str:
    """An apostrophe before it keeps a spreadsheet from running a cell as a formula."""
    text = as_text(cell)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _csv_lines(rows: Iterator[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(map(_inert, cells) for cells in rows)
    return text.getvalue()


class TextOutput:
    """Gets all rows from the first on. What the file has already is compared with them, and never written again."""

    def __init__(self, path: Path, header: Sequence[str], mode: int) -> None:
        self._path, self._header, self._mode = path, header, mode
        self._is_csv, self._written = path.suffix.lower() == ".csv", 0

    def write(self, rows: Sequence[dict[str, Any]]) -> None:
        if not rows:
            return
        if self._is_csv:
            text = _csv_lines(iter([self._header])) if not self._written else ""
            text += _csv_lines([row.get(name) for name in self._header] for row in rows)
        else:
            text = "".join(as_json(row) + "\n" for row in rows)
        new = text.encode(errors="backslashreplace")
        with self._opened() as file:
            old = file.read(len(new))
            if not new.startswith(old):
                raise differs(self._path)
            file.write(new[len(old) :])
        self._written += len(new)

    def close(self) -> None:
        with self._opened() as file:
            if file.read(1):
                raise differs(self._path)
        records.flush(self._path)

    @contextmanager
    def _opened(self) -> Iterator[io.BufferedRandom]:
        """By its name each time, so that a file which was deleted or cut short meanwhile is noticed."""
        with open(os.open(self._path, os.O_RDWR | os.O_CREAT, self._mode), "r+b") as file:  # noqa: PTH123
            if file.seek(0, os.SEEK_END) < self._written:
                raise differs(self._path)
            file.seek(self._written)
            yield file

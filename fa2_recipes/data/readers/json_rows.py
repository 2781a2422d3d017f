"""Reads rows from JSON Lines and from JSON documents, without holding a file in memory."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import IO, Any

from fa2_recipes.data.readers.decode import TextFile
from fa2_recipes.data.readers.sources import Source
from fa2_recipes.data.rows import MAX_CHARACTERS, BadRow, Row, too_deep, too_large
from fa2_recipes.errors import InputError

_SPACE = re.compile(r"[\s\ufeff\x1a\x1e]*")
_WRAPPER_DEPTH = 3
_SKETCHED_KEYS = 200


class Number(float):
    """A number that remembers its spelling, so that the answer 1.50 is not trained as 1.5."""

    def __init__(self, typed: str) -> None:
        self.typed = typed

    def __str__(self) -> str:
        return self.typed


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if result[key] != value:
                raise BadRow(f"the key {key!r} is there twice, with different values", "Keep one of them.")
    return result


_DECODER = json.JSONDecoder(
    parse_float=Number,
    parse_constant=lambda word: None if word == "NaN" else Number(word),
    object_pairs_hook=_object,
    strict=False,
)


def parse(text: str) -> Any:
    """One JSON value. Raises BadRow."""
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise _invalid(error) from error


def _invalid(error: Exception, column: int | None = None) -> BadRow:
    if isinstance(error, RecursionError):
        return too_deep()
    if not isinstance(error, json.JSONDecodeError):
        return BadRow("a number has too many digits", "Put it in quotes.")
    rest = error.doc[error.pos : error.pos + 20].split("\n")[0]
    place = f"at {rest!r}, column {column or error.colno}" if rest else "at the end: it is cut short"
    cause = f"this is not valid JSON ({error.msg.removesuffix(' at').removesuffix(' starting')} {place})"
    return BadRow(cause, "Mend it: JSON takes straight double quotes, and no comments or trailing commas.")


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(str(key).strip().lower() in ("role", "from") for key in value)


def is_value(line: str) -> bool:
    """Whether `line` is a whole JSON object or list."""
    try:
        return isinstance(parse(line.strip().removesuffix(",")), dict | list)
    except BadRow:
        return False


def read(source: Source, file: TextFile, known: Callable[[str], bool]) -> Iterator[Row]:
    """`known` tells a column's name from a wrapper's key."""
    first = list(islice((line for line in file.lines() if isinstance(line, BadRow) or line.strip()), 3))
    whole = [isinstance(line, str) and is_value(line) for line in first]
    starts_document = isinstance(first[0], str) and re.fullmatch(r"\s*(\{|\[.*|.*\[)\s*", first[0])
    if len(first) > 1 and (whole[0] or (all(whole[1:]) and not starts_document)):
        source.split.refuse(source.name)
        return _lines(file)
    return _document(source, file, known)


def _lines(file: TextFile) -> Iterator[Row]:
    for number, line in enumerate(file.lines(), 1):
        if isinstance(line, BadRow):
            yield Row(number, line)
        elif line := line.strip():
            try:
                value = parse(line.removesuffix(","))
            except BadRow as error:
                value = error
            yield Row(number, value)


class _Scanner:
    """Walks through JSON text one value at a time, and knows the line that it is on."""

    def __init__(self, name: str, file: IO[str]) -> None:
        self.name, self.file = name, file
        self.text, self.at = "", 0
        self.line, self.column = 1, 1

    def _move(self, to: int) -> None:
        breaks = self.text.count("\n", self.at, to)
        self.line += breaks
        self.column = to - self.text.rfind("\n", self.at, to) if breaks else self.column + to - self.at
        self.at = to

    def _fill(self) -> bool:
        more = self.file.read(max(1 << 18, len(self.text) - self.at))
        self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def _refuse(self, bad: BadRow) -> InputError:
        return InputError(f"{self.name} line {self.line}: {bad.cause}.", bad.fix)

    def _expected(self, what: str) -> InputError:
        return self._refuse(_invalid(json.JSONDecodeError(f"Expecting {what}", self.text, self.at), self.column))

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            self._move(_SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._fill():
                return self.text[self.at : self.at + 1]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._move(self.at + 1)
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                unfinished = error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated")
                if unfinished and len(self.text) - self.at > MAX_CHARACTERS:
                    raise self._refuse(too_large()) from error
                ahead = error.pos - self.at
                if unfinished and self._fill():
                    continue
                self._move(self.at + ahead)
                raise self._refuse(_invalid(error, self.column)) from error
            except BadRow as error:
                raise self._refuse(error) from error
            except (ValueError, RecursionError) as error:
                raise self._refuse(_invalid(error)) from error
            length = end - self.at
            if length > MAX_CHARACTERS:
                raise self._refuse(too_large())
            # A number near the end of the buffer may go on in the file.
            if end < len(self.text) - 2 or not self._fill():
                self._move(self.at + length)
                return value

    def members(self) -> Iterator[str]:
        """Enters a list or an object and stops before each value, which the caller reads. Yields its key."""
        close = "]" if self.peek() == "[" else "}"
        self._move(self.at + 1)
        while not self.take(close):
            key = ""
            if close == "}":
                if self.peek() != '"':
                    raise self._expected("a key in double quotes")
                key = self.value()
                if not self.take(":"):
                    raise self._expected("':'")
            self.peek()
            yield key
            if not self.take(",") and self.peek() != close:
                raise self._expected(f"',' or '{close}'")

    def sketch(self, depth: int = 0) -> Any:
        """The next value, with only the first item of each list."""
        kind = self.peek()
        if kind == "[":
            return [item for index, item in enumerate(self.value() for _ in self.members()) if index == 0]
        if kind == "{" and depth < _WRAPPER_DEPTH:
            pairs = ((key, self.sketch(depth + 1)) for key in self.members())
            return {key: value for index, (key, value) in enumerate(pairs) if index < _SKETCHED_KEYS}
        return self.value()

    def rows(self, path: tuple[str, ...]) -> Iterator[Row]:
        """The members of the list or object that the keys in `path` lead to."""
        if path:
            for key in self.members():
                if key == path[0]:
                    yield from self.rows(path[1:])
                else:
                    self.sketch()
            return
        opened, by_line = self.line, True
        for count, _ in enumerate(self.members(), 1):
            line = self.line
            by_line = line > opened if count == 1 else by_line
            yield Row(line, self.value()) if by_line else Row(count, self.value(), "row")


def _document(source: Source, file: TextFile, known: Callable[[str], bool]) -> Iterator[Row]:
    with file.open() as text:
        sketch = _Scanner(source.name, text).sketch()
    paths = _row_lists(sketch, known, known) or _row_lists(sketch, known, lambda _: True)
    if len(paths) > 1 or (paths and paths[0] and source.split.required):
        names = {".".join(path): path for path in paths}
        paths = [names[source.split.choose(source.name, names)]]
    else:
        source.split.refuse(source.name)
    with file.open() as text:
        scanner = _Scanner(source.name, text)
        while kind := scanner.peek():
            if paths and kind == ("[" if isinstance(sketch, list) else "{"):
                yield from scanner.rows(paths[0])
            else:
                yield from _by_column(Row(scanner.line, scanner.value()))
            scanner.take(",")


def _row_lists(
    value: Any, known: Callable[[str], bool], wanted: Callable[[str], bool], path: tuple[str, ...] = ()
) -> list[tuple[str, ...]]:
    """The keys that lead to each collection of rows with a `wanted` column."""

    def is_row(item: Any) -> bool:
        if isinstance(item, list):
            return bool(item) and is_message(item[0])
        return isinstance(item, dict) and not is_message(item) and any(map(wanted, item))

    if isinstance(value, list):
        first = value[0] if value else None
        return [path] if is_row(first) or not (path or is_message(first)) else []
    if not isinstance(value, dict):
        return []
    inner = {key: _row_lists(item, known, wanted, (*path, key)) for key, item in value.items()}
    if any(known(key) and not found for key, found in inner.items()):
        return []  # It has a cell of its own, so it is a row and no wrapper.
    if paths := [one for found in inner.values() for one in found]:
        return paths
    return [path] if value and not path and all(map(is_row, value.values())) else []


def _by_column(row: Row) -> Iterator[Row]:
    """The rows of a table that is stored by column, as pandas and datasets write it. Any other row as it is."""
    columns = list(row.value.values()) if isinstance(row.value, dict) else []
    if columns and all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        columns = [[column[key] for key in columns[0] if key.isdigit()] for column in columns]
    if not columns or not all(
        isinstance(column, list) and column and len(column) == len(columns[0]) and not isinstance(column[0], dict)
        for column in columns
    ):
        yield row
        return
    for count, cells in enumerate(zip(*columns, strict=True), 1):
        yield Row(count, dict(zip(row.value, cells, strict=True)), "row")

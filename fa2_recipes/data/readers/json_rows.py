"""Reads rows from JSON Lines and from JSON documents, without holding a file in memory."""

import json
import math
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import IO, Any

from fa2_recipes.data.readers import shapes
from fa2_recipes.data.readers.decode import TextFile
from fa2_recipes.data.readers.sources import Source
from fa2_recipes.data.rows import MAX_CHARACTERS, BadRow, Record, too_deep, too_large
from fa2_recipes.errors import InputError

Choose = Callable[[list[str]], str]
_COMMENT = r"(?:#|//).*|(?:```|~~~)[^\n{[]*|/\*(?s:.*?)\*/"
_SPACE = re.compile(rf"(?:[\s\ufeff\x1a\x1e]+|{_COMMENT})*+")
# A string, or else what people type and JSON forbids: a comment, a code fence, a trailing comma, a no-break space.
_TYPED = re.compile(rf'("(?:[^"\\]++|\\.)*+"?)|{_COMMENT}|,(?={_SPACE.pattern}[}}\]])|\xa0')
_WRAPPER_DEPTH = 3
_SKETCHED_KEYS = 200


class JsonNumber(float):
    """A number that remembers its spelling, so that the answer 1.50 is not trained as 1.5."""

    def __init__(self, typed: str) -> None:
        self.typed = typed

    def __str__(self) -> str:
        return self.typed


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs) and (twice := [key for key, value in pairs if result[key] != value]):
        raise BadRow(f"the key {twice[0]!r} is there twice, with different values", "Keep one of them.")
    return result


_DECODER = json.JSONDecoder(
    parse_float=JsonNumber,
    parse_constant=lambda word: None if word == "NaN" else JsonNumber(word),
    object_pairs_hook=_object,
    strict=False,
)


def parse(text: str) -> Any:
    """One JSON value. Raises BadRow."""
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise _invalid(error) from error


def _invalid(error: Exception) -> BadRow:
    if isinstance(error, RecursionError):
        return too_deep()
    if not isinstance(error, json.JSONDecodeError):
        return BadRow("a number has too many digits", "Put it in quotes.")
    rest = error.doc[error.pos : error.pos + 20].split("\n")[0]
    place = f"at {rest!r}" if rest else "at the end: it is cut short"
    cause = f"this is not valid JSON ({error.msg.removesuffix(' at').removesuffix(' starting')} {place})"
    return BadRow(cause, "Mend it: JSON takes straight double quotes, and a comma between any two values.")


def is_json(head: str) -> bool:
    """Whether a file that begins with `head` holds JSON objects."""
    return bool(re.match(rf'(?:{_SPACE.pattern}\[){{0,2}}{_SPACE.pattern}\{{{_SPACE.pattern}"', head))


def _strict(text: str) -> str:
    """`text` with spaces in place of what JSON forbids, so that every place stays as it is."""
    return _TYPED.sub(lambda found: found[1] or re.sub(".", " ", found[0]), text)


def _line(line: str) -> Any:
    """The value on one line, or a BadRow."""
    try:
        return parse(line.strip().removesuffix(","))
    except BadRow as error:
        return error if (strict := _strict(line)) == line else _line(strict)


def read(source: Source, file: TextFile, known: Callable[[str], bool], choose: Choose) -> Iterator[Record]:
    """`known` tells a column's name from a wrapper's key. `choose` picks one of several lists in a wrapper."""
    first = list(islice((line for line in file.head.split("\n") if not _SPACE.fullmatch(line)), 3))
    whole = [isinstance(_line(line), dict | list) for line in first]
    if len(first) < 2 or not (whole[0] or (all(whole[1:]) and not re.fullmatch(r"\s*(\{|\[.*|.*\[)\s*", first[0]))):
        yield from _document(source, file, known, choose)
        return
    for number, line in enumerate(file.lines(), 1):
        if isinstance(line, BadRow) or not _SPACE.fullmatch(line):
            yield Record(number, line if isinstance(line, BadRow) else _line(line))


class _Scanner:
    """Walks through JSON text one value at a time, and knows the line that it is on."""

    def __init__(self, name: str, file: IO[str]) -> None:
        self.name, self.file = name, file
        self.text, self.at, self.line = "", 0, 1

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _fill(self) -> bool:
        more = self.file.read(max(1 << 18, len(self.text) - self.at)) + self.file.readline(1 << 16)
        self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def _refuse(self, error: Exception) -> InputError:
        bad = error if isinstance(error, BadRow) else _invalid(error)
        return InputError(f"{self.name} line {self.line}: {bad.cause}.", bad.fix)

    def _expected(self, what: str) -> InputError:
        return self._refuse(json.JSONDecodeError(f"Expecting {what}", self.text, self.at))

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

    def value(self, limit: float = MAX_CHARACTERS) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                unfinished = error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated")
                rest, ahead = self.text[self.at :], error.pos - self.at
                if unfinished and len(rest) > limit:
                    raise self._refuse(too_large()) from error
                if not (unfinished and self._fill()):
                    self.text, self.at = _strict(rest), 0
                    if self.text == rest:
                        self._move(ahead)
                        raise self._refuse(error) from error
            except (BadRow, ValueError, RecursionError) as error:
                raise self._refuse(error) from error
            else:
                length = end - self.at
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

    def rows(self, path: tuple[str, ...]) -> Iterator[Record]:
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
            by_line = self.line > opened if count == 1 else by_line
            yield Record(self.line, self.value()) if by_line else Record(count, self.value(), "row")


def _document(source: Source, file: TextFile, known: Callable[[str], bool], choose: Choose) -> Iterator[Record]:
    with file.open() as text:
        sketch = _Scanner(source.name, text).sketch()
    paths = shapes.row_lists(sketch, known, one_a_line=source.suffix in (".jsonl", ".ndjson"))
    names = {".".join(path): path for path in paths}
    if len(paths) > 1 or source.split.name in names:
        paths = [names[choose(list(names))]]
    with file.open() as text:
        scanner = _Scanner(source.name, text)
        while kind := scanner.peek():
            if paths and kind == ("[" if isinstance(sketch, list) else "{"):
                yield from scanner.rows(paths[0])
            else:  # It may be a whole table, so only its cells have a limit.
                yield from shapes.by_column(Record(scanner.line, scanner.value(limit=math.inf)), known)
            scanner.take(",")

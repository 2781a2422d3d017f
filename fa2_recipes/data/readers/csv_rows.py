"""Reads rows from CSV and TSV. The header gives the separator, and cells stay the text that was typed."""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from fa2_recipes.data.readers.decode import TextFile
from fa2_recipes.data.rows import MAX_CHARACTERS, BadRow, Record

_TITLE_LINES = 30
_FENCE = re.compile(r"\s*(```|~~~)\w*\s*")
_RULE = re.compile(r"\|?(\s*:?-{3,}:?\s*(\||$)){2,}")
_QUOTE_FIX = 'Put double quotes around a cell that holds a separator, a quote or a line break, and write a quote as "".'


class CsvHeader(NamedTuple):
    line: int
    separator: str
    names: list[str]
    known: int
    """How many of the names are those of columns that we read."""
    spaced: bool
    """A space follows each separator, so it is no part of the cells."""


def find_header(head: str, known: Callable[[str], bool]) -> CsvHeader:
    """The first line that names two known columns, or else the likeliest one. Lines above it are titles."""
    candidates = []
    for number, line in enumerate(head.split("\n", _TITLE_LINES)[:_TITLE_LINES], 1):
        for separator in ",\t;|":
            cells = next(csv.reader([line[:50_000]], delimiter=separator, skipinitialspace=True), [])
            names = [cell.strip() for cell in cells]
            spaced = 0 < line.count(separator) == line.count(separator + " ")
            candidates.append(CsvHeader(number, separator, names, sum(map(known, names)), spaced))
    return max(candidates, key=lambda header: (min(header.known, 2), min(sum(map(bool, header.names)), 2)))


def read(file: TextFile, header: CsvHeader, known: Callable[[str], bool]) -> Iterator[Record]:
    names = header.names
    if twice := [name for name in names if known(name) and names.count(name) > 1]:
        raise BadRow(f"the header on line {header.line} names the column {twice[0]!r} twice", "Rename one of them.")
    width = max((index for index, name in enumerate(names, 1) if name), default=0)
    by_lower = {name.lower(): name for name in names}
    for row in _records(file, header, quoted=not _is_unquoted_tsv(file, header)):
        if isinstance(cells := row.value, BadRow):
            yield row
        elif header.separator == "|" and _RULE.fullmatch("|".join(cells)):
            raise BadRow(f"line {row.number} shows it to be a Markdown table", "Save the table as CSV.")
        elif not "".join(cells).strip() or _FENCE.fullmatch("".join(cells)):
            continue
        elif sorted(again := [by_lower.get(cell.strip().lower(), "\n") for cell in cells]) == sorted(names):
            names = again  # Each of several joined files has a header, and may order the columns otherwise.
        elif len(cells) < width or "".join(cells[width:]).strip():
            cause = f"the row has {len(cells)} cell{'s' * (len(cells) > 1)}, and the header names {width} columns"
            yield Record(row.number, BadRow(cause, _QUOTE_FIX))
        else:
            yield Record(row.number, {name: cell for name, cell in zip(names, cells, strict=False) if name}, flat=True)


def _is_unquoted_tsv(file: TextFile, header: CsvHeader) -> bool:
    """Many tools write TSV without quoting, so that a quote is a character like any other."""
    return (
        header.separator == "\t"
        and any(isinstance(row.value, BadRow) for row in _records(file, header, quoted=True))
        and all(len(row.value) in (0, len(header.names)) for row in _records(file, header, quoted=False))
    )


def _records(file: TextFile, header: CsvHeader, quoted: bool) -> Iterator[Record]:
    def lines() -> Iterator[str]:
        for number, line in enumerate(islice(file.lines(), header.line, None), header.line + 1):
            if isinstance(line, BadRow):
                raise BadRow(f"on line {number}, {line.cause}", line.fix)
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines(), delimiter=header.separator, skipinitialspace=header.spaced, quoting=quoting, strict=True
    )
    while True:
        number = header.line + reader.line_num + 1
        try:
            yield Record(number, next(reader))
        except StopIteration:
            return
        except csv.Error as error:
            if header.line + reader.line_num > number:
                # Skipping this as one row would lose all the rows that the open quote has swallowed.
                raise BadRow(f"a quote in the row on line {number} is not closed properly", _QUOTE_FIX) from error
            yield Record(number, BadRow("a quoted cell does not end at its closing quote", _QUOTE_FIX))

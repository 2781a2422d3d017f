"""Streams the rows of a source. A file's content says more about its format than its name does."""

import lzma
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

import datasets
import pyarrow as pa

from fa2_recipes.data.readers import class_labels, csv_rows, in_memory, json_rows, listings, split_column, tables
from fa2_recipes.data.readers.decode import TextFile, open_bytes
from fa2_recipes.data.readers.sources import Source
from fa2_recipes.data.rows import BadRow, Record
from fa2_recipes.errors import InputError, first_line

_FORMATS = "Give JSON Lines, JSON, CSV, TSV or Parquet, or name a plain text file .txt."


class Reader:
    """Iterates over the rows of one source.

    Args:
        source: The file or the table.
        known: Whether a name is that of a column that we read. This finds a CSV header, and the rows in a JSON wrapper.
        used: Whether a column of a Parquet file or a data set is to be read.
        every: Read the other columns too, except those that hold images or sound.
    """

    def __init__(self, source: Source, known: Callable[[str], bool], used: tables.Used, every: bool = False) -> None:
        self.source, self.known, self._used, self.every = source, known, used, every
        self._is_listing = listings.is_listing(source.content)
        self._split = source.split
        self.of_other_splits = 0
        """How many rows have been passed over for what their `split` column says."""
        self.format = "data set"
        """How it was read, once reading has begun."""
        self.text: TextFile | None = None
        self.schema: pa.Schema | None = None
        """The types of the columns, where the source has such."""
        self._classes: dict[str, list[str]] = {}
        if isinstance(source.content, datasets.Dataset):
            self.schema = source.content.features.arrow_schema
            self._classes = class_labels.names_in(self.schema)

    def used(self, name: str) -> bool:
        """Whether a column of a Parquet file or a data set is read."""
        names_file = self._is_listing and bool(listings.FILE_NAME.fullmatch(name))
        return self._used(name) or names_file or (self.source.split.by_column and split_column.is_column(name))

    def __iter__(self) -> Iterator[Record]:
        name, split, self.of_other_splits = self.source.name, self.source.split, 0
        try:
            for row, is_wanted in split_column.marked(
                self._rows, self._wanted, by_column=split.by_column, is_strict=split.required or split.held_out
            ):
                if is_wanted:
                    yield row
                else:
                    self.of_other_splits += 1
        except BadRow as error:
            raise InputError(f"Cannot read {name}: {error.cause}.", error.fix) from error
        except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
            fix = "Give its --encoding." if isinstance(error, UnicodeError) else "Check that the file is whole."
            raise InputError(f"Cannot read {name}: {first_line(error).rstrip('.')}.", fix) from error

    def _rows(self) -> Iterator[Record]:
        content = self.source.content
        media = self._media_columns(content) if isinstance(content, Path) else []
        for row in self._file(content) if isinstance(content, Path) else in_memory.read(content, self.used, self.every):
            row = listings.renamed(row, media)
            yield class_labels.named(row, self._classes) if self._classes else row

    def _wanted(self, names: set[str]) -> set[str]:
        return self._split.among(self.source.name, names)

    def _choose_list(self, names: list[str]) -> str:
        """Picks the wanted one of the lists in a JSON wrapper, such as "train" and "test"."""
        chosen = self.source.split.choose(self.source.name, names)
        self._split = self.source.split.within(chosen)
        return chosen

    def _media_columns(self, path: Path) -> list[str]:
        """Those of a listing of images. One that --columns names keeps its name."""
        found = listings.media_columns(self._file(path)) if listings.is_listing(path) else []
        return [name for name in found if not self.known(name)]

    def _file(self, path: Path) -> Iterator[Record]:
        with open_bytes(path) as binary:
            magic = binary.read(6)
            binary.seek(0)
            if magic.startswith((b"PAR1\x15", b"ARROW1", b"\xff\xff\xff\xff")) or self.source.suffix == ".parquet":
                self.format = "Parquet" if magic.startswith(b"PAR1") else "Arrow"
                rows, self.schema = tables.file_rows(binary, magic, self.used, self.every)
                self._classes = class_labels.names_in(self.schema)
                yield from rows
                return
        self.text = TextFile(path, self.source.encoding)
        yield from self._text(self.text) if self.text.head.strip() else ()

    def _text(self, file: TextFile) -> Iterator[Record]:
        head, suffix = file.head, self.source.suffix
        if head.startswith("version https://git-lfs"):
            raise BadRow("it is a Git LFS pointer, without the data", "Fetch the data with `git lfs pull`.")
        if head.startswith(("PK\x03\x04", "%PDF-")) or head[:4096].count("\0") > 2:
            cause = "it holds binary data, such as an Excel workbook, an archive or text in another --encoding"
            raise BadRow(cause, _FORMATS)
        header = csv_rows.find_header(head, self.known)
        if json_rows.is_json(head) or (suffix in (".json", ".jsonl", ".ndjson") and header.known < 2):
            self.format = "JSON"
            return json_rows.read(self.source, file, self.known, self._choose_list)
        is_table = header.known > 1 and (header.line == 1 or header.known == len(header.names))
        if is_table or suffix in (".csv", ".tsv"):
            self.format = "TSV" if header.separator == "\t" else "CSV"
            return csv_rows.read(file, header, self.known)
        if suffix not in (".txt", ".text", ".md"):
            raise BadRow("neither its name nor its content shows its format", _FORMATS)
        paragraphs = any(not line.strip() for line in head.strip().split("\n"))
        self.format = f"plain text, a row per {'paragraph' if paragraphs else 'line'}"
        return _text_rows(file, paragraphs)


def _text_rows(file: TextFile, paragraphs: bool) -> Iterator[Record]:
    held: list[str] = []
    for number, line in enumerate(chain(file.lines(), [""]), 1):
        if isinstance(line, BadRow):
            raise BadRow(f"on line {number}, {line.cause}", line.fix)
        if held and not (paragraphs and line.strip()):
            yield Record(number - len(held), {"text": "".join(held).removesuffix("\n")})
            held = []
        held += [line] if line.strip() else []

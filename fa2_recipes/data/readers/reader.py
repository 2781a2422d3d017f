"""Streams the rows of a source. A file's content says more about its format than its name does."""

import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fa2_recipes.data.readers import csv_rows, json_rows
from fa2_recipes.data.readers.decode import TextFile, open_bytes
from fa2_recipes.data.readers.sources import Source
from fa2_recipes.data.rows import MAX_CHARACTERS, BadRow, Row, too_large
from fa2_recipes.errors import InputError, first_line

_BATCH = 256


class Reader:
    """The rows of one source. `format` says how it was read, once reading has begun."""

    def __init__(self, source: Source, known: Callable[[str], bool]) -> None:
        self.source = source
        self.known = known
        self.format = ""
        self.guessed_encoding = ""

    def __iter__(self) -> Iterator[Row]:
        name, content = self.source.name, self.source.content
        try:
            if isinstance(content, Path):
                yield from self._file(content)
            else:
                self.format = "data set"
                yield from self._dataset(content)
        except BadRow as error:
            raise InputError(f"Cannot read {name}: {error.cause}.", error.fix) from error
        except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
            fix = "Check that the file is whole, or export it again."
            raise InputError(f"Cannot read {name}: {first_line(error).rstrip('.')}.", fix) from error

    def _dataset(self, dataset: Any) -> Iterator[Row]:
        # Through the data set's features, which decode JSON columns. Other columns may hold images or sound.
        used = [name for name in dataset.column_names if self.known(name)]
        unused = dict.fromkeys(dataset.column_names, "")
        rows = dataset.with_format(None).select_columns(used) if used else [{}] * min(1, len(dataset))
        for number, row in enumerate(rows, 1):
            yield Row(number, unused | _without_padding(row), "row")

    def _file(self, path: Path) -> Iterator[Row]:
        with open_bytes(path) as binary:
            magic = binary.read(6)
            binary.seek(0)
            if magic.startswith((b"PAR1\x15", b"ARROW1", b"\xff\xff\xff\xff")) or self.source.suffix == ".parquet":
                self.source.split.refuse(self.source.name)
                self.format = "Parquet" if magic.startswith(b"PAR1") else "Arrow"
                yield from _table_rows(_batches(binary, magic))
                return
        file = TextFile(path)
        self.guessed_encoding = file.encoding if file.guessed else ""
        yield from self._text(file)

    def _text(self, file: TextFile) -> Iterator[Row]:
        head, suffix = file.head(), self.source.suffix
        if not (start := head.lstrip()):
            return
        header = csv_rows.find_header(head, self.known)
        named_json = suffix in (".json", ".jsonl", ".ndjson")
        looks_json = "".join(start[:200].split()).startswith(('{"', '[{"', '[[{"'))
        if looks_json or (named_json and header.known < 2):
            self.format = "JSON"
            yield from json_rows.read(self.source, file, self.known)
            return
        self.source.split.refuse(self.source.name)
        if (
            suffix in (".csv", ".tsv")
            or header.known == len(header.names) > 1
            or (header.known > 1 and header.line == 1)
        ):
            self.format = "TSV" if header.separator == "\t" else "CSV"
            yield from csv_rows.read(file, header, self.known)
        elif suffix in (".txt", ".text", ".md"):
            paragraphs = any(not line.strip() for line in start.rstrip().split("\n"))
            self.format = f"plain text, a row per {'paragraph' if paragraphs else 'line'}"
            yield from _text_rows(file, paragraphs)
        else:
            fix = "Give JSON Lines, JSON, CSV, TSV or Parquet, or name a plain text file .txt."
            raise BadRow("neither its name nor its content shows its format", fix)


def _batches(binary: Any, magic: bytes) -> Iterable[pa.RecordBatch]:
    if magic == b"ARROW1":
        file = pa.ipc.open_file(binary)
        return (file.get_batch(index) for index in range(file.num_record_batches))
    if magic.startswith(b"\xff"):
        return pa.ipc.open_stream(binary)
    return pq.ParquetFile(binary).iter_batches(_BATCH)


def _table_rows(batches: Iterable[pa.RecordBatch]) -> Iterator[Row]:
    parts = (batch.slice(start, _BATCH) for batch in batches for start in range(0, len(batch), _BATCH))
    for number, row in enumerate((row for part in parts for row in _spell_floats(part).to_pylist()), 1):
        yield Row(number, _without_padding(row), "row")


def _without_padding(value: Any, nested: bool = False) -> Any:
    """Arrow gives every object in a column the keys of all the others, as nulls: one tool would get another's."""
    if isinstance(value, dict):
        return {key: _without_padding(item, True) for key, item in value.items() if item is not None or not nested}
    return [_without_padding(item, True) for item in value] if isinstance(value, list) else value


def _spell_floats(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Python would widen the float32 0.1 to 0.10000000149011612."""
    columns = [column.cast(pa.string()) if pa.types.is_float32(column.type) else column for column in batch.columns]
    return pa.RecordBatch.from_arrays(columns, batch.schema.names)


def _text_rows(file: TextFile, paragraphs: bool) -> Iterator[Row]:
    first, size = 0, 0
    held: list[str] = []
    for number, line in enumerate(file.lines(), 1):
        if isinstance(line, BadRow) or (size := size + len(line)) > MAX_CHARACTERS:
            raise BadRow(f"on line {number}, {too_large().cause}", too_large().fix)
        if line.strip():
            first = first if held else number
            held.append(line)
        if not (paragraphs and line.strip()):
            if held:
                yield Row(first, {"text": "".join(held).removesuffix("\n")})
            held, size = [], 0
    if held:
        yield Row(first, {"text": "".join(held).removesuffix("\n")})

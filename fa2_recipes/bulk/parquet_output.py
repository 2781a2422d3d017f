"""Writes Parquet. A column's type is known only after the last row, so the rows wait in a temporary file."""

import filecmp
import io
import pickle
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from pyarrow import parquet

from fa2_recipes.bulk.text_output import as_text, differs
from fa2_recipes.stored import records

_GROUP_BYTES = 4_000_000
_UNFIT = (pa.ArrowException, ValueError, TypeError, OverflowError)


class ParquetOutput:
    """A column of a typed input keeps its type. One whose cells have no type in common is text."""

    def __init__(
        self, path: Path, header: Sequence[str], mode: int, schemas: Sequence[pa.Schema], names: Mapping[str, str]
    ) -> None:
        """`schemas` are those of the inputs, and `names` has the output's name for each of their columns."""
        self._path, self._header, self._mode = path, header, mode
        self._given = {names[one.name]: one.type for schema in schemas for one in schema if one.name in names}
        # `datasets` keeps the names of classes here, and which columns are images.
        features = {(schema.metadata or {}).get(b"huggingface") for schema in schemas}
        self._metadata = {b"huggingface": features.pop()} if len(features) == 1 and None not in features else None
        self._waiting: IO[bytes] = tempfile.TemporaryFile(dir=path.parent)  # noqa: SIM115 (it has no name to remove)
        self._count = 0

    def write(self, rows: Sequence[dict[str, Any]]) -> None:
        for row in rows:
            pickle.dump(row, self._waiting)
        self._count += len(rows)

    def close(self) -> None:
        types = self._types()
        schema = pa.schema([(name, types.get(name, pa.string())) for name in self._header], self._metadata)
        with self._waiting, records.replacing(self._path, self._mode) as partial:
            with parquet.ParquetWriter(partial, schema, compression="zstd") as writer:
                for group in self._groups():
                    columns = {name: cells if name in types else _texts(cells) for name, cells in group.items()}
                    writer.write_table(pa.table(columns, schema))
            if self._path.exists() and not filecmp.cmp(partial, self._path, shallow=False):
                raise differs(self._path)

    def _types(self) -> dict[str, pa.DataType]:
        """Of each column whose cells all fit one type that Parquet has."""
        inferred = dict.fromkeys(self._header, pa.null())
        for group in self._groups():
            for name in list(inferred):
                try:
                    both = [pa.schema([(name, kind)]) for kind in (inferred[name], pa.array(group[name]).type)]
                    inferred[name] = pa.unify_schemas(both, promote_options="permissive").types[0]
                except _UNFIT:
                    del inferred[name]
        options = {name: [kinds[name] for kinds in (self._given, inferred) if name in kinds] for name in self._header}
        for group in self._groups():
            options = {name: [kind for kind in kinds if _fits(group[name], kind)] for name, kinds in options.items()}
        return {name: kinds[0] for name, kinds in options.items() if kinds}

    def _groups(self) -> Iterator[dict[str, list[Any]]]:
        """The rows by column, a few megabytes at a time."""
        start, rows = self._waiting.seek(0), []
        for left in reversed(range(self._count)):
            rows.append(pickle.load(self._waiting))
            if not left or self._waiting.tell() - start > _GROUP_BYTES:
                yield {name: [row.get(name) for row in rows] for name in self._header}
                start, rows = self._waiting.tell(), []


def _fits(cells: list[Any], kind: pa.DataType) -> bool:
    with suppress(*_UNFIT):
        parquet.write_table(pa.table({"cells": pa.array(cells, kind)[:0]}), io.BytesIO())
        return True
    return False


def _texts(cells: list[Any]) -> list[str | None]:
    return [None if cell is None else as_text(cell).encode(errors="backslashreplace").decode() for cell in cells]

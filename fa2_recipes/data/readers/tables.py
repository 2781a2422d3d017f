"""Reads rows from Arrow tables: Parquet and Arrow files, and data sets."""

import json
from collections.abc import Callable, Iterator
from typing import IO, Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from fa2_recipes.data.rows import Row

Used = Callable[[str], bool] | None
"""Which columns to read. None reads all but the binary ones, which hold images or sound."""
_BATCH = 256


def file_rows(binary: IO[bytes], magic: bytes, used: Used) -> tuple[Iterator[Row], pa.Schema]:
    if magic.startswith(b"PAR1"):
        file = pq.ParquetFile(binary)
        schema = file.schema_arrow
        batches = file.iter_batches(_BATCH, columns=_wanted(schema, used))
    else:
        file = pa.ipc.open_file(binary) if magic == b"ARROW1" else pa.ipc.open_stream(binary)
        schema = file.schema
        whole = map(file.get_batch, range(file.num_record_batches)) if magic == b"ARROW1" else file
        batches = (batch.select(_wanted(schema, used)) for batch in whole)
    parts = (batch.slice(start, _BATCH) for batch in batches for start in range(0, len(batch), _BATCH))
    return _numbered((row for part in parts for row in _spell_floats(part).to_pylist()), schema, used), schema


def dataset_rows(rows: datasets.Dataset, used: Used) -> Iterator[Row]:
    """Read through the data set's features, which decode JSON columns."""
    schema = rows.features.arrow_schema
    return _numbered(rows.with_format(None).select_columns(_wanted(schema, used)), schema, used)


def class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """For each `ClassLabel` column whose numbers stand for other names, the first three of those."""
    # Not through `datasets.Features`, which refuses a whole schema for one type that it does not know.
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    kinds = {column: kind for column, kind in features.items() if column in schema.names and isinstance(kind, dict)}
    found = {column: kind["names"][:3] for column, kind in kinds.items() if kind.get("_type") == "ClassLabel"}
    return {column: names for column, names in found.items() if names != ["0", "1", "2"][: len(names)]}


def _wanted(schema: pa.Schema, used: Used) -> list[str]:
    names = [field.name for field in schema if (used(field.name) if used else "binary" not in str(field.type))]
    return names or schema.names[:1]  # Without a column there would be no row to report.


def _numbered(rows: Any, schema: pa.Schema, used: Used) -> Iterator[Row]:
    unread = dict.fromkeys(schema.names if used else (), "")
    for number, row in enumerate(rows, 1):
        yield Row(number, unread | {name: _without_padding(cell) for name, cell in row.items()}, "row")


def _without_padding(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others, as nulls: one tool would get another's."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    return [_without_padding(item) for item in value] if isinstance(value, list) else value


def _spell_floats(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Python would widen the float32 0.1 to 0.10000000149011612."""
    columns = [column.cast(pa.string()) if pa.types.is_float32(column.type) else column for column in batch.columns]
    return pa.RecordBatch.from_arrays(columns, batch.schema.names)

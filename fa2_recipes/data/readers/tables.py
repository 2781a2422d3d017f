"""Reads rows from Arrow tables: Parquet and Arrow files, and data sets."""

import json
from collections.abc import Callable, Iterator
from itertools import repeat
from typing import IO, Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from fa2_recipes.data.readers.json_rows import JsonNumber
from fa2_recipes.data.rows import Record

Used = Callable[[str], bool]
"""Which columns to read. With `every`, the others are read too, but for those that hold images or sound."""
_BATCH = 256
# A row with an image may have megabytes.
_BINARY_BATCH = 16


def file_rows(binary: IO[bytes], magic: bytes, used: Used, every: bool) -> tuple[Iterator[Record], pa.Schema]:
    if magic.startswith(b"PAR1"):
        file = pq.ParquetFile(binary, buffer_size=2**20, pre_buffer=False)
        schema = file.schema_arrow
        batches = file.iter_batches(batch_size(schema), columns=wanted(schema, used, every))
    else:
        file = pa.ipc.open_file(binary) if magic == b"ARROW1" else pa.ipc.open_stream(binary)
        schema = file.schema
        whole = map(file.get_batch, range(file.num_record_batches)) if magic == b"ARROW1" else file
        batches = (batch.select(wanted(schema, used, every)) for batch in whole)
    size = batch_size(schema)
    parts = (batch.slice(start, size) for batch in batches for start in range(0, len(batch), size))
    return _numbered((row for part in parts for row in part.to_pylist()), schema, every), schema


def dataset_rows(rows: datasets.Dataset, used: Used, every: bool) -> Iterator[Record]:
    """Read through the data set's features, which decode JSON columns. Images and sound stay bytes."""
    schema = rows.features.arrow_schema
    rows = rows.select_columns(wanted(schema, used, every))
    if not (binary := [name for name in rows.column_names if _is_binary(schema.field(name))]):
        return _numbered(rows.with_format(None), schema, every)
    batches = rows.select_columns(binary).with_format("arrow").iter(_BINARY_BATCH)
    raw = (row for batch in batches for row in batch.to_pylist())
    decoded = rows.remove_columns(binary).with_format(None) if len(binary) < rows.num_columns else repeat({})
    return _numbered((cells | more for cells, more in zip(decoded, raw, strict=False)), schema, every)


def wanted(schema: pa.Schema, used: Used, every: bool) -> list[str]:
    names = [field.name for field in schema if used(field.name) or (every and not _is_binary(field))]
    return names or schema.names[:1]  # Without a column there would be no row to report.


def batch_size(schema: pa.Schema) -> int:
    return _BINARY_BATCH if any(map(_is_binary, schema)) else _BATCH


def features(schema: pa.Schema) -> dict[str, Any]:
    """The type that `datasets` has stored for each column. Its `Features` refuses them all if one is unknown to it."""
    stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    return {name: stored[name] for name in schema.names if name in stored}


def image_columns(schema: pa.Schema) -> list[str]:
    """The columns to which `datasets` has given the type of an image, or of a list of them."""
    return [name for name, kind in features(schema).items() if '"_type": "Image"' in json.dumps(kind)]


def _is_binary(field: pa.Field) -> bool:
    return "binary" in str(field.type)


def _numbered(rows: Any, schema: pa.Schema, every: bool) -> Iterator[Record]:
    unread = dict.fromkeys(() if every else schema.names, "")
    narrow = {field.name for field in schema if pa.types.is_float32(field.type)}
    for number, row in enumerate(rows, 1):
        row |= {name: float32(row[name]) for name in narrow if row.get(name) is not None}
        yield Record(number, unread | {name: _without_padding(cell) for name, cell in row.items()}, "row")


def _without_padding(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others, as nulls: one tool would get another's."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    return [_without_padding(item) for item in value] if isinstance(value, list) else value


def float32(value: float) -> JsonNumber:
    """A float32 with its shortest spelling. Python would widen 0.1 to 0.10000000149011612."""
    return JsonNumber(pa.scalar(value, pa.float32()).cast(pa.string()).as_py())

"""Reads rows that are Python objects: a Dataset, a DataFrame, a list of rows or a dict of columns."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import datasets
import numpy as np
import pandas as pd

from fa2_recipes.data.readers import shapes, tables
from fa2_recipes.data.rows import BadRow, Record


def read(rows: Any, used: tables.Used, every: bool) -> Iterator[Record]:
    if isinstance(rows, datasets.Dataset) and rows.format["type"] != "custom":
        return tables.dataset_rows(rows, used, every)
    if isinstance(rows, Mapping):
        return shapes.by_column(Record(1, _plain(rows), "row"), lambda _: True)
    if flat := isinstance(rows, pd.DataFrame):
        rows = _frame_rows(rows, used)
    return (Record(number, _plain(row), "row", flat) for number, row in enumerate(rows, 1))


def _frame_rows(frame: pd.DataFrame, used: tables.Used) -> Iterator[dict[Any, Any]]:
    if twice := [name for name in frame.columns[frame.columns.duplicated()] if used(str(name))]:
        raise BadRow(f"it has the column {twice[0]!r} twice", "Rename one of them.")
    # One empty cell makes pandas store whole numbers as floats, and the answer 42 would be trained as 42.0.
    columns = (one.convert_dtypes() if one.dtype.kind == "f" and one.hasnans else one for _, one in frame.items())
    for cells in zip(*(column.array for column in columns), strict=True):
        yield dict(zip(frame.columns, cells, strict=True))


def _plain(value: Any) -> Any:
    """A value with NumPy's and pandas' types replaced by those of JSON."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, np.float32):
        value = tables.float32(float(value))
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if value is pd.NA or value is pd.NaT or (isinstance(value, float) and math.isnan(value)) else value

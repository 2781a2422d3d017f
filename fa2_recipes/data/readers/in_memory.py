"""Reads rows that are Python objects: a Dataset, a DataFrame, a list of rows or a dict of columns."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import datasets
import pandas as pd

from fa2_recipes.data.readers import shapes, tables
from fa2_recipes.data.rows import Record


def read(rows: Any, used: tables.Used, every: bool) -> Iterator[Record]:
    if isinstance(rows, datasets.Dataset) and rows.format["type"] != "custom":
        return tables.dataset_rows(rows, used, every)
    if isinstance(rows, Mapping):
        return shapes.by_column(Record(1, _plain(rows), "row"), lambda _: True)
    if flat := isinstance(rows, pd.DataFrame):
        names = rows.columns
        rows = (dict(zip(names, cells, strict=True)) for cells in rows.itertuples(index=False, name=None))
    return (Record(number, _plain(row), "row", flat) for number, row in enumerate(rows, 1))


def _plain(value: Any) -> Any:
    """A value with NumPy's and pandas' types replaced by those of JSON."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if value is pd.NA or value is pd.NaT or (isinstance(value, float) and math.isnan(value)) else value

"""Reads the numbers in a `ClassLabel` column as the names that they stand for."""

from typing import Any, Self

import pyarrow as pa

from fa2_recipes.data.readers.tables import features
from fa2_recipes.data.rows import BadRow, Record


class ClassName(str):
    """The name of a class. That of -1, which marks a row without a class, is empty."""

    number: int

    @classmethod
    def of(cls, number: int, names: list[str]) -> Self:
        name = cls(names[number] if number >= 0 else "")
        name.number = number
        return name


def names_in(schema: pa.Schema) -> dict[str, list[str]]:
    """The names of the classes, for each column that holds one class or a list of them."""
    stored = features(schema).items()
    kinds = ((name, kind[0] if isinstance(kind, list) else kind.get("feature", kind)) for name, kind in stored)
    return {name: kind["names"] for name, kind in kinds if isinstance(kind, dict) and kind.get("_type") == "ClassLabel"}


def named(row: Record, classes: dict[str, list[str]]) -> Record:
    def name(cell: Any, column: str) -> Any:
        if isinstance(cell, list):
            return [name(item, column) for item in cell]
        if type(cell) is int and cell >= len(classes[column]):
            raise BadRow(f"{column!r} is {cell}, and its ClassLabel has {len(classes[column])} names")
        return ClassName.of(cell, classes[column]) if type(cell) is int else cell

    try:
        return row._replace(value=row.value | {key: name(row.value[key], key) for key in classes if key in row.value})
    except BadRow as error:
        return row._replace(value=error)


def numbered(cell: Any) -> Any:
    """A cell with its classes as numbers again, which is how TRL gives them to a reward function."""
    if isinstance(cell, list):
        return [numbered(item) for item in cell]
    return cell.number if isinstance(cell, ClassName) else cell

"""Tells a row from a wrapper around rows, and from a table that is stored by column."""

from collections.abc import Callable, Iterator
from typing import Any

from fa2_recipes.data.rows import Record

Known = Callable[[str], bool]
Keys = tuple[str, ...]


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(str(key).strip().lower() in ("role", "from") for key in value)


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_message(value[0])


def row_lists(document: Any, known: Known, one_a_line: bool) -> list[Keys]:
    """The keys that lead to each collection of rows in `document`. None do if it is one row, or a table by column."""

    def is_cell(key: str, item: Any, holds_rows: bool, alone: bool) -> bool:
        if is_chat(item) or not holds_rows:
            return is_chat(item) or known(key) or one_a_line
        if not known(key) or not isinstance(item, list):
            return False
        # Under a name such as `conversations` stand whole chats, or else the turns of one.
        if isinstance(item[0], dict) and any(map(is_chat, item[0].values())):
            return False
        return not alone or (isinstance(item[0], dict) and (one_a_line or not key.endswith("s")))

    def search(value: Any, wanted: Known, path: Keys) -> list[Keys]:
        def is_row(item: Any) -> bool:
            return is_chat(item) or (isinstance(item, dict) and not is_message(item) and any(map(wanted, item)))

        if isinstance(value, list):
            return [path] if (value and is_row(value[0])) or not (path or is_chat(value)) else []
        if not isinstance(value, dict):
            return []
        inner = {key: search(item, wanted, (*path, key)) for key, item in value.items()}
        paths = [one for found in inner.values() for one in found]
        if paths and not any(is_cell(key, item, bool(inner[key]), len(value) == 1) for key, item in value.items()):
            return paths
        by_id = all(is_row(item) and not known(key) for key, item in value.items())
        return [path] if value and not path and by_id else []

    return search(document, known, ()) or search(document, lambda _: True, ())


def by_column(row: Record, known: Known) -> Iterator[Record]:
    """The rows of a table that is stored by column, as pandas and datasets write it. Any other row as it is."""
    table = row.value if isinstance(row.value, dict) else {}
    columns = list(table.values())
    if all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        columns = [[column[key] for key in columns[0] if str(key).isdigit()] for column in columns]
    # In one row, too, all cells may be lists of one length, but then they hold messages or tools.
    if all(isinstance(column, list) and column and len(column) == len(columns[0]) for column in columns):
        plain = {name: not isinstance(column[0], dict) for name, column in zip(table, columns, strict=True)}
        if plain and (all(plain.values()) or any(plain[name] for name in plain if known(name))):
            rows = (dict(zip(table, cells, strict=True)) for cells in zip(*columns, strict=True))
            yield from (Record(count, cells, "row") for count, cells in enumerate(rows, 1))
            return
    yield row

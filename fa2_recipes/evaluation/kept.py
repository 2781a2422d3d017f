"""Writes and reads the held-out rows that a run keeps in its folder."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset
from pyarrow import parquet

from fa2_recipes.data import Question
from fa2_recipes.data.readers.shapes import is_chat
from fa2_recipes.stored import records

TOKENS, QUESTIONS = FILES = "held_out_tokens.parquet", "held_out_rows.parquet"
_IDS = ("prompt_ids", "answer_ids")


def portable(question: Question) -> Question:
    """`question` as it will be read back: a cell that JSON cannot hold, such as a date, is text."""
    return dataclasses.replace(question, columns=json.loads(json.dumps(question.columns, default=str)))


def trimmed(question: Question, is_wanted: Callable[[str], bool]) -> Question:
    """`question` without the columns that the run does not use, but for those that are wanted."""
    cells = {name: cell for name, cell in question.columns.items() if name not in question.unused or is_wanted(name)}
    return dataclasses.replace(question, columns=cells)


def write(folder: Path, rows: Dataset, questions: Sequence[Question]) -> None:
    """A question's ids are columns. Its other fields have no fixed shape, and are one column of JSON."""
    columns = {name: pa.array([getattr(one, name) for one in questions], pa.list_(pa.int32())) for name in _IDS}
    texts = (json.dumps({key: value for key, value in vars(one).items() if key not in _IDS}) for one in questions)
    tables = rows.with_format("arrow")[:], pa.table(columns | {"row": pa.array(texts, pa.large_string())})
    for name, table in zip(FILES, tables, strict=True):
        with records.replacing(folder / name) as partial:
            parquet.write_table(table, partial, compression="zstd", write_page_checksum=True)


def read(folder: Path) -> tuple[list[dict[str, Any]], list[Question]] | None:
    """The tokenized rows and their questions, or None if a file is absent or damaged."""
    try:
        rows, stored = (
            parquet.ParquetFile(folder / name, page_checksum_verification=True).read().to_pylist() for name in FILES
        )
        return rows, [Question(**_upgraded(json.loads(one.pop("row"))), **one) for one in stored]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _upgraded(fields: dict[str, Any]) -> dict[str, Any]:
    """An earlier release did not store whether a row is a chat, or the items of a listed reference. Its cells tell."""
    cells, reference = fields["columns"].values(), fields["reference"].get("content")
    lists = (cell for cell in cells if isinstance(cell, list) and "accepted" not in fields)
    listed = next((cell for cell in lists if json.dumps(cell, ensure_ascii=False) == reference), [])
    accepted = [str(item) for item in listed if isinstance(item, str | int | float)]
    return {"is_chat": any(map(is_chat, cells)), "accepted": accepted} | fields

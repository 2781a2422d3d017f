"""Writes and reads the held-out rows that a run keeps in its folder."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset
from pyarrow import parquet

from fa2_recipes.config import DataConfig
from fa2_recipes.data import Question, cache_folder
from fa2_recipes.data.images import gallery, picture
from fa2_recipes.data.images.picture import Picture
from fa2_recipes.data.images.processing import ImageProcessing
from fa2_recipes.data.readers.shapes import is_chat
from fa2_recipes.lookup import hub
from fa2_recipes.stored import records

TOKENS, QUESTIONS = FILES = "held_out_tokens.parquet", "held_out_rows.parquet"
IMAGES = "held_out_images.parquet"
MOST_IMAGE_BYTES = 2**30
"""If the held-out images are larger than this, none is copied, and `eval` reads the run's data again."""
_IDS = ("prompt_ids", "answer_ids")


def portable(question: Question) -> Question:
    """`question` as it will be read back: a cell that JSON cannot hold, such as a date, is text."""
    return dataclasses.replace(question, columns=json.loads(json.dumps(question.columns, default=str)))


def trimmed(question: Question, readers: Sequence[Callable[[str], bool]]) -> Question:
    """`question` without the columns that the run does not use, but for those that one of `readers` can ask for."""
    unread = {name for name in question.unused if not any(reads(name) for reads in readers)}
    cells = {name: cell for name, cell in question.columns.items() if name not in unread}
    return dataclasses.replace(question, columns=cells)


def has_images(rows: Dataset) -> bool:
    return picture.COLUMN in rows.column_names


def write(folder: Path, rows: Dataset, questions: Sequence[Question]) -> None:
    """A question's ids are columns. Its other fields have no fixed shape, and are one column of JSON."""
    columns = {name: pa.array([getattr(one, name) for one in questions], pa.list_(pa.int32())) for name in _IDS}
    texts = (
        json.dumps({key: value for key, value in vars(one).items() if key not in _IDS}, default=vars)
        for one in questions
    )
    tables = rows.with_format("arrow")[:], pa.table(columns | {"row": pa.array(texts, pa.large_string())})
    for name, table in zip(FILES, tables, strict=True):
        with records.replacing(folder / name) as partial:
            parquet.write_table(table, partial, compression="zstd", write_page_checksum=True)
    if has_images(rows):
        shown = [one for cell in rows[picture.COLUMN] for one in picture.loads(cell)]
        _write_images(folder, [*shown, *(one for question in questions for one in question.pictures)])


def _write_images(folder: Path, pictures: list[Picture]) -> None:
    distinct = {one.sha: one for one in pictures}.values()
    size = sum(Path(str(one.content)).stat().st_size for one in distinct)
    schema = pa.schema([("bytes", pa.large_binary())])
    options = {"compression": "none", "write_statistics": False, "write_page_checksum": True}
    with records.replacing(folder / IMAGES) as partial, parquet.ParquetWriter(partial, schema, **options) as writer:
        for one in distinct if size <= MOST_IMAGE_BYTES else ():
            writer.write_table(pa.table([[one.read()]], schema=schema))


def read(folder: Path, config: DataConfig | None = None) -> tuple[list[dict[str, Any]], list[Question]] | None:
    """The tokenized rows and their questions, or None if a file is absent or damaged.

    With the run's `config`, their images are ready to be shown to the model.
    """
    try:
        rows, stored = (
            parquet.ParquetFile(folder / name, page_checksum_verification=True).read().to_pylist() for name in FILES
        )
        questions = [Question(**_upgraded(json.loads(one.pop("row"))), **one) for one in stored]
        if config and rows and picture.COLUMN in rows[0]:
            _restore_images(folder, config, rows, questions)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return rows, questions


def _restore_images(folder: Path, config: DataConfig, rows: list[dict[str, Any]], questions: list[Question]) -> None:
    """Points the rows to the run's own copies, which are unpacked into the cache. Raises KeyError if one is absent."""
    store = cache_folder.image_store(gallery.checksum(bytes(folder.resolve())))
    with parquet.ParquetFile(folder / IMAGES, page_checksum_verification=True, pre_buffer=False) as file:
        paths = [gallery.keep(batch[0][0].as_py(), store) for batch in file.iter_batches(1)]
    by_sha, key = {path.name: str(path) for path in paths}, ImageProcessing(config, hub.model_config(config)).key

    def restored(pictures: list[Picture]) -> list[Picture]:
        return [dataclasses.replace(one, content=by_sha[one.sha], processor=key) for one in pictures]

    for row in rows:
        row[picture.COLUMN] = picture.dumps(restored(picture.loads(row[picture.COLUMN])))
    for question in questions:
        question.pictures = restored(question.pictures)


def _upgraded(fields: dict[str, Any]) -> dict[str, Any]:
    """An earlier release did not store whether a row is a chat, or the items of a listed reference. Its cells tell."""
    cells, reference = fields["columns"].values(), fields["reference"].get("content")
    lists = (cell for cell in cells if isinstance(cell, list) and "accepted" not in fields)
    listed = next((cell for cell in lists if json.dumps(cell, ensure_ascii=False) == reference), [])
    accepted = [str(item) for item in listed if isinstance(item, str | int | float)]
    pictures = list(map(Picture.of, fields.get("pictures", ())))
    return {"is_chat": any(map(is_chat, cells)), "accepted": accepted} | fields | {"pictures": pictures}

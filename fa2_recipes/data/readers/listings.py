"""The metadata file of a folder of images, in the layout of `datasets`. Its `file_name` columns name the images."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fa2_recipes.data.rows import MOVING, STILL, Record

FILE_NAME = re.compile(r"(\w+_)?file_names?")
_MEDIA = re.compile(rf"\.({STILL}|{MOVING})\b", re.IGNORECASE)
_FIRST_ROWS, _FIRST_BYTES = 1000, 2**20


def is_listing(path: Any) -> bool:
    """Whether a file has the name under which `datasets` looks for the rows of a folder of images."""
    return isinstance(path, Path) and path.name in ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def names_media(listing: Path) -> bool:
    """Whether the start of a listing names images, videos or sounds. Rows of text may have such a file's name too."""
    with listing.open("rb") as file:
        if listing.suffix != ".parquet":
            head = file.read(_FIRST_BYTES).decode(errors="ignore")
            return "file_name" in head and bool(_MEDIA.search(head))
        try:
            table = pq.ParquetFile(file)
            batches = table.iter_batches(
                _FIRST_ROWS, columns=list(filter(FILE_NAME.fullmatch, table.schema_arrow.names))
            )
            return any(_MEDIA.search(str(batch.to_pydict())) for batch in islice(batches, 1))
        except pa.ArrowException:  # The reader names the fault.
            return False


def media_columns(rows: Iterable[Record]) -> list[str]:
    """The columns that name media in one of the first rows. They do so in all, whatever a file's name ends in."""
    cells = (cell for row in islice(rows, _FIRST_ROWS) if isinstance(row.value, dict) for cell in row.value.items())
    return list(dict.fromkeys(name for name, cell in cells if FILE_NAME.fullmatch(name) and _MEDIA.search(str(cell))))


def renamed(row: Record, names: Sequence[str]) -> Record:
    """A row with the columns `names` as `image`, or as `image_1` and so on."""
    if not (names and isinstance(row.value, dict)):
        return row
    new = {name: "image" if len(names) == 1 else f"image_{at}" for at, name in enumerate(names, 1)}
    return row._replace(value={new.get(name, name): cell for name, cell in row.value.items()})

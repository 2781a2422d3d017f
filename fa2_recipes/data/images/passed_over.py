"""Finds the images that no single row shows to be missing, once all rows of a source are read."""

from pathlib import Path

import pyarrow as pa

from fa2_recipes.data.layouts import media
from fa2_recipes.data.layouts.columns import Columns
from fa2_recipes.data.layouts.examples import Reading
from fa2_recipes.data.readers import tables
from fa2_recipes.data.readers.sources import Source
from fa2_recipes.errors import InputError

_WITHOUT = "If the text stands without them, give --columns image=none."


class PassedOver:
    def __init__(self, source: Source, columns: Columns) -> None:
        self._source, self._file, self._columns = source.name, source.content, columns
        self._shown: set[str] = set()
        self._first: dict[str, str] = {}
        self._naming: list[str] | None = None
        """The unused columns that have held the name of an image's file in every row so far."""

    def add(self, reading: Reading, place: str) -> None:
        """Notes the columns that give a row its images, or else those whose value was taken for no image."""
        self._shown |= reading.images.keys()
        for name in () if reading.images else set(reading.layout.media).intersection(reading.unused):
            self._first.setdefault(name, place)
        names = reading.unused if self._naming is None else self._naming
        self._naming = [name for name in names if media.is_file_name(reading.record.get(name))]

    def refuse(self, schema: pa.Schema | None) -> None:
        """Raises InputError if rows would be trained without their images. `schema` is that of a table."""
        columns = self._columns
        if not columns.reads_images or columns.images or "image" in columns.vacant:
            return
        for name in sorted(self._shown.intersection(self._first)):
            cause = f"{self._source} {self._first[name]}: {name!r} names no file, and in other rows it names an image."
            fix = f"Mend or empty that cell. --columns image={name} --skip_bad_rows goes on without such rows."
            raise InputError(cause, fix)
        if self._naming and not self._shown:
            cause = f"{self._source}: {self._naming[0]!r} names an image in every row, and none is shown to the model."
            fix = f"Give --columns image={self._naming[0]}, and the folder that the paths start from with --image_root."
            raise InputError(cause, f"{fix} {_WITHOUT}")
        if isinstance(self._file, Path) and self._file.suffix == ".txt":
            for image in filter(Path.is_file, map(self._file.with_suffix, (".jpg", ".jpeg", ".png", ".webp"))):
                fix = "Put the captions in a metadata.csv with the columns file_name and text."
                raise InputError(f"{self._source} would be trained without {image.name}.", f"{fix} {_WITHOUT}")
        # A table's unknown columns are not read, so only their type tells.
        for name in tables.image_columns(schema) if schema is not None and not self._shown else ():
            if not columns.used(name):
                error = media.unread(name)
                raise InputError(f"{self._source}: {error.cause}.", error.fix)

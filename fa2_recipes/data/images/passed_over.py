"""Finds the images that no single row shows to be missing, once all rows of a source are read."""

import pyarrow as pa

from fa2_recipes.data.layouts import media
from fa2_recipes.data.layouts.columns import Columns
from fa2_recipes.data.layouts.examples import Reading
from fa2_recipes.data.readers import tables
from fa2_recipes.errors import InputError


class PassedOver:
    def __init__(self, source: str, columns: Columns) -> None:
        self._source, self._columns = source, columns
        self._shown: set[str] = set()
        self._first: dict[str, str] = {}

    def add(self, reading: Reading, place: str) -> None:
        """Notes the columns that give a row its images, or else those whose value was taken for no image."""
        self._shown |= reading.images.keys()
        for name in () if reading.images else set(reading.layout.media).intersection(reading.unused):
            self._first.setdefault(name, place)

    def refuse(self, schema: pa.Schema | None) -> None:
        """Raises InputError if rows would be trained without their images. `schema` is that of a table."""
        columns = self._columns
        if not columns.reads_images or columns.images or "image" in columns.vacant:
            return
        for name in sorted(self._shown.intersection(self._first)):
            cause = f"{self._source} {self._first[name]}: {name!r} names no file, and in other rows it names an image."
            fix = f"Mend or empty that cell. --columns image={name} --skip_bad_rows goes on without such rows."
            raise InputError(cause, fix)
        # A table's unknown columns are not read, so only their type tells.
        for name in tables.image_columns(schema) if schema is not None and not self._shown else ():
            if not columns.used(name):
                error = media.unread(name)
                raise InputError(f"{self._source}: {error.cause}.", error.fix)

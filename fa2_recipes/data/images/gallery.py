"""Finds the images that one source's rows name, inside the folder that they may come from, and checks them."""

import base64
import hashlib
import importlib.util
import os
import re
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from fa2_recipes.data.layouts import media
from fa2_recipes.data.readers.sources import Source
from fa2_recipes.data.rows import BadRow
from fa2_recipes.errors import InputError

_MOST_BYTES = 500_000_000
_ADDRESS = re.compile(r"(?!file:)\w[\w+.-]+://", re.IGNORECASE)
_IN_ROW = "in the row"


class ImageFile(NamedTuple):
    """An image that has been checked."""

    content: str | bytes
    """The absolute path of its file, or else its bytes."""
    name: str
    """As the row gives it."""
    sha: str
    """The hash of its bytes."""
    width: int
    height: int


@cache
def require_pillow() -> None:
    if importlib.util.find_spec("PIL") is None:
        raise InputError("Reading images needs Pillow, which is not installed.", "Run `pip install pillow`.")


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def keep(content: bytes, store: Path) -> Path:
    """Writes an image's bytes to a private file in `store`, which is named after them."""
    if not (path := store / checksum(content)).is_file() or path.stat().st_size != len(content):
        with tempfile.NamedTemporaryFile(dir=store, delete=False) as file:
            file.write(content)
        Path(file.name).replace(path)
    return path


class Gallery:
    """The images of one source. `image` is safe in a thread.

    Args:
        source: Paths are relative to its folder, and must stay inside it. Without one they may lead anywhere.
        root: --image_root, which takes the place of that folder.
        store: Gives the folder for the images whose bytes are in the rows. Without it they stay in memory.
    """

    def __init__(self, source: Source | None, root: str | None = None, store: Callable[[], Path] | None = None) -> None:
        own = source.folders if source else ()
        self.folders = [Path(root).expanduser().resolve()] if root else [folder.resolve() for folder in own]
        """Where an image may lie. Paths are relative to the first."""
        self.base = self.folders[0] if self.folders else Path.cwd()
        self.watch: Callable[[Path], None] = lambda _: None
        """Is told of each file that decides what comes out, before it is read."""
        self._store = store
        self._hint = ", or name the folder of the images with --image_root" if source else ""

    def has_file(self, name: str) -> bool:
        return self.file_of(name) is not None

    def file_of(self, given: Any) -> Path | None:
        """The file that an image of a row names, if it names one that may be read."""
        try:
            return self._located(given) if isinstance(given, str) and not media.is_encoded(given) else None
        except BadRow:
            return None

    def image(self, given: Any) -> ImageFile:
        """Reads and checks a path, a data URL, bytes or a Pillow image. Raises BadRow."""
        require_pillow()
        from fa2_recipes.data.images import upright

        is_path = isinstance(given, str) and not media.is_encoded(given)
        name = given if is_path else _IN_ROW
        try:
            path = self._located(given) if is_path else None
            if path:
                content = _read(path)
            elif isinstance(given, str):
                content = _from_base64(given)
            else:
                content = given if isinstance(given, bytes) else upright.encoded(given)
            size = upright.checked_size(content)
        except BadRow as error:
            raise BadRow(f"the image {repr(name[:200]) if is_path else name} {error.cause}", error.fix) from error
        if self._store and not path:
            self.watch(path := keep(content, self._store()))
        return ImageFile(str(path) if path else content, name, checksum(content), *size)

    def _located(self, name: str) -> Path:
        if _ADDRESS.match(name):
            raise BadRow("is an address, and nothing is fetched", "Download it, and give its path.")
        written = self.base / (unquote(name[7:]) if name.lower().startswith("file://") else name)
        try:
            path = Path(os.path.realpath(written))
            if self.folders and not any(path.is_relative_to(folder) for folder in self.folders):
                fix = "If the rows may read it, give --image_root a folder that holds it. Paths then start there."
                raise BadRow(f"lies outside {self.base}", fix)
            self.watch(written)
            if path.is_file():
                return path
        except (OSError, ValueError) as error:
            raise BadRow("cannot be read", "Check its path and its permissions.") from error
        raise BadRow(f"is not a file in {self.base}", f"Mend its path{self._hint}.")


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise BadRow(f"is larger than the limit of {_MOST_BYTES:,} bytes", "Scale it down.")
        return path.read_bytes()
    except OSError as error:
        raise BadRow(f"cannot be read: {error.strerror}", "Check its permissions.") from error


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text.partition(",")[2] if text.startswith("data:") else text)
    except ValueError as error:
        raise BadRow("is not valid base64", "Write it as data:image/png;base64,...") from error

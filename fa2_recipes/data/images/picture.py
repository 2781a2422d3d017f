"""An image of a prepared row: where its file is, and which tokens stand for it."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from fa2_recipes.data.images.gallery import ImageFile, checksum
from fa2_recipes.data.images.processing import LOADED
from fa2_recipes.errors import InputError, refusing

COLUMN = "pictures"
"""Holds a row's pictures as JSON. TRL would take a column named `images` for its own."""


@dataclass(frozen=True)
class Picture:
    """Its file is read only when `read`, `open` or `inputs` is called. They are safe in a thread."""

    content: str | bytes = field(repr=False)
    """The absolute path of its file, or else its bytes."""
    name: str
    """As the row gives it."""
    sha: str
    """The hash of its bytes."""
    width: int
    height: int
    processor: str
    """The key of the processor that has counted its tokens."""
    start: int
    length: int
    """The span of its tokens in the row's ids."""
    grid: tuple[int, int, int] | None

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        given: dict[str, Any] = fields | {"grid": fields["grid"] and tuple(fields["grid"])}
        return cls(**given)

    @property
    def digest(self) -> str:
        return f"{self.sha}-{self.processor}"

    @property
    def file(self) -> ImageFile:
        return ImageFile(self.content, self.name, self.sha, self.width, self.height)

    def read(self) -> bytes:
        """The bytes of its file. Raises InputError if they are not those that were checked."""
        if isinstance(self.content, bytes):
            return self.content
        fix = "Put it back, or run the command again to read the images as they are now."
        with refusing(f"The image {self.content} cannot be read any more", fix):
            content = Path(self.content).read_bytes()
        if checksum(content) != self.sha:
            raise InputError(f"The image {self.content} has changed since the rows were prepared.", fix)
        return content

    def open(self) -> Any:
        """The Pillow image as a person sees it: upright, and in RGB."""
        from fa2_recipes.data.images import upright

        return upright.decoded(self.read())

    def inputs(self) -> dict[str, Any]:
        """The processor's tensors for this one image."""
        if self.processor not in LOADED:
            cause = f"The image {self.name} was prepared with a processor that this process has not loaded."
            raise InputError(cause, "Call data.prepare in the process that trains.")
        written, tensors = LOADED[self.processor].inputs(self.open())
        if (len(written.ids), written.grid) != (self.length, self.grid):
            cause = f"The processor gives the image {self.name} {len(written.ids)} tokens, and not {self.length}."
            raise InputError(cause, "Scale the image to another size, and report this as a bug.")
        return tensors


def decode(to_text: Callable[[list[int]], str], ids: list[int], pictures: Iterable[Picture], offset: int = 0) -> str:
    """The text of a row's `ids` from `offset` on, with a note in place of the tokens of each image."""
    text, done = "", 0
    for one in (one for one in pictures if 0 <= one.start - offset < len(ids)):
        text += to_text(ids[done : one.start - offset])
        text += f"[image {one.name}: {one.width} x {one.height} pixels, {one.length:,} tokens]"
        done = one.start - offset + one.length
    return text + to_text(ids[done:])


def dumps(pictures: Iterable[Picture]) -> str:
    return json.dumps([vars(picture) for picture in pictures])


def loads(cell: str | None) -> list[Picture]:
    return [Picture.of(fields) for fields in json.loads(cell or "[]")]

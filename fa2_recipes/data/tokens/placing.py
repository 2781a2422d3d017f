"""Puts the tokens of a row's images where the chat template has left a placeholder for each."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from fa2_recipes.data.images.gallery import ImageFile
from fa2_recipes.data.images.picture import Picture
from fa2_recipes.data.images.processing import ImageProcessing
from fa2_recipes.data.rows import BadRow
from fa2_recipes.data.tokens.encode import encode

Ids = list[list[int]]


def _begins(ids: Sequence[int] | np.ndarray, image: list[int]) -> bool:
    return np.array_equal(ids[: len(image)], image[: len(ids)])


class Placing:
    """The images of one example. Each of its sequences shows the first few of them, in order.

    A sequence passes through `text`, the tokenizer and `ids`, and `pictures` then says where the images lie.
    """

    def __init__(self, processing: ImageProcessing, files: Sequence[ImageFile], tokenizer: Any) -> None:
        self._processing, self._files, self._tokenizer = processing, files, tokenizer
        self._written = [processing.written(file.width, file.height) for file in files]
        self._token = tokenizer.convert_tokens_to_ids(processing.placeholder)

    def check(self, pieces: Sequence[str], shown: int) -> None:
        """Raises BadRow unless the template has written a placeholder for each of the `shown` images."""
        if (count := sum(piece.count(self._processing.placeholder) for piece in pieces)) != shown:
            cause = f"the chat template writes {count} of the places for the {shown} images before the answer"
            fix = "Put the images in a user's turn, or give --chat_template the name of a model that reads images."
            raise BadRow(cause, fix)

    def text(self, pieces: Sequence[str]) -> list[str]:
        """With the plain text that the processor writes around each image."""
        texts = (one.before + self._processing.placeholder + one.after for one in self._written)
        return [self._processing.place.sub(lambda _: next(texts), piece) for piece in pieces]

    def ids(self, pieces: Ids) -> Ids:
        """With each image's own ids in place of its placeholder."""
        if sum(piece.count(self._token) for piece in pieces) > len(self._written):
            raise BadRow(f"the text holds {self._processing.placeholder}, which stands for an image", "Remove it.")
        own = (one.ids for one in self._written)
        return [list(chain.from_iterable(next(own) if at == self._token else (at,) for at in one)) for one in pieces]

    def pictures(self, ids: Sequence[int] | np.ndarray) -> list[Picture]:
        """The images that begin within `ids`. The last may reach past them, if they are cut."""
        found, at = list[Picture](), 0
        for file, written in zip(self._files, self._written, strict=True):
            # A mark that is no special token may also have been typed, so all the image's ids must follow.
            starts = (at + np.flatnonzero(np.equal(ids[at:], written.ids[0]))).tolist()
            if (start := next((one for one in starts if _begins(ids[one:], written.ids)), None)) is None:
                break
            found.append(Picture(*file, self._processing.key, start, len(written.ids), written.grid))
            at = start + len(written.ids)
        return found

    def encode(self, pieces: Sequence[str]) -> tuple[Ids, list[Picture]]:
        """All steps for one sequence, whose first piece has all the images."""
        self.check(pieces, len(self._files))
        ids = self.ids(encode(self._tokenizer, [self.text(pieces)])[0])
        return ids, self.pictures(ids[0])

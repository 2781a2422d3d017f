"""Counts the images of the kept rows, for the summary."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fa2_recipes.data import cache_folder
from fa2_recipes.data.images.picture import Picture


class Tally:
    def __init__(self) -> None:
        self._rows = 0
        self._tokens = Counter[int]()
        self._files: dict[tuple[int, ...], str] = {}

    def add(self, pictures: Sequence[Picture]) -> None:
        """Counts the images of one row."""
        self._rows += bool(pictures)
        self._tokens.update(picture.length for picture in pictures)
        for path in (Path(str(picture.content)) for picture in pictures):
            if path.parent.parent != cache_folder.home():
                own, above = path.stat(), path.parent.stat()
                self._files.setdefault((own.st_mode, own.st_gid, above.st_mode, above.st_gid), str(path))

    def facts(self) -> dict[str, Any] | None:
        """`files` has one image for each kind of permissions. None if no row has an image."""
        if not self._rows:
            return None
        tokens = sum(length * count for length, count in self._tokens.items())
        sizes = {"tokens": tokens, "fewest_tokens": min(self._tokens), "most_tokens": max(self._tokens)}
        return {"rows": self._rows, "count": self._tokens.total(), **sizes, "files": list(self._files.values())}


def line(images: dict[str, Any]) -> str:
    fewest, most = images["fewest_tokens"], images["most_tokens"]
    tokens = f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}"
    bound = f"--max_pixels {images['max_pixels']}" if images["max_pixels"] else "the model's own limit of pixels"
    return f"{images['count']:,} in {images['rows']:,} of the rows, of {tokens} tokens each, within {bound}"

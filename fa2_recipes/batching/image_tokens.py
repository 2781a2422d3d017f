"""How a text model reads the tokens of images: which they are, and which positions they have."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fa2_recipes.batching.sequences import Media
from fa2_recipes.models import families


def placeholders(config: Any) -> list[int]:
    """The ids that stand for a tower's features. A stock multimodal model cannot read one that has none behind it."""
    found = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
    return [token for token in found if token is not None]


@dataclass(frozen=True)
class ImageTokens:
    token: int
    merge_size: int | None
    """If positions have three axes: how many patches along each side of an image's grid make one token."""
    both_ways: tuple[str, ...]
    """The types of the layers in which a run of image tokens attends to itself in both directions."""

    @classmethod
    def of(cls, config: Any) -> Self | None:
        """None for a model whose way with images is not described."""
        if (vision := families.vision_of(config)) is None:
            return None
        return cls(
            config.image_token_id, vision.merge_size(config) if vision.merge_size else None, vision.both_ways(config)
        )

    def places(self, ids: Sequence[int] | np.ndarray, image: Media) -> np.ndarray:
        """Where in `ids` the image's features go."""
        return image.start + np.flatnonzero(np.asarray(ids[image.start : image.stop]) == self.token)

    def positions(self, ids: Sequence[int] | np.ndarray, media: Sequence[Media]) -> np.ndarray:
        """`[3, tokens]`: time, height and width. Text has one position on all three, after the largest before it."""
        positions = np.tile(np.arange(len(ids)), (3, 1))
        for image in media:
            grid, first = self._grid(image), self.places(ids, image)[0]
            end = first + math.prod(grid)
            positions[:, first:end] = positions[0, first] + np.indices(grid).reshape(3, -1)
            positions[:, end:] -= self.lag([image])
        return positions

    def lag(self, media: Sequence[Media]) -> int:
        """With three axes: by how much the position of text after these images lies below its place in the sequence."""
        return sum(math.prod(grid) - max(grid) for grid in map(self._grid, media))

    def _grid(self, image: Media) -> tuple[int, int, int]:
        assert image.content.grid is not None and self.merge_size
        frames, height, width = image.content.grid
        return frames, height // self.merge_size, width // self.merge_size

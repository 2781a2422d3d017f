"""Says where the images of a packed forward pass lie."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fa2_recipes.batching.sequences import Media


class Span(NamedTuple):
    """The part of an image's tokens that one pass computes: all, unless the others are borrowed or in another pass."""

    media: Media
    ids: np.ndarray
    """Those of all the image's tokens."""
    start: int
    stop: int
    """The range of `ids` that is computed."""
    place: int
    """Where `ids[start]` lies in the pass."""


def spans_of(ids: Sequence[int] | np.ndarray, media: Sequence[Media], start: int, stop: int, place: int) -> list[Span]:
    """The spans of a sequence whose tokens from `start` to `stop` lie in a pass from `place` on."""
    ranges = ((one, max(start, one.start), min(stop, one.stop)) for one in media)
    return [
        Span(one, np.asarray(ids[one.start : one.stop]), first - one.start, end - one.start, place + first - start)
        for one, first, end in ranges
        if first < end
    ]

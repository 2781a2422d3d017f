"""Lays rows end to end, with each shared beginning there only once."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fa2_recipes.attention.layout import Layout, upload
from fa2_recipes.batching.sequences import Media, Row, TokenSequence
from fa2_recipes.data.tokens import IGNORED

# Borrowing keys costs a copy of all keys, which a BOS and a role header do not pay for.
_LEAST_SHARED = 4


def shared_length(earlier: TokenSequence, later: TokenSequence) -> int:
    """How many of its first tokens `later` can borrow from `earlier`: a pair's prompt, or a system turn.

    A position has one label, so the borrowing stops before the first position that predicts a token under the loss.
    It takes an image whole or not at all, but for the last token of a prompt that ends with one.
    """
    length = int(min(earlier.scored[-1] + 1, later.scored[0], earlier.common_length(later)))
    return length if length >= _LEAST_SHARED else 0


def packed_length(rows: Sequence[Row]) -> int:
    """The tokens that are computed for `rows` in one micro-batch."""
    return sum(int(tokens.scored[-1]) + 1 - shared for _, tokens, shared in _arranged(rows))


def _arranged(rows: Sequence[Row]) -> list[tuple[int, TokenSequence, int]]:
    """Each sequence, after its place in TRL's order (all chosen, then all rejected) and before its shared length."""
    arranged: list[tuple[int, TokenSequence, int]] = []
    # Sorted, a row lies next to the one that begins most like it.
    for index in sorted(range(len(rows)), key=lambda i: _spelled(rows[i].sequences[0])):
        for side, tokens in enumerate(rows[index].sequences):
            shared = shared_length(arranged[-1][1], tokens) if arranged else 0
            arranged.append((side * len(rows) + index, tokens, shared))
    return arranged


def _spelled(tokens: TokenSequence) -> bytes:
    """The ids, with each image's digest before its own. Two images of one size have equal ids."""
    if not tokens.media:
        return tokens.ids.tobytes()
    first, *parts = np.split(tokens.ids, [image.start for image in tokens.media])
    pairs = zip(tokens.media, parts, strict=True)
    return first.tobytes() + b"".join(image.digest.encode() + part.tobytes() for image, part in pairs)


class Piece(NamedTuple):
    """A sequence, and the range of its tokens that a pass computes. The earlier ones are borrowed or cached."""

    ids: Sequence[int] | np.ndarray
    media: Sequence[Media]
    start: int
    end: int


def if_any_media(pieces: list[Piece]) -> list[Piece]:
    return pieces if any(piece.media for piece in pieces) else []


class ModelInput(Protocol):
    """The tokens of one packed forward pass, on the device: a `Packed`, or what the generation engine makes."""

    input_ids: Tensor
    position_ids: Tensor
    scored: Tensor
    """The places of the tokens whose hidden states are wanted."""
    layout: Any
    """A `Layout` or a `CachedLayout`."""
    pieces: Sequence[Piece]
    """What its tokens are, in order. Empty if no sequence has an image."""


class Packed:
    """One micro-batch on the device. What follows a sequence's last scored position affects nothing and is left out."""

    def __init__(self, rows: Sequence[Row], device: torch.device) -> None:
        arranged = _arranged(rows)
        width = max(len(tokens.scored) for _, tokens, _ in arranged)
        ids, positions, labels, slots, pieces = [], [], [], [], []
        keys: list[np.ndarray] = []
        total = 0
        for place, tokens, shared in arranged:
            end = int(tokens.scored[-1]) + 1
            ids.append(tokens.ids[shared:end])
            pieces.append(Piece(tokens.ids, tokens.media, shared, end))
            labels.append(tokens.labels[shared + 1 : end + 1])
            positions.append(np.arange(shared, end))
            own = np.arange(total, total + end - shared)
            keys.append(np.concatenate([keys[-1][:shared], own]) if shared else own)
            slots.append(place * width + np.arange(len(tokens.scored)))
            total += end - shared
        self.places = [keys[at] for at in sorted(range(len(keys)), key=lambda at: arranged[at][0])]
        """For each sequence in TRL's order, where its tokens lie."""
        self.pieces: Sequence[Piece] = if_any_media(pieces)
        next_ids = np.concatenate(labels)
        self.input_ids = upload(np.concatenate(ids), device)[None]
        self.position_ids = upload(np.concatenate(positions), device)[None]
        self.shift_labels = upload(next_ids, device)[None]
        self.scored = upload(np.flatnonzero(next_ids != IGNORED), device)
        self.layout = Layout([len(part) for part in ids], keys, device)
        self._slots = upload(np.concatenate(slots), device)
        self._shape = (len(arranged), width)
        self._counts = {place: len(tokens.scored) for place, tokens, _ in arranged}

    def by_sequence(self, values: Tensor) -> list[Tensor]:
        """`values` has an entry for each scored position. Returns those of each sequence, in TRL's order."""
        parts = dict(zip(self._counts, values.split(list(self._counts.values())), strict=True))
        return [parts[place] for place in sorted(parts)]

    def spread(self, values: Tensor) -> Tensor:
        """One value per scored position, as `[sequences, tokens]` in TRL's order, with zeros after a sequence's end."""
        return values.new_zeros(self._shape).flatten().index_copy(0, self._slots, values).view(self._shape)

"""Reads prompts into the cache, packed, by the forward pass that trains."""

from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fa2_recipes.attention.backends import Options
from fa2_recipes.attention.cached import CachedLayout
from fa2_recipes.attention.layout import Layout, upload
from fa2_recipes.batching.packing import Piece, if_any_media
from fa2_recipes.generation.scheduler import Holding
from fa2_recipes.generation.store import Store
from fa2_recipes.ops import delta_recurrence
from fa2_recipes.system import hardware

Read = tuple[Holding, int, int]
"""A request, and the range of its tokens that one pass reads."""

# Attention gathers the keys of each piece's whole past. A pass takes so many of them for each token of its capacity.
_KEYS_PER_TOKEN = 8


def passes(reads: Sequence[tuple[Holding, int]], capacity: int) -> Iterator[list[Read]]:
    """Cuts the reads into passes of up to `capacity` tokens. A read may share an earlier one's keys.

    A pass that ends inside an image takes the rest of it too, since an image's tokens may see its later ones.
    """
    for adapted in (True, False):
        pieces: list[Read] = []
        tokens = keys = 0
        for held, start in (read for read in reads if read[0].request.adapted == adapted):
            while start < held.computed:
                end = start + capacity - tokens
                end = min(
                    held.computed, next((one.stop for one in held.request.media if one.start < end < one.stop), end)
                )
                pieces.append((held, start, end))
                tokens, keys, start = tokens + end - start, keys + end, end
                if tokens >= capacity or keys >= _KEYS_PER_TOKEN * capacity:
                    yield pieces
                    pieces, tokens, keys = [], 0, 0
        if pieces:
            yield pieces


class PromptPass(CachedLayout):
    """The model's input for one pass."""

    is_decoding = False

    def __init__(self, pieces: list[Read], store: Store) -> None:
        device, lengths = hardware.device(), [end - start for _, start, end in pieces]

        def joined(parts: Iterator[Sequence[int] | np.ndarray]) -> Tensor:
            return upload(np.concatenate(list(parts)).astype(np.int64), device)

        self.layout, self.adapted, self._store = self, pieces[0][0].request.adapted, store
        self.input_ids = joined(held.request.ids[start:end] for held, start, end in pieces)[None]
        self.position_ids = joined(np.arange(start, end) for _, start, end in pieces)[None]
        # Nothing reads the last layer's output, so it is computed for one token only.
        self.scored = torch.zeros(1, dtype=torch.long, device=device)
        self._new_slots = joined(held.slots[start:end] for held, start, end in pieces)
        self._seats = joined([held.seat] for held, _, _ in pieces)
        self._offsets = upload(np.cumsum([0, *lengths]), device)
        self._keys = Layout(lengths, [held.slots[:end] for held, _, end in pieces], device, in_cache=True)
        self.see_both_ways = self._keys.see_both_ways
        self.pieces = if_any_media([Piece(held.request.ids, held.request.media, *ends) for held, *ends in pieces])

    def attend(
        self, layer: Hashable, query: Tensor, key_value: Tensor, options: Options, packed: Callable[..., Tensor]
    ) -> Tensor:
        cache = self._store[layer].tensor.index_copy_(0, self._new_slots, key_value)
        return packed(query, cache, self._keys, options)

    def scan(self, layer: int, inputs: Sequence[Tensor]) -> Tensor:
        stored = self._store["tail", layer], self._store["state", layer]
        return delta_recurrence.advance(inputs[0], inputs[1:], self._offsets, self._seats, *stored)

"""One decoding step for a fixed number of requests: the forward pass, the draw, and the move to the next position.

All that a step reads lies in tensors that stay in place, so it can be recorded and replayed without the host.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fa2_recipes.attention.backends import Options
from fa2_recipes.attention.cached import CachedLayout
from fa2_recipes.attention.layout import upload
from fa2_recipes.batching.image_tokens import ImageTokens
from fa2_recipes.generation.requests import Sampling
from fa2_recipes.generation.sampler import draw, require_finite, sample
from fa2_recipes.generation.scheduler import Holding
from fa2_recipes.generation.store import Store
from fa2_recipes.ops import delta_recurrence, paged_attention
from fa2_recipes.ops import draw as draw_kernel
from fa2_recipes.ops.dispatch import by_device
from fa2_recipes.ops.movable import Movable
from fa2_recipes.ops.paged_attention import TILE, Pages
from fa2_recipes.system import hardware

MOST_STEPS = 16
"""The most steps between two looks of the host."""
_FIELDS = 9
_DRAW = by_device(draw_kernel.kernel, draw)


class DecodingStep(CachedLayout):
    """`adapted` is None if the requests differ in it. `images` is given for a model whose positions have three axes."""

    is_decoding = True
    pieces = ()

    def __init__(
        self,
        rows: int,
        adapted: bool | None,
        sampling: Sampling,
        vocabulary: int,
        store: Store,
        images: ImageTokens | None = None,
    ) -> None:
        device = hardware.device()
        self.layout, self._rows, self._sampling, self._store = self, rows, sampling, store
        # One copy from the host fills them all. The padding aligns each, as the kernels are compiled for.
        self._sizes = [rows + rows % 2] * _FIELDS + [max(rows // 2, 1) * TILE, 2, 2]
        self._numbers = torch.zeros(sum(self._sizes), dtype=torch.long, device=device)
        *fields, tiles, address, count = self._numbers.split(self._sizes)
        *fields, rotary = (one[:rows] for one in fields)
        self._tokens, positions, self._last, starts, shared, self._seats, active, flags = fields
        self._pages = Pages(Movable(address, address[:1]), starts, positions, active, shared, tiles.view(-1, TILE))
        self._count, self.adapted = count[:1], flags[:, None] if adapted is None else adapted
        # With three axes, the rotary position after an image lies below the token's place in the cache.
        self._images = images
        self.input_ids, self.position_ids = self._tokens[None], (rotary if images else positions)[None]
        self._offsets = torch.arange(rows + 1, device=device)
        self.scored = self._offsets[:-1]
        self._uniform, self._log_probs = torch.zeros(2, MOST_STEPS, rows, device=device)
        self._drawn = self._numbers.new_zeros(MOST_STEPS, rows)
        self._stops = upload(np.array([-1, *sampling.stops]), device)
        has_penalty = sampling.repetition_penalty != 1
        self._seen = torch.zeros(rows, vocabulary, dtype=torch.bool, device=device) if has_penalty else None

    def load(self, running: list[Holding], users: np.ndarray) -> None:
        """Sets the requests for the next steps. `users` says how many requests hold each slot."""
        device, requests = hardware.device(), [held.request for held in running]
        slots = upload(np.concatenate([held.slots for held in running]), device)
        numbers = np.zeros(sum(self._sizes), np.int64)
        *fields, tiles, address, _ = np.split(numbers, np.cumsum(self._sizes)[:-1])
        tokens, positions, last, starts, shared, seats, active, flags, rotary = (one[: len(running)] for one in fields)
        fields[5][:], tiles[:], address[0] = -1, -1, slots.data_ptr()
        for at, (held, one) in enumerate(zip(running, requests, strict=True)):
            tokens[at], positions[at], last[at] = one.ids[-1], held.computed, held.computed + one.left - 1
            seats[at], active[at], flags[at] = held.seat, 1, one.adapted
        if self._images:
            rotary[:] = positions - [self._images.lag(one.media) for one in requests]
        starts[1:] = np.cumsum([len(held.slots) for held in running[:-1]])
        for tile, (count, members) in zip(tiles.reshape(-1, TILE), _tiles(running, users), strict=False):
            tile[: len(members)], shared[members] = members, count
        self._numbers.copy_(upload(numbers, device))
        self._pages = replace(self._pages, slots=Movable(slots, self._pages.slots.address))
        if self._sampling.temperature:
            uniform = np.stack([one.uniform(MOST_STEPS) for one in requests], axis=1)
            self._uniform[:, : len(running)] = upload(uniform, device)
        if self._seen is not None:
            cells = [at * self._seen.size(1) + np.array(one.ids) for at, one in enumerate(requests)]
            self._seen.zero_().view(-1).index_fill_(0, upload(np.concatenate(cells), device), True)

    def advance(self, logits: Tensor) -> None:
        """Draws from the logits of this step's forward pass. A request that has ended stays as it is."""
        pages, uniform = self._pages, self._uniform.index_select(0, self._count)[0]
        chosen, log_probs = sample(logits, uniform, self._seen, self._sampling, _DRAW)
        self._drawn.index_copy_(0, self._count, torch.where(pages.active > 0, chosen, -1)[None])
        self._log_probs.index_copy_(0, self._count, log_probs[None])
        self._tokens.copy_(chosen)
        pages.active.masked_fill_((chosen[:, None] == self._stops).any(1) | (pages.positions == self._last), 0)
        pages.positions.add_(pages.active)
        if self._images:
            self.position_ids.add_(pages.active)
        self._count.add_(1)
        if self._store.shape.per_request:
            self._seats.masked_fill_(pages.active == 0, -1)
        if self._seen is not None:
            self._seen.scatter_(1, chosen[:, None], True)
        # A new one forgets what the reference has derived from the positions.
        self._pages = replace(pages)

    def unload(self, running: list[Holding], steps: int) -> None:
        """Waits for the steps, and gives each request its new tokens."""
        drawn, log_probs = (values[:steps, : len(running)].T.cpu().numpy() for values in (self._drawn, self._log_probs))
        require_finite(log_probs[drawn >= 0])
        for held, tokens, values in zip(running, drawn, log_probs, strict=True):
            held.request.add(tokens[tokens >= 0].tolist(), values[tokens >= 0].tolist(), self._sampling.stops)

    def attend(
        self, layer: Hashable, query: Tensor, key_value: Tensor, options: Options, packed: Callable[..., Tensor]
    ) -> Tensor:
        assert options.scale is not None
        numbers = options.scale, options.window, options.softcap, options.sinks
        return paged_attention.attend(query, key_value, self._store[layer], self._pages, *numbers)

    def scan(self, layer: int, inputs: Sequence[Tensor]) -> Tensor:
        stored = self._store["tail", layer], self._store["state", layer]
        return delta_recurrence.advance(inputs[0], inputs[1:], self._offsets, self._seats, *stored)


def _tiles(running: list[Holding], users: np.ndarray) -> list[tuple[int, list[int]]]:
    """The places of requests that hold the same first slots, after the number of those slots."""
    alike = defaultdict(list)
    for at, held in enumerate(running):
        if count := int(np.count_nonzero(users[held.slots[: held.computed]] > 1)):
            alike[count, held.slots[count - 1]].append(at)
    tiles = ((count, some[at : at + TILE]) for (count, _), some in alike.items() for at in range(0, len(some), TILE))
    return [(count, members) for count, members in tiles if len(members) > 1]

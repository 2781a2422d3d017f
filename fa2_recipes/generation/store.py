"""The cache's tensors. They exist only while the engine runs, and recorded graphs find them by their addresses."""

from collections.abc import Hashable

import numpy as np
import torch

from fa2_recipes.attention.layout import upload
from fa2_recipes.execution.cache_shape import CacheShape
from fa2_recipes.ops.movable import Movable
from fa2_recipes.system import hardware


class Store:
    def __init__(self, shape: CacheShape) -> None:
        self.shape, self._tensors = shape, dict[Hashable, Movable]()
        self._addresses = torch.zeros(
            len(shape.per_token | shape.per_request), 2, dtype=torch.long, device=hardware.device()
        )

    def __getitem__(self, name: Hashable) -> Movable:
        return self._tensors[name]

    def allocate(self, slots: int, seats: int) -> None:
        kinds = ((slots, self.shape.per_token), (seats, self.shape.per_request))
        entries = ((name, (count, *shape), dtype) for count, some in kinds for name, (shape, dtype) in some.items())
        # Each address is aligned like the others, so that all layers take one compiled kernel.
        for (name, shape, dtype), address in zip(entries, self._addresses, strict=True):
            self._tensors[name] = Movable(address.new_empty(shape, dtype=dtype), address[:1])
        found = np.array([[one.tensor.data_ptr(), 0] for one in self._tensors.values()])
        self._addresses.copy_(upload(found, hardware.device()))

    def free(self) -> None:
        self._tensors.clear()

    def clear_states(self, seats: list[int]) -> None:
        if seats and self.shape.per_request:
            index = upload(np.array(seats), hardware.device())
            for name in self.shape.per_request:
                self[name].tensor.index_fill_(0, index, 0)

    def copy_states(self, pairs: list[tuple[int, int]]) -> None:
        """As if one pair after another, from its first seat to its second."""
        origins: dict[int, int] = {}
        for source, target in pairs:
            origins[target] = origins.get(source, source)
        if origins:
            targets, sources = upload(np.array([list(origins), list(origins.values())]), hardware.device())
            for name in self.shape.per_request:
                self[name].tensor.index_copy_(0, targets, self[name].tensor.index_select(0, sources))

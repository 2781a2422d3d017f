"""Keeps a layer's weights in the buffers that its products read."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fa2_recipes.fused.projection import Projection
from fa2_recipes.fused.stack import StackProjection
from fa2_recipes.ops import cell_copy

Group = Sequence[Projection | StackProjection]
"""What is loaded at once: the linear layers of a decoder layer, or one stack of its experts."""


def sizes(groups: Sequence[Group]) -> list[int]:
    """The values in each buffer of a slot in which `groups` take turns."""
    return [max(math.prod(one.buffer_shape) for one in sharing) for sharing in zip(*groups, strict=True)]


def loaders(groups: Sequence[Group], dtype: torch.dtype, device: torch.device) -> list["Loader"]:
    """One for each of `groups`, with a new slot in which they take turns."""
    slot = Slot([torch.zeros(size, dtype=dtype, device=device) for size in sizes(groups)], _layout(groups[0]))
    return [Loader(group, slot) for group in groups]


def _layout(group: Group) -> list[tuple[int, ...]]:
    return [(*projection.buffer_shape, *projection.ranks) for projection in group]


@dataclass
class Slot:
    """A flat buffer for each projection of a group."""

    buffers: list[Tensor]
    layout: list[tuple[int, ...]]
    """The shapes and the LoRA ranks last written to the buffers. Their adapter cells are zeroed when these change."""
    frozen: object = None
    trained: object = None
    """The marks of the loaders whose frozen and trained weights the buffers hold now."""


class Loader:
    """Fills a slot for one group in two launches. One for each matrix would take a slow host longer than the GPU."""

    def __init__(self, projections: Group, slot: Slot) -> None:
        # A slot that pointed back at its loader would hold its memory until the garbage is collected.
        self.slot, self._mark = slot, object()
        self._projections, self._layout = projections, _layout(projections)
        self._first_base = projections[0].members[0].base
        self._bound_to: Tensor | None = None
        for projection, buffer in zip(projections, slot.buffers, strict=True):
            projection.use(buffer[: math.prod(projection.buffer_shape)].view(projection.buffer_shape))

    def load(self, *, refresh: bool, frozen: bool = True) -> None:
        """With `refresh`, the trained weights are written again even if the slot has them: they may have changed.

        Without `frozen`, only the trained weights are written.
        """
        slot = self.slot
        if self._bound_to is not self._first_base.weight:
            self._bind()
        if frozen and slot.frozen is not self._mark:
            slot.frozen = None
            for write in self._write_frozen:
                write()
            for projection in self._projections:
                projection.loaded()
            slot.frozen = self._mark
        if refresh or slot.trained is not self._mark:
            slot.trained = None
            if slot.layout != self._layout:
                for projection in self._projections:
                    projection.clear_adapter()
                slot.layout = self._layout
            self._write_trained()
            slot.trained = self._mark
        if refresh:
            for projection in self._projections:
                projection.refresh()

    def _bind(self) -> None:
        """Prepares the launches. Not in the constructor: under FSDP the weights are whole only while the layer runs."""
        frozen: dict[Callable[..., Any], list[tuple[object, Tensor]]] = defaultdict(list)
        trained = []
        for projection in self._projections:
            bases = [member.base for member in projection.members]
            for base, cell in zip(bases, projection.base_cells, strict=True):
                if base.weight.requires_grad:
                    trained.append((cell, base.weight))
                else:
                    frozen[projection.writer_of(base)].append((base, cell))
            trained += zip(projection.adapter_cells, (half.weight for half in projection.halves), strict=True)
            biases = zip(projection.bias_cells, (base.bias for base in bases), strict=False)
            trained += [(cell, bias) for cell, bias in biases if bias is not None]
        self._write_frozen: list[Callable[[], object]] = [
            writer([base for base, _ in pairs], [cell for _, cell in pairs]) for writer, pairs in frozen.items()
        ]
        self._write_trained = cell_copy.writer([cell for cell, _ in trained], [weight for _, weight in trained])
        self._bound_to = self._first_base.weight

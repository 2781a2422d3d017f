"""Keeps a layer's weights in the buffers that its products read."""

from dataclasses import dataclass

from torch import Tensor

from fa2_recipes.fused.projection import Projection
from fa2_recipes.ops import cells, nf4


@dataclass
class Slot:
    """A buffer for each projection of a layer, and whose weights they hold now."""

    buffers: list[Tensor]
    ranks: list[list[int]]
    """Say which cells an adapter has written. The others are zero."""
    frozen: object = None
    adapter: object = None


class Loader:
    """Fills a slot for one layer in two launches. One for each matrix would take a slow host longer than the GPU."""

    def __init__(self, projections: list[Projection], slot: Slot) -> None:
        # A slot that pointed back at its loader would hold its memory until the garbage is collected.
        self._slot, self._mark = slot, object()
        self._projections, self._ranks = projections, [projection.ranks for projection in projections]
        self._plain, quantized = [], []
        for projection, buffer in zip(projections, slot.buffers, strict=True):
            projection.use(buffer)
            for base, cell in zip(projection.bases, projection.frozen_cells, strict=True):
                if (state := getattr(base.weight, "quant_state", None)) is None:
                    self._plain.append((cell, base.weight))
                else:
                    quantized.append((base.weight.data, state, cell))
        self._dequantize = nf4.dequantizer(quantized)
        self._write_adapter = cells.writer(
            [cell for projection in projections for cell in projection.adapter_cells],
            [weight for projection in projections for weight in projection.weights],
        )

    def load_frozen(self) -> None:
        if self._slot.frozen is not self._mark:
            self._slot.frozen = None
            self._dequantize()
            for cell, weight in self._plain:
                cell.copy_(weight)
            self._slot.frozen = self._mark

    def load(self, *, adapter_changed: bool) -> None:
        self.load_frozen()
        if adapter_changed or self._slot.adapter is not self._mark:
            self._slot.adapter = None
            if self._slot.ranks != self._ranks:
                for projection in self._projections:
                    projection.clear_adapter()
                self._slot.ranks = self._ranks
            self._write_adapter()
            self._slot.adapter = self._mark

"""The blocks of one decoder layer."""

import itertools
import math
from typing import Any

import torch

from fa2_recipes.fused.attention import AttentionBlock
from fa2_recipes.fused.block import Block
from fa2_recipes.fused.buffers import Loader, Slot
from fa2_recipes.fused.coverage import Found
from fa2_recipes.fused.delta import DeltaNetBlock
from fa2_recipes.fused.dora import DoraProjection
from fa2_recipes.fused.experts import ExpertsBlock
from fa2_recipes.fused.layer_input import LayerInputBlock
from fa2_recipes.fused.linear import Linear
from fa2_recipes.fused.mlp import MlpBlock
from fa2_recipes.fused.projection import Projection
from fa2_recipes.fused.sizes import Sizes, Units
from fa2_recipes.fused.stock import StockPart
from fa2_recipes.models.families.description import Attention, DeltaNet, Experts, Family, LayerInput, Mlp, config_of

_BLOCKS: dict[type, type[Block]] = {
    Attention: AttentionBlock,
    DeltaNet: DeltaNetBlock,
    Mlp: MlpBlock,
    LayerInput: LayerInputBlock,
}


class Layer:
    def __init__(
        self, module: Any, index: int, family: Family, found: list[Found], spare: int, dtype: torch.dtype
    ) -> None:
        self.parts: list[Block | ExpertsBlock | StockPart] = []
        self.projections: list[Projection] = []
        config = config_of(module)
        for one in found:
            if one.obstacle is None and isinstance(one.part, Experts):
                self.parts.append(ExpertsBlock(module, index, family, one.part, dtype))
            elif one.obstacle is None:
                first, last = (self._projection(group, index, spare, dtype) for group in (one.inputs, one.output))
                self.parts.append(_BLOCKS[type(one.part)](module, index, family, one.part, first, last))
            elif one.part.module:
                self.parts.append(StockPart(module, index, one.part, config))
        self.blocks = [part for part in self.parts if isinstance(part, Block)]
        for before, block in itertools.pairwise(self.parts):
            if isinstance(before, Block) and isinstance(block, Block):
                block.follows = before.adds_residual
        self._loading = [part for part in self.parts if not isinstance(part, StockPart)]
        for part in self._loading[:1]:
            part.leads = True
        self.buffered = [projection for part in self._loading for projection in (part.first, part.last)]
        """`projections`, and those of experts."""
        # Stock code would add the scored tokens' results to all tokens' residuals, or to all tokens' own inputs.
        self.can_narrow = len(found) == len(self.blocks) == 2 and all(block.adds_residual for block in self.blocks)
        self.shape = tuple((projection.buffer_shape, *projection.widths) for projection in self.buffered)
        self.buffer_bytes = sum(math.prod(projection.buffer_shape) for projection in self.buffered) * dtype.itemsize

    def new_slot(self, device: torch.device) -> Slot:
        buffers = [torch.zeros(one.buffer_shape, dtype=one.dtype, device=device) for one in self.buffered]
        return Slot(buffers, [projection.ranks for projection in self.buffered])

    def use(self, slot: Slot) -> None:
        if self._loading:
            loader = Loader(self.buffered, slot)
            for part in self._loading:
                part.loader = loader

    def sizes(self, units: Units) -> Sizes:
        return Sizes.of_layer([part.sizes(units) for part in self.parts])

    def _projection(self, members: list[Linear], index: int, spare: int, dtype: torch.dtype) -> Projection:
        kind = DoraProjection if any(member.magnitude is not None for member in members) else Projection
        self.projections.append(kind(members, spare, dtype, number=16 * index + len(self.projections)))
        return self.projections[-1]

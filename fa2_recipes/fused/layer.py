"""The blocks of one decoder layer."""

import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from fa2_recipes.fused.attention import AttentionBlock
from fa2_recipes.fused.block import Block
from fa2_recipes.fused.buffers import Group
from fa2_recipes.fused.coverage import Found
from fa2_recipes.fused.delta_block import DeltaNetBlock
from fa2_recipes.fused.dora import DoraProjection
from fa2_recipes.fused.experts_block import ExpertsBlock
from fa2_recipes.fused.fp8_mlp import Fp8MlpBlock
from fa2_recipes.fused.fp8_projection import Fp8Projection
from fa2_recipes.fused.layer_input import LayerInputBlock
from fa2_recipes.fused.linear import Linear
from fa2_recipes.fused.projection import Projection
from fa2_recipes.fused.sizes import Sizes, Units
from fa2_recipes.fused.stock import StockPart
from fa2_recipes.fused.tiling import TilingMlpBlock
from fa2_recipes.models.families.description import Attention, DeltaNet, Experts, Family, LayerInput, Mlp, config_of

_BLOCKS: dict[type, type[Block]] = {
    Attention: AttentionBlock,
    DeltaNet: DeltaNetBlock,
    Mlp: TilingMlpBlock,
    LayerInput: LayerInputBlock,
}


class Layer:
    def __init__(
        self, module: Any, index: int, family: Family, found: list[Found], spare: int, dtype: torch.dtype, fp8: bool
    ) -> None:
        self._usual = Fp8Projection if fp8 else Projection
        blocks = _BLOCKS | {Mlp: Fp8MlpBlock} if fp8 else _BLOCKS
        self.parts: list[Block | ExpertsBlock | StockPart] = []
        self.projections: list[Projection] = []
        config = config_of(module)
        for one in found:
            if one.obstacle is None and isinstance(one.part, Experts):
                self.parts.append(ExpertsBlock(module, index, family, one.part, dtype))
            elif one.obstacle is None:
                first, last = (self._projection(group, index, spare, dtype) for group in (one.inputs, one.output))
                self.parts.append(blocks[type(one.part)](module, index, family, one.part, first, last))
            elif one.part.module:
                self.parts.append(StockPart(module, index, one.part, config))
        self.blocks = [part for part in self.parts if isinstance(part, Block)]
        for before, block in itertools.pairwise(self.parts):
            if isinstance(before, Block) and isinstance(block, Block):
                block.follows = before.adds_residual
        for block in self.blocks[:1]:
            block.leads = True
        # Stock code would add the scored tokens' results to all tokens' residuals, or to all tokens' own inputs.
        self.can_narrow = len(found) == len(self.blocks) == 2 and all(block.adds_residual for block in self.blocks)
        self.stacks = [one for part in self.parts if isinstance(part, ExpertsBlock) for one in (part.first, part.last)]

    def groups(self) -> Iterator[tuple[Hashable, Group, list[Any]]]:
        """Each group of weights, after the key of those that it can take turns with, and before those who load it."""
        if self.blocks:
            yield tuple((one.inputs, *one.widths) for one in self.projections), self.projections, self.blocks
        # A stack is most of a layer, so even the two of one layer take turns.
        for stack in self.stacks:
            yield "experts", [stack], [stack]

    def sizes(self, units: Units) -> Sizes:
        return Sizes.of_layer([part.sizes(units) for part in self.parts])

    def _projection(self, members: list[Linear], index: int, spare: int, dtype: torch.dtype) -> Projection:
        kind = DoraProjection if any(member.magnitude is not None for member in members) else self._usual
        self.projections.append(kind(members, spare, dtype, number=16 * index + len(self.projections)))
        return self.projections[-1]

"""The MLP with its norms, in tiles along the sequence, for a row whose activations would not fit at once."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fa2_recipes.fused.block import Call
from fa2_recipes.fused.mlp import MlpBlock
from fa2_recipes.fused.projection import Grads
from fa2_recipes.fused.sizes import Sizes, Units


class TilingMlpBlock(MlpBlock):
    """Where the context asks for tiles, each is a call of its own, which its backward pass computes again."""

    def forward(self, x: Tensor, call: Call, keep: bool, finish: bool = True, overwrite: bool = False) -> Any:
        context = call.context
        if context.tiles == 1:
            return super().forward(x, call, keep, finish, overwrite)
        y = torch.empty_like(x, dtype=x.dtype if self.adds_residual or self.norm_after else context.dtype)
        call.inner = []
        for number, (rows, target) in enumerate(zip(x.chunk(context.tiles, 1), y.chunk(context.tiles, 1), strict=True)):
            # A mask follows a row's place in its tile, so each tile needs a seed of its own.
            seed = None if context.seed is None else context.seed + number * 7919
            call.inner.append(tile := self.new_call(replace(context, tiles=1, seed=seed)))
            target.copy_(super().forward(rows, tile, keep=False, overwrite=overwrite))
        return y

    def backward(self, dy: Tensor, d_second: Any, call: Call, needs_dx: bool, grads: Grads) -> tuple[Any, Any]:
        context = call.context
        if context.tiles == 1:
            return super().backward(dy, d_second, call, needs_dx, grads)
        # The block before may have to compute the input again, with this layer's weights.
        self.loader.load(refresh=False)
        x, tiles = call.input(), call.inner
        call.x = call.inner = None
        dx = context.new_grad(x[0])[None]
        for rows, d_rows, target in zip(*(one.chunk(context.tiles, 1) for one in (x, dy, dx)), strict=True):
            tile, found = tiles.pop(0), Grads()
            tile.x = rows
            d_tile = super().backward(d_rows, None, tile, needs_dx, found)[0]
            if needs_dx:
                target.copy_(d_tile)
            for weight, grad in found.items():
                grads[weight] = grads[weight].add_(grad) if weight in grads else grad
        return dx if needs_dx else None, None

    def sizes(self, units: Units) -> Sizes:
        whole = super().sizes(units)
        if units.tiles == 1:
            return whole
        x = units.stream * self.first.inputs
        working = 2 * x + (whole.kept + whole.working) / units.tiles
        return replace(whole, kept=x + units.value * self.first.spare, working=working)

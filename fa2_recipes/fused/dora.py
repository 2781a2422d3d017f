"""DoRA: a projection whose outputs are scaled to a trained magnitude.

    y = g * z + bias,   with z = x (W + s B A)'   and   g = magnitude / |W + s B A| for each output

As in PEFT, the norm gets no gradient. Under dropout, z takes the dropped input d, and (x - d) W' is added to y.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fa2_recipes.fused.linear import Linear
from fa2_recipes.fused.projection import Grads, Memo, Projection, Wide
from fa2_recipes.ops import lora_dropout
from fa2_recipes.ops.tiles import product


class DoraProjection(Projection):
    keeps_output = True

    def __init__(self, members: list[Linear], spare: int, dtype: torch.dtype, number: int) -> None:
        super().__init__(members, spare, dtype, number)
        self.trainable += [(member.magnitude, "weight") for member in self.adapted]
        self._base_squares: Tensor | None = None

    def refresh(self) -> None:
        # |W + s B A|^2 is expanded, so that no matrix of W's size is made.
        if self._base_squares is None:
            self._base_squares = torch.linalg.vector_norm(self._base, dim=1, dtype=torch.float32).square()
        b = self.scale * self.b.float()
        change = torch.addmm(product(self._base, self._a_t), b, product(self._a_t.T, self._a_t), beta=2)
        self._norm = (self._base_squares + (b * change).sum(1)).sqrt()
        magnitudes = [
            member.magnitude.weight if member.rank else self._norm[columns]
            for member, columns in zip(self.members, self.columns, strict=True)
        ]
        # In place, because a recorded decoding step reads it.
        self._gain = torch.div(torch.cat(magnitudes), self._norm, out=getattr(self, "_gain", None))

    def forward(self, x: Wide, memo: Memo, out: Tensor | None = None) -> Tensor:
        z = torch.mm(x.whole, self._forward_weight)
        # z of the dropped input is z less this, and y has it added back.
        rests = [
            (columns, (x.values - dropped) @ self._base_t[:, columns]) for columns, dropped in self._dropped(x, memo)
        ]
        for columns, rest in rests:
            z[:, columns] -= rest
        out = torch.empty_like(z) if out is None else out
        if self.bias is None:
            torch.mul(z, self._gain, out=out)
        else:
            torch.addcmul(self.bias, z, self._gain, out=out)
        for columns, rest in rests:
            out[:, columns] += rest
        memo.unscaled = z if memo.keep else None
        return out

    def add_to(self, residual: Tensor, x: Wide, memo: Memo, out: Tensor) -> None:
        out += self.forward(x, memo)

    def backward(self, dy: Wide, memo: Memo, needed: bool = True) -> Any:
        dz = memo.d_unscaled = Wide.empty(dy.values, len(dy.values), self.outputs, self.spare, self.dtype)
        torch.mul(dy.values, self._gain, out=dz.values)
        dx = super().backward(dz, memo, needed)
        if needed and memo.masks:
            for adapter, columns in enumerate(self._adapted_columns()):
                d_rest = torch.mul(dy.values[:, columns], 1 - self._gain[columns]).to(self.dtype) @ self._base[columns]
                dx += d_rest
                lora_dropout.drop(d_rest, memo.masks, adapter, d_rest)
                dx -= d_rest
        return dx

    def add_grads(self, grads: Grads, dy: Wide, x: Tensor, x_low: Any, memo: Memo) -> None:
        super().add_grads(grads, memo.d_unscaled, x, x_low, memo)
        d_magnitude = memo.unscaled.mul_(dy.values).sum(0, dtype=torch.float32) / self._norm
        memo.unscaled = memo.d_unscaled = None
        for member, columns in zip(self.adapted, self._adapted_columns(), strict=True):
            grads[member.magnitude.weight] = d_magnitude[columns]

    def _adapted_columns(self) -> list[slice]:
        return [columns for columns, rank in zip(self.columns, self.ranks, strict=True) if rank]

    def _dropped(self, x: Wide, memo: Memo) -> Iterator[tuple[slice, Tensor]]:
        """Under dropout: each adapter's outputs, and the input as that adapter sees it."""
        if memo.masks:
            dropped = torch.empty_like(x.values)
            for adapter, columns in enumerate(self._adapted_columns()):
                lora_dropout.drop(x.values, memo.masks, adapter, dropped)
                yield columns, dropped

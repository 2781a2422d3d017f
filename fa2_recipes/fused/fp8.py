"""A projection whose frozen product runs in FP8. LoRA's products stay in the compute dtype.

The weight is held as `W = w Q`, with FP8 values Q and a scale w for each output. `round` gives each token a scale too:

    y = round(x) Q' w + (s x A') B'        dx = round(dy w) Q + (s dy B) A

So both passes use the same rounded weight. Q and its transpose together take the room of a 16-bit weight.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa2_recipes.fused.frozen import EightBit, Frozen, form_of
from fa2_recipes.fused.projection import Memo, Projection, Wide
from fa2_recipes.ops import fp8, lora_dropout, lora_output, tiles, transpose


class _Cell(NamedTuple):
    """Where one layer's weight lies in the buffer, as bytes."""

    values: Tensor
    transposed: Tensor
    scales: Tensor
    dtype: torch.dtype


class _Rounded(Frozen):
    """A weight of any stored form, on its way into a `_Cell`."""

    @staticmethod
    def writer(layers: list[Any], cells: list[Any]) -> Callable[[], object]:
        return partial(_write, layers, cells)


def _write(layers: list[Any], cells: list[_Cell]) -> None:
    for layer, cell in zip(layers, cells, strict=True):
        if EightBit.holds(layer):
            cell.values.copy_(layer.weight)
            cell.scales.copy_(layer.scales)
        else:
            dense = cell.values.new_empty(cell.values.shape, dtype=cell.dtype)
            form_of(layer).writer([layer], [dense])()
            fp8.fill(dense, None, cell.values.view(fp8.E4M3), cell.scales)
            del dense
        transpose.copy(cell.values, cell.transposed)


class Fp8Projection(Projection):
    @property
    def buffer_shape(self) -> tuple[int, ...]:
        return (sum(self._lengths),)

    @property
    def working(self) -> int:
        # An operand in 8 bits, and the product before it is completed.
        return self.inputs + self.outputs * self.dtype.itemsize

    @staticmethod
    def form_of(layer: Any) -> type[Frozen]:
        return _Rounded

    def use(self, buffer: Tensor) -> None:
        a, b, scales, weights = buffer.split(self._lengths)
        self._use_adapter(a.view(self.spare, self.inputs), b.view(self.outputs, self.spare))
        values, transposed = weights.view(torch.uint8).chunk(2)
        values, transposed = values.view(self.outputs, self.inputs), transposed.view(self.inputs, self.outputs)
        self._scales = scales.view(torch.float32)
        self.base_cells = [_Cell(values[at], transposed[:, at], self._scales[at], self.dtype) for at in self.columns]
        # The hardware takes a weight only in column-major order.
        self._forward_operands = values.view(fp8.E4M3).T, self._scales[None]
        self._backward_operands = transposed.view(fp8.E4M3).T, self._scales.new_ones(1, self.inputs)
        self._inner = -(-self.rank // tiles.RANK) * tiles.RANK

    def forward(self, x: Wide, memo: Memo, out: Tensor | None = None) -> Tensor:
        return self._forward(x, None, out)

    def add_to(self, residual: Tensor, x: Wide, memo: Memo) -> None:
        self._forward(x, residual, residual)

    def input_grad(self, dy: Wide, memo: Memo) -> Tensor:
        dx = self._product(dy.values, self._scales, *self._backward_operands)
        if memo.masks:
            lora_dropout.add_input_grad(dy.low[:, : self.rank], self._a, memo.masks, dx)
        elif self.rank:
            dx.addmm_(dy.low, self._a_t.T)
        return dx

    @property
    def _lengths(self) -> list[int]:
        """Those of A, B, the scales and the weights, in values of the buffer."""
        in_bytes = (4 * self.outputs, 2 * self.outputs * self.inputs)
        return [self.spare * self.inputs, self.outputs * self.spare, *(n // self.dtype.itemsize for n in in_bytes)]

    def _forward(self, x: Wide, residual: Tensor | None, out: Tensor | None) -> Tensor:
        product = self._product(x.values, None, *self._forward_operands)
        low = x.low[:, : self._inner] if self.rank and x.low is not None else None
        if low is None and self._bias is None and out is None:
            return product
        out = product if out is None else out
        lora_output.add(product, low, self.b[:, : self._inner], self._bias, residual, out)
        return out

    def _product(self, rows: Tensor, factors: Tensor | None, weight: Tensor, weight_scales: Tensor) -> Tensor:
        values, scales = fp8.rounded(rows, factors)
        return torch._scaled_mm(values, weight, scales[:, None], weight_scales, out_dtype=self.dtype)

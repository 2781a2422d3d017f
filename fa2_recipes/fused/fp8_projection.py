"""A projection whose frozen product runs in FP8. LoRA's products stay in the compute dtype.

The weight is held as `W = w Q`, with FP8 values Q and a scale w for each output. `round` gives each token a scale too:

    y = round(x) Q' w + (s x A') B'        dx = round(dy w) Q + (s dy B) A

So both passes use the same rounded weight. Q and its transpose together take the room of a 16-bit weight.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fa2_recipes.fused.frozen import form_of
from fa2_recipes.fused.projection import Memo, Projection, Wide
from fa2_recipes.ops import fp8, lora_dropout, lora_output, tiles, transpose
from fa2_recipes.ops.fp8 import Rounded


class Fp8Projection(Projection):
    adds_in_place = False
    sums_fast = True
    """Whether the products take the GPU's fast accumulation, which makes a sum of like-signed terms too small."""
    scales_by_power = False
    """Whether an input that is rounded here gets a power of two as its scale."""

    @property
    def buffer_shape(self) -> tuple[int, ...]:
        return (sum(self._lengths),)

    @property
    def working(self) -> int:
        # An operand in 8 bits, and the product before it is completed.
        return self.inputs + self.outputs * self.dtype.itemsize

    @staticmethod
    def writer_of(layer: Any) -> Callable[..., Callable[[], object]]:
        return form_of(layer).fp8_writer

    def use(self, buffer: Tensor) -> None:
        a, b, weights = buffer.split(self._lengths)
        self._use_adapter(a.view(self.spare, self.inputs), b.view(self.outputs, self.spare))
        values, transposed = weights.view(torch.uint8).chunk(2)
        self._bytes = values.view(self.outputs, self.inputs), transposed.view(self.inputs, self.outputs)
        values, transposed = (one.view(fp8.E4M3) for one in self._bytes)
        self.scales = buffer.new_empty(self.outputs, dtype=torch.float32)
        self.base_cells = [Rounded(values[at], self.scales[at]) for at in self.columns]
        # The hardware takes a weight only in column-major order.
        self._forward_operands = values.T, self.scales[None]
        self._backward_operands = transposed.T, self.scales.new_ones(1, self.inputs)
        self._inner = -(-self.rank // tiles.RANK) * tiles.RANK

    def loaded(self) -> None:
        self._has_transpose = False

    def room_to_round(self, x: Tensor, memo: Memo) -> Rounded:
        memo.rounded = Rounded.empty_like(x)
        return memo.rounded

    def forward(self, x: Wide, memo: Memo, out: Tensor | None = None) -> Tensor:
        return self._forward(x, memo, None, out)

    def add_to(self, residual: Tensor, x: Wide, memo: Memo, out: Tensor) -> None:
        self._forward(x, memo, residual, out)

    def frozen_forward(self, x: Wide, memo: Memo, out: Tensor | None = None) -> Tensor:
        """The product with the frozen weight alone."""
        rows, memo.rounded = memo.rounded or fp8.rounded(x.values, by_power=self.scales_by_power), None
        return self._product(rows, *self._forward_operands, out)

    def input_grad(self, dy: Wide, memo: Memo) -> Tensor:
        return self.with_adapter_grad(self.frozen_backward(self.rounded_grad(dy)), dy, memo)

    def rounded_grad(self, dy: Wide) -> Rounded:
        return fp8.rounded(dy.values, self.scales)

    def frozen_backward(self, rounded_grad: Rounded) -> Tensor:
        """The input's gradient through the frozen weight alone."""
        if not self._has_transpose:
            transpose.copy(*self._bytes)
            self._has_transpose = True
        return self._product(rounded_grad, *self._backward_operands)

    def with_adapter_grad(self, dx: Tensor, dy: Wide, memo: Memo) -> Tensor:
        """Adds the input's gradient through the adapter to `dx`."""
        if memo.masks:
            lora_dropout.add_input_grad(dy.low[:, : self.rank], self.a, memo.masks, dx)
        elif self.rank:
            lora_output.add(dx, dy.low[:, : self._inner], self._a_t[:, : self._inner], None, None, dx)
        return dx

    @property
    def _lengths(self) -> list[int]:
        """Those of A, B and the weights, in values of the buffer."""
        weights = 2 * self.outputs * self.inputs // self.dtype.itemsize
        return [self.spare * self.inputs, self.outputs * self.spare, weights]

    def _forward(self, x: Wide, memo: Memo, residual: Tensor | None, out: Tensor | None) -> Tensor:
        low = x.low[:, : self._inner] if self.rank and x.low is not None else None
        if low is None and self.bias is None and residual is None and (out is None or out.is_contiguous()):
            return self.frozen_forward(x, memo, out)
        product = self.frozen_forward(x, memo)
        out = product if out is None else out
        lora_output.add(product, low, self.b[:, : self._inner], self.bias, residual, out)
        return out

    def _product(self, rows: Rounded, weight: Tensor, weight_scales: Tensor, out: Tensor | None = None) -> Tensor:
        scales = rows.scales[:, None], weight_scales
        return torch._scaled_mm(
            rows.values, weight, *scales, out_dtype=self.dtype, use_fast_accum=self.sums_fast, out=out
        )

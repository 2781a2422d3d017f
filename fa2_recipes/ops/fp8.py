"""Rounds each row of a matrix to FP8 with a scale of its own: `x * factors` is about `values * scales[:, None]`.

A row's largest value becomes FP8's largest, so the outlier that often dominates it stays exact. With `by_power`, the
scale is the next power of two, as in the kernels that must round a block before they know its row's scale.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops.dispatch import by_device

E4M3 = torch.float8_e4m3fn
_LARGEST = tl.constexpr(448.0)
# A row of zeros needs a scale too.
_LEAST = tl.constexpr(1e-30)
# The bits of an fp32 number.
_MANTISSA, _EXPONENT = tl.constexpr(0x7FFFFF), tl.constexpr(0x7F800000)


class Rounded(NamedTuple):
    """Contiguous FP8 values, and an fp32 scale for each row."""

    values: Tensor
    scales: Tensor

    @staticmethod
    def empty_like(x: Tensor) -> "Rounded":
        return Rounded(x.new_empty(x.shape, dtype=E4M3), x.new_empty(len(x), dtype=torch.float32))


def reference(x: Tensor, factors: Tensor | None, out: Rounded, by_power: bool = False) -> None:
    x = x.float() if factors is None else x * factors
    torch.div(x.abs().amax(1).clamp(min=_LEAST.value), _LARGEST.value, out=out.scales)
    if by_power:
        out.scales.view(torch.int32).add_(_MANTISSA.value).bitwise_and_(_EXPONENT.value)
    out.values.copy_(x / out.scales[:, None])


def kernel(x: Tensor, factors: Tensor | None, out: Rounded, by_power: bool = False) -> None:
    tile = _tile(x.size(1))
    _round[(-(-len(x) // tile["ROWS"]),)](
        x, x.stride(0), factors, *out, len(x), WIDTH=x.size(1), BY_POWER=by_power, **tile
    )


def _tile(width: int) -> dict[str, int]:
    """The rows of a program share one reading of the factors. Two wide rows would leave the cache between the loops."""
    rows = 2 if width <= 8192 else 1
    block = min(triton.next_power_of_2(width), 4096 // rows)
    return {"ROWS": rows, "BLOCK": block, "num_warps": max(rows * block // 512, 1)}


@triton.jit
def scale_for(largest, BY_POWER: tl.constexpr = False):  # type: ignore[no-untyped-def]
    """The scale of a row whose largest magnitude is `largest`."""
    scale = tl.maximum(largest, _LEAST) / _LARGEST
    if BY_POWER:
        scale = ((scale.to(tl.int32, bitcast=True) + _MANTISSA) & _EXPONENT).to(tl.float32, bitcast=True)
    return scale


@triton.jit(do_not_specialize=["rows"])
def _round(  # type: ignore[no-untyped-def]
    x, stride, factors, out, scales, rows,
    WIDTH: tl.constexpr, BY_POWER: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    x += row * stride
    largest = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        largest = tl.maximum(largest, tl.abs(_read(x, factors, row < rows, column, WIDTH)))
    scale = scale_for(tl.max(largest, 1), BY_POWER)[:, None]
    tl.store(scales + row, scale, mask=row < rows)
    # Backwards, because the last columns are likeliest to be cached.
    for start in range(0, WIDTH, BLOCK):
        column = (WIDTH - 1) // BLOCK * BLOCK - start + tl.arange(0, BLOCK)[None, :]
        values = _read(x, factors, row < rows, column, WIDTH) * (1 / scale)
        tl.store(out + row * WIDTH + column, values.to(out.dtype.element_ty), mask=(row < rows) & (column < WIDTH))


@triton.jit
def _read(starts, factors, exists, column, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    values = tl.load(starts + column, mask=exists & (column < WIDTH), other=0).to(tl.float32)
    if factors is not None:
        values *= tl.load(factors + column, mask=column < WIDTH, other=0)
    return values


fill = by_device(kernel, reference)


def rounded(x: Tensor, factors: Tensor | None = None, by_power: bool = False) -> Rounded:
    out = Rounded.empty_like(x)
    fill(x, factors, out, by_power)
    return out

"""Rounds each row of a matrix to FP8 with a scale of its own: `x * factors` is about `values * scales[:, None]`."""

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


class Rounded(NamedTuple):
    """Contiguous FP8 values, and an fp32 scale for each row."""

    values: Tensor
    scales: Tensor

    @staticmethod
    def empty_like(x: Tensor) -> "Rounded":
        return Rounded(x.new_empty(x.shape, dtype=E4M3), x.new_empty(len(x), dtype=torch.float32))


def reference(x: Tensor, factors: Tensor | None, out: Rounded) -> None:
    x = x.float() if factors is None else x * factors
    torch.div(x.abs().amax(1).clamp(min=_LEAST.value), _LARGEST.value, out=out.scales)
    out.values.copy_(x / out.scales[:, None])


def kernel(x: Tensor, factors: Tensor | None, out: Rounded) -> None:
    block = min(triton.next_power_of_2(x.size(1)), 4096)
    _round[(len(x),)](x, x.stride(0), factors, *out, WIDTH=x.size(1), BLOCK=block, num_warps=max(block // 512, 1))


@triton.jit
def scale_for(largest):  # type: ignore[no-untyped-def]
    """The scale of a row whose largest magnitude is `largest`."""
    return tl.maximum(largest, _LEAST) / _LARGEST


@triton.jit
def _round(x, stride, factors, out, scales, WIDTH: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0).to(tl.int64)
    largest = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        largest = tl.maximum(largest, tl.abs(_read(x + row * stride, factors, start + tl.arange(0, BLOCK), WIDTH)))
    scale = scale_for(tl.max(largest))
    tl.store(scales + row, scale)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = _read(x + row * stride, factors, column, WIDTH) * (1 / scale)
        tl.store(out + row * WIDTH + column, values.to(out.dtype.element_ty), mask=column < WIDTH)


@triton.jit
def _read(row, factors, column, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    values = tl.load(row + column, mask=column < WIDTH, other=0).to(tl.float32)
    if factors is not None:
        values *= tl.load(factors + column, mask=column < WIDTH, other=0)
    return values


fill = by_device(kernel, reference)


def rounded(x: Tensor, factors: Tensor | None = None) -> Rounded:
    out = Rounded.empty_like(x)
    fill(x, factors, out)
    return out

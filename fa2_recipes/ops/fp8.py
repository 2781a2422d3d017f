"""Rounds each row of a matrix to FP8 with a scale of its own: `x * factors` is about `out * scales[:, None]`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops.dispatch import by_device

E4M3 = torch.float8_e4m3fn
_LARGEST = tl.constexpr(448.0)
# A row of zeros needs a scale too.
_LEAST = tl.constexpr(1e-30)


def reference(x: Tensor, factors: Tensor | None, out: Tensor, scales: Tensor) -> None:
    x = x.float() if factors is None else x * factors
    torch.div(x.abs().amax(1).clamp(min=_LEAST.value), _LARGEST.value, out=scales)
    out.copy_(x / scales[:, None])


def kernel(x: Tensor, factors: Tensor | None, out: Tensor, scales: Tensor) -> None:
    """`out` is contiguous."""
    block = min(triton.next_power_of_2(x.size(1)), 4096)
    _round[(len(x),)](
        x, x.stride(0), factors, out, scales, WIDTH=x.size(1), BLOCK=block, num_warps=max(block // 512, 1)
    )


@triton.jit
def _round(x, stride, factors, out, scales, WIDTH: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0).to(tl.int64)
    largest = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        largest = tl.maximum(largest, tl.abs(_read(x + row * stride, factors, start + tl.arange(0, BLOCK), WIDTH)))
    scale = tl.maximum(tl.max(largest), _LEAST) / _LARGEST
    tl.store(scales + row, scale)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = _read(x + row * stride, factors, column, WIDTH) / scale
        tl.store(out + row * WIDTH + column, values.to(out.dtype.element_ty), mask=column < WIDTH)


@triton.jit
def _read(row, factors, column, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    values = tl.load(row + column, mask=column < WIDTH, other=0).to(tl.float32)
    if factors is not None:
        values *= tl.load(factors + column, mask=column < WIDTH, other=0)
    return values


fill = by_device(kernel, reference)


def rounded(x: Tensor, factors: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The FP8 values and their fp32 scales, as new tensors."""
    out, scales = x.new_empty(x.shape, dtype=E4M3), x.new_empty(len(x), dtype=torch.float32)
    fill(x, factors, out, scales)
    return out, scales

"""RMS norm with a frozen weight.

The forward pass can also write a contiguous `copy` of its input, for the next product to add to. The backward pass also
adds the residual's gradient.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops.dispatch import by_device


def forward_reference(x: Tensor, weight: Tensor, eps: float, out: Tensor, copy: Tensor | None = None) -> None:
    if copy is not None:
        copy.copy_(x)
    x = x.float()
    out.copy_(x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight)


def backward_reference(dy: Tensor, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, out: Tensor) -> None:
    x, dy = x.float(), dy.float() * weight
    scale = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    dx = scale * (dy - x * scale.square() * (dy * x).mean(-1, keepdim=True))
    out.copy_(dx if residual is None else dx + residual)


def forward_kernel(x: Tensor, weight: Tensor, eps: float, out: Tensor, copy: Tensor | None = None) -> None:
    _forward[(len(x),)](x, x.stride(0), weight, eps, out, out.stride(0), copy, **_shape(x.size(1)))


def backward_kernel(dy: Tensor, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, out: Tensor) -> None:
    added = dy if residual is None else residual
    _backward[(len(x),)](
        *(dy, dy.stride(0), x, x.stride(0), weight, eps, added, added.stride(0), out, out.stride(0)),
        ADD=residual is not None,
        **_shape(x.size(1)),
    )


@functools.cache
def _shape(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}


@triton.jit
def _forward(x, x_stride, weight, eps, out, out_stride, copy, WIDTH: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = column < WIDTH
    values = tl.load(x + row * x_stride + column, mask=inside, other=0).to(tl.float32)
    if copy is not None:
        tl.store(copy + row * WIDTH + column, values, mask=inside)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    gain = tl.load(weight + column, mask=inside, other=0).to(tl.float32)
    tl.store(out + row * out_stride + column, values * scale * gain, mask=inside)


@triton.jit
def _backward(  # type: ignore[no-untyped-def]
    dy, dy_stride, x, x_stride, weight, eps, residual, residual_stride, out, out_stride,
    ADD: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = column < WIDTH
    values = tl.load(x + row * x_stride + column, mask=inside, other=0).to(tl.float32)
    slope = tl.load(dy + row * dy_stride + column, mask=inside, other=0).to(tl.float32)
    slope *= tl.load(weight + column, mask=inside, other=0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    dx = scale * (slope - values * (scale * scale * tl.sum(slope * values) / WIDTH))
    if ADD:
        dx += tl.load(residual + row * residual_stride + column, mask=inside, other=0).to(tl.float32)
    tl.store(out + row * out_stride + column, dx, mask=inside)


forward = by_device(forward_kernel, forward_reference)
backward = by_device(backward_kernel, backward_reference)

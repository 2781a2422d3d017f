"""RMS norm of each row of a matrix.

The forward pass can add a `residual` to its result, write a contiguous `copy` of its input for the next product to add
to, and write its result a second time, `rounded` to FP8. The backward pass can add the residual's gradient.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops import fp8
from fa2_recipes.ops.dispatch import by_device
from fa2_recipes.ops.fp8 import Rounded, scale_for


class Norm(NamedTuple):
    """Multiplies the normalized values by `offset + weight`, or by 1 if there is no weight."""

    weight: Tensor | None
    eps: float
    offset: float = 0.0

    def gain(self) -> Tensor | float:
        return 1.0 if self.weight is None else self.offset + self.weight.float()


def forward_reference(
    x: Tensor, norm: Norm, out: Tensor, copy: Tensor | None = None, residual: Tensor | None = None,
    rounded: Rounded | None = None,
) -> None:  # fmt: skip
    if copy is not None:
        copy.copy_(x)
    x = x.float()
    y = x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.gain()
    out.copy_(y if residual is None else y + residual)
    if rounded:
        fp8.reference(out, None, rounded)


def backward_reference(dy: Tensor, x: Tensor, norm: Norm, residual: Tensor | None, out: Tensor) -> None:
    x, dy = x.float(), dy.float() * norm.gain()
    scale = (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    dx = scale * (dy - x * scale.square() * (dy * x).mean(-1, keepdim=True))
    out.copy_(dx if residual is None else dx + residual)


def forward_kernel(
    x: Tensor, norm: Norm, out: Tensor, copy: Tensor | None = None, residual: Tensor | None = None,
    rounded: Rounded | None = None,
) -> None:  # fmt: skip
    added = (None, 0) if residual is None else (residual, residual.stride(0))
    outputs = out, out.stride(0), copy, *(rounded or (None, None))
    _forward[(len(x),)](x, x.stride(0), *norm, *added, *outputs, **_shape(x.size(1)))


def backward_kernel(dy: Tensor, x: Tensor, norm: Norm, residual: Tensor | None, out: Tensor) -> None:
    added = (None, 0) if residual is None else (residual, residual.stride(0))
    _backward[(len(x),)](dy, dy.stride(0), x, x.stride(0), *norm, *added, out, out.stride(0), **_shape(x.size(1)))


@functools.cache
def _shape(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}


@triton.jit
def _forward(  # type: ignore[no-untyped-def]
    x, x_stride, weight, eps, offset, residual, residual_stride, out, out_stride, copy, rounded, scales,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = column < WIDTH
    values = tl.load(x + row * x_stride + column, mask=inside, other=0).to(tl.float32)
    if copy is not None:
        tl.store(copy + row * WIDTH + column, values, mask=inside)
    y = values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    if weight is not None:
        y *= offset + tl.load(weight + column, mask=inside, other=0).to(tl.float32)
    if residual is not None:
        y += tl.load(residual + row * residual_stride + column, mask=inside, other=0).to(tl.float32)
    tl.store(out + row * out_stride + column, y, mask=inside)
    if rounded is not None:
        y = y.to(out.dtype.element_ty).to(tl.float32)
        scale = scale_for(tl.max(tl.abs(y)))
        tl.store(scales + row, scale)
        tl.store(rounded + row * WIDTH + column, (y * (1 / scale)).to(rounded.dtype.element_ty), mask=inside)


@triton.jit
def _backward(  # type: ignore[no-untyped-def]
    dy, dy_stride, x, x_stride, weight, eps, offset, residual, residual_stride, out, out_stride,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = column < WIDTH
    values = tl.load(x + row * x_stride + column, mask=inside, other=0).to(tl.float32)
    grad = tl.load(dy + row * dy_stride + column, mask=inside, other=0).to(tl.float32)
    if weight is not None:
        grad *= offset + tl.load(weight + column, mask=inside, other=0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    dx = scale * (grad - values * (scale * scale * tl.sum(grad * values) / WIDTH))
    if residual is not None:
        dx += tl.load(residual + row * residual_stride + column, mask=inside, other=0).to(tl.float32)
    tl.store(out + row * out_stride + column, dx, mask=inside)


forward = by_device(forward_kernel, forward_reference)
backward = by_device(backward_kernel, backward_reference)

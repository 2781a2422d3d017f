"""Rotary embedding of `[tokens, heads, size]`, after Qwen3's norm of each head if a weight is given.

`cos` and `sin` are fp32 `[tokens, size / 2]`. `out` may be the input.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops import rms_norm
from fa2_recipes.ops.dispatch import by_device

Norm = tuple[Tensor, float] | None
"""A weight and an epsilon."""


def forward_reference(x: Tensor, cos: Tensor, sin: Tensor, norm: Norm, out: Tensor) -> None:
    values = x.to(torch.float32, copy=True)
    if norm:
        rms_norm.forward_reference(x, *norm, values)
    out.copy_(_rotated(values, cos, sin))


def backward_reference(dy: Tensor, x: Tensor, cos: Tensor, sin: Tensor, norm: Norm, out: Tensor) -> None:
    """`x` is the forward pass's input. Only the norm reads it."""
    slope = _rotated(dy.float(), cos, -sin)
    if norm:
        rms_norm.backward_reference(slope, x, *norm, None, slope)
    out.copy_(slope)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (first, second), cos, sin = x.chunk(2, dim=-1), cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def forward_kernel(x: Tensor, cos: Tensor, sin: Tensor, norm: Norm, out: Tensor) -> None:
    _launch(x, x, cos, sin, norm, out, backward=False)


def backward_kernel(dy: Tensor, x: Tensor, cos: Tensor, sin: Tensor, norm: Norm, out: Tensor) -> None:
    _launch(dy, x, cos, sin, norm, out, backward=True)


def _launch(source: Tensor, x: Tensor, cos: Tensor, sin: Tensor, norm: Norm, out: Tensor, backward: bool) -> None:
    tokens, heads, size = source.shape
    weight, eps = norm or (cos, 0.0)
    shape = _shape(heads, size)
    _rotate[(tokens, -(-heads // shape["BLOCK_HEADS"]))](
        *(source, source.stride(0), x, x.stride(0), cos, sin, cos.stride(0), weight, eps, out, out.stride(0)),
        NORM=norm is not None,
        BACKWARD=backward,
        **shape,
    )


@functools.cache
def _shape(heads: int, size: int) -> dict[str, int]:
    block_heads, block = min(triton.next_power_of_2(heads), 16), triton.next_power_of_2(size // 2)
    warps = max(block_heads // 4, 1)
    return {"HEADS": heads, "HALF": size // 2, "BLOCK_HEADS": block_heads, "BLOCK": block, "num_warps": warps}


@triton.jit
def _rotate(  # type: ignore[no-untyped-def]
    source, source_stride, x, x_stride, cos, sin, angle_stride, weight, eps, out, out_stride,
    HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK: tl.constexpr,
    NORM: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head, column = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK)[None, :]
    place, inside = head * 2 * HALF + column, (head < HEADS) & (column < HALF)
    first = tl.load(source + token * source_stride + place, mask=inside, other=0).to(tl.float32)
    second = tl.load(source + token * source_stride + place + HALF, mask=inside, other=0).to(tl.float32)
    c = tl.load(cos + token * angle_stride + column, mask=column < HALF, other=0)
    s = tl.load(sin + token * angle_stride + column, mask=column < HALF, other=0)
    if BACKWARD:
        first, second = first * c + second * s, second * c - first * s
    if NORM:
        x1 = tl.load(x + token * x_stride + place, mask=inside, other=0).to(tl.float32)
        x2 = tl.load(x + token * x_stride + place + HALF, mask=inside, other=0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, axis=1)[:, None] / (2 * HALF) + eps)
        first *= scale * tl.load(weight + column, mask=column < HALF, other=0).to(tl.float32)
        second *= scale * tl.load(weight + column + HALF, mask=column < HALF, other=0).to(tl.float32)
        if BACKWARD:
            along = scale * scale * tl.sum(first * x1 + second * x2, axis=1)[:, None] / (2 * HALF)
            first, second = first - x1 * along, second - x2 * along
    if not BACKWARD:
        first, second = first * c - second * s, second * c + first * s
    tl.store(out + token * out_stride + place, first, mask=inside)
    tl.store(out + token * out_stride + place + HALF, second, mask=inside)


forward = by_device(forward_kernel, forward_reference)
backward = by_device(backward_kernel, backward_reference)

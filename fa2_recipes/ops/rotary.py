"""The RMS norm of each head of `[tokens, heads, size]`, and then its rotary embedding. Either may be left out.

`out` may be the input.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops import rms_norm
from fa2_recipes.ops.dispatch import by_device
from fa2_recipes.ops.rms_norm import Norm


class Angles(NamedTuple):
    """fp32 `[tokens, pairs]`. A head's first `2 * pairs` values are rotated, and the others stay."""

    cos: Tensor
    sin: Tensor
    interleaved: bool = False
    """Whether a pair is two neighbours, and not one value from each half."""


def forward_reference(x: Tensor, angles: Angles | None, norm: Norm | None, out: Tensor) -> None:
    values = x.to(torch.float32, copy=True)
    if norm:
        rms_norm.forward_reference(x, norm, values)
    out.copy_(_rotated(values, angles, 1))


def backward_reference(dy: Tensor, x: Tensor, angles: Angles | None, norm: Norm | None, out: Tensor) -> None:
    """`x` is the forward pass's input. Only the norm reads it."""
    grad = _rotated(dy.to(torch.float32, copy=True), angles, -1)
    if norm:
        rms_norm.backward_reference(grad, x, norm, None, grad)
    out.copy_(grad)


def _rotated(x: Tensor, angles: Angles | None, sign: int) -> Tensor:
    if angles:
        cos, sin, part = angles.cos[:, None], sign * angles.sin[:, None], x[..., : 2 * angles.cos.size(1)]
        first, second = (part[..., 0::2], part[..., 1::2]) if angles.interleaved else part.chunk(2, dim=-1)
        first[:], second[:] = first * cos - second * sin, second * cos + first * sin
    return x


def forward_kernel(x: Tensor, angles: Angles | None, norm: Norm | None, out: Tensor) -> None:
    _launch(x, x, angles, norm, out, backward=False)


def backward_kernel(dy: Tensor, x: Tensor, angles: Angles | None, norm: Norm | None, out: Tensor) -> None:
    _launch(dy, x, angles, norm, out, backward=True)


def _launch(source: Tensor, x: Tensor, angles: Angles | None, norm: Norm | None, out: Tensor, backward: bool) -> None:
    tokens, heads, size = source.shape
    shape = _shape(heads, size)
    tables = (angles.cos, angles.sin, angles.cos.stride(0)) if angles else (None, None, 0)
    _rotate[(tokens, -(-heads // shape["BLOCK_HEADS"]))](
        *(
            source,
            *source.stride()[:2],
            x,
            *x.stride()[:2],
            *tables,
            *(norm or (None, 0.0, 0.0)),
            out,
            *out.stride()[:2],
        ),
        PAIRS=angles.cos.size(1) if angles else size // 2,
        INTERLEAVED=angles is not None and angles.interleaved,
        NORM=norm is not None,
        BACKWARD=backward,
        **shape,
    )


@functools.cache
def _shape(heads: int, size: int) -> dict[str, int]:
    block = triton.next_power_of_2(size // 2)
    block_heads = min(triton.next_power_of_2(heads), 16, max(1024 // block, 1))
    warps = max(block_heads * max(block, 64) // 256, 1)
    return {"HEADS": heads, "HALF": size // 2, "BLOCK_HEADS": block_heads, "BLOCK": block, "num_warps": warps}


@triton.jit
def _rotate(  # type: ignore[no-untyped-def]
    source, source_stride, source_step, x, x_stride, x_step, cos, sin, angle_stride, weight, eps, offset,
    out, out_stride, out_step,
    HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK: tl.constexpr,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, NORM: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head, pair = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK)[None, :]
    # The values that are not rotated are paired too, with an angle of 0.
    if INTERLEAVED:
        one, two = 2 * pair, 2 * pair + 1
    elif PAIRS == HALF:
        one, two = pair, pair + HALF
    else:
        one, two = tl.where(pair < PAIRS, pair, pair + PAIRS), tl.where(pair < PAIRS, pair + PAIRS, pair + HALF)
    inside = (head < HEADS) & (pair < HALF)
    source += token * source_stride + head * source_step
    x += token * x_stride + head * x_step
    out += token * out_stride + head * out_step
    first = tl.load(source + one, mask=inside, other=0).to(tl.float32)
    second = tl.load(source + two, mask=inside, other=0).to(tl.float32)
    if cos is not None:
        c = tl.load(cos + token * angle_stride + pair, mask=pair < PAIRS, other=1)
        s = tl.load(sin + token * angle_stride + pair, mask=pair < PAIRS, other=0)
        if BACKWARD:
            first, second = first * c + second * s, second * c - first * s
    if NORM:
        x1 = tl.load(x + one, mask=inside, other=0).to(tl.float32)
        x2 = tl.load(x + two, mask=inside, other=0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, axis=1)[:, None] / (2 * HALF) + eps)
        first, second = first * scale, second * scale
        if weight is not None:
            first *= offset + tl.load(weight + one, mask=pair < HALF, other=0).to(tl.float32)
            second *= offset + tl.load(weight + two, mask=pair < HALF, other=0).to(tl.float32)
        if BACKWARD:
            along = scale * scale * tl.sum(first * x1 + second * x2, axis=1)[:, None] / (2 * HALF)
            first, second = first - x1 * along, second - x2 * along
    if cos is not None:  # noqa: SIM102 (Triton decides each test as it compiles)
        if not BACKWARD:
            first, second = first * c - second * s, second * c + first * s
    tl.store(out + one, first, mask=inside)
    tl.store(out + two, second, mask=inside)


forward = by_device(forward_kernel, forward_reference)
backward = by_device(backward_kernel, backward_reference)

"""For a few rows: writes a projection's input, and in the same launch its low-rank image `scale * input @ a.T`.

The input is `source` itself, its RMS norm, or its gated activation if `source` is twice as wide. A program takes a row
and a few ranks, so that even one row occupies much of the GPU. `a` has a row for each rank, and `low` gets zeros after
those. `factors` multiplies each row's image.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops import glu, rms_norm
from fa2_recipes.ops.dispatch import by_device
from fa2_recipes.ops.glu import activate
from fa2_recipes.ops.rms_norm import Norm

MOST_ROWS = 64
"""Each row reads all of `a`, so past this many a matrix product is faster."""
_SETTINGS = {"RANKS": 8, "BLOCK": 2048, "num_warps": 8}


def reference(
    source: Tensor, norm: Norm | None, gelu: bool, a: Tensor, scale: float, factors: Tensor | None, values: Tensor,
    low: Tensor,
) -> None:  # fmt: skip
    if norm:
        rms_norm.forward_reference(source, norm, values)
    elif source.shape == values.shape:
        values.copy_(source)
    else:
        glu.forward_reference(source, values, gelu)
    image = scale * torch.mm(values.float(), a.float().T)
    low.zero_()[:, : len(a)] = image if factors is None else image * factors


def kernel(
    source: Tensor, norm: Norm | None, gelu: bool, a: Tensor, scale: float, factors: Tensor | None, values: Tensor,
    low: Tensor,
) -> None:  # fmt: skip
    settings = _SETTINGS if len(source) > 8 else _SETTINGS | {"RANKS": 1}
    _fill[(len(source), -(-len(a) // settings["RANKS"]))](
        *(source, source.stride(0), *(norm or (None, 0.0, 0.0)), a, a.stride(0), scale, factors),
        *(values, values.stride(0), low, low.stride(0), values.size(1), len(a), low.size(1)),
        NORM=norm is not None,
        GATED=source.shape != values.shape,
        GELU=gelu,
        **settings,
    )


@triton.jit
def _fill(  # type: ignore[no-untyped-def]
    source, source_stride, weight, eps, offset, a, a_stride, scale, factors, values, values_stride, low, low_stride,
    WIDTH: tl.constexpr, USED: tl.constexpr, SPARE: tl.constexpr, NORM: tl.constexpr, GATED: tl.constexpr,
    GELU: tl.constexpr, RANKS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, leads, rank = tl.program_id(0), tl.program_id(1) == 0, tl.program_id(1) * RANKS + tl.arange(0, RANKS)
    source += row * source_stride
    if NORM:
        squares = tl.zeros((BLOCK,), tl.float32)
        for start in tl.static_range(0, WIDTH, BLOCK):
            column = start + tl.arange(0, BLOCK)
            x = tl.load(source + column, mask=column < WIDTH, other=0).to(tl.float32)
            squares += x * x
        inverse = tl.rsqrt(tl.sum(squares) / WIDTH + eps)
    total = tl.zeros((RANKS, BLOCK), tl.float32)
    for start in tl.static_range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inside = column < WIDTH
        cells = (rank < USED)[:, None] & inside[None, :]
        weights = tl.load(a + rank[:, None] * a_stride + column[None, :], mask=cells, other=0)
        x = tl.load(source + column, mask=inside, other=0).to(tl.float32)
        if GATED:
            x = activate(x, GELU)[0] * tl.load(source + WIDTH + column, mask=inside, other=0).to(tl.float32)
        if NORM:
            x *= inverse
            if weight is not None:
                x *= offset + tl.load(weight + column, mask=inside, other=0).to(tl.float32)
        x = x.to(values.dtype.element_ty)
        tl.store(values + row * values_stride + column, x, mask=inside & leads)
        total += weights.to(tl.float32) * x.to(tl.float32)[None, :]
    image = scale * tl.sum(total, 1)
    if factors is not None:
        image *= tl.load(factors + row)
    tl.store(low + row * low_stride + rank, image, mask=rank < USED)
    for first in tl.static_range(USED, SPARE, 64):
        unused = first + tl.arange(0, 64)
        tl.store(low + row * low_stride + unused, 0.0, mask=leads & (unused < SPARE))


fill = by_device(kernel, reference)

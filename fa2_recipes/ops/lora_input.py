"""Writes a projection's input into its buffer, and in the same pass the low-rank image `scale * input @ a`.

The input is `source` itself, or its gated activation if `source` is twice as wide. Only the first `RANK` columns of `a`
may be other than zero. The input can be written a second time, `rounded` to FP8.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops import fp8, glu
from fa2_recipes.ops.dispatch import by_device
from fa2_recipes.ops.fp8 import Rounded, scale_for
from fa2_recipes.ops.glu import activate
from fa2_recipes.ops.tiles import RANK, once

_ROWS = 16


def reference(
    source: Tensor, a: Tensor, scale: float, values: Tensor, low: Tensor, gelu: bool, rounded: Rounded | None
) -> None:
    if source.shape == values.shape:
        values.copy_(source)
    else:
        glu.forward_reference(source, values, gelu)
    low.copy_(scale * torch.mm(values.float(), a.float()))
    if rounded:
        fp8.reference(values, None, rounded)


def kernel(
    source: Tensor, a: Tensor, scale: float, values: Tensor, low: Tensor, gelu: bool, rounded: Rounded | None
) -> None:
    """`a` is contiguous along its first dimension."""
    tokens, width = values.shape
    gated = source.size(1) != width
    _fill[(-(-tokens // _ROWS),)](
        *(source, source.stride(0), a, a.stride(1), scale, values, values.stride(0), low, low.stride(0), tokens),
        *(rounded or (None, None)),
        WIDTH=width,
        GATED=gated,
        GELU=gelu,
        RANK=RANK,
        SPARE=low.size(1),
        ROWS=_ROWS,
        BLOCK=128,
        # More warps hide the sigmoid, and slow a mere copy.
        num_warps=4 if gated else 2,
    )


@triton.jit(do_not_specialize=["tokens"])
def _fill(  # type: ignore[no-untyped-def]
    source, source_stride, a, a_stride, scale, values, values_stride, low, low_stride, tokens, rounded, scales,
    WIDTH: tl.constexpr, GATED: tl.constexpr, GELU: tl.constexpr, RANK: tl.constexpr, SPARE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, rank = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, RANK)[None, :]
    image, largest = tl.zeros((ROWS, RANK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for start in tl.range(0, WIDTH, BLOCK, num_stages=4):
        column = start + tl.arange(0, BLOCK)
        inside = (row < tokens) & (column < WIDTH)[None, :]
        sources = source + row * source_stride + column[None, :]
        x = tl.load(sources, mask=inside, other=0)
        if GATED:
            active, _ = activate(x.to(tl.float32), GELU)
            x = once((active * tl.load(sources + WIDTH, mask=inside, other=0).to(tl.float32)).to(x.dtype))
        tl.store(values + row * values_stride + column[None, :], x, mask=inside)
        weights = tl.load(a + column[:, None] + rank * a_stride, mask=(column < WIDTH)[:, None], other=0)
        image = tl.dot(x, weights, image)
        if rounded is not None:
            largest = tl.maximum(largest, tl.abs(x.to(tl.float32)))
    for first in tl.static_range(0, SPARE, RANK):
        tl.store(low + row * low_stride + first + rank, image * scale if first == 0 else 0.0, mask=row < tokens)
    if rounded is not None:
        # A row's scale is known only now, so the rows are read back. The last columns are likeliest to be cached.
        row_scales = scale_for(tl.max(largest, 1))[:, None]
        tl.store(scales + row, row_scales, mask=row < tokens)
        tl.debug_barrier()
        SPAN: tl.constexpr = 4 * BLOCK
        for start in range(0, WIDTH, SPAN):
            back = (WIDTH - 1) // SPAN * SPAN - start + tl.arange(0, SPAN)[None, :]
            known = (row < tokens) & (back < WIDTH)
            y = tl.load(values + row * values_stride + back, mask=known, other=0).to(tl.float32) * (1 / row_scales)
            tl.store(rounded + row * WIDTH + back, y.to(rounded.dtype.element_ty), mask=known)


fill = by_device(kernel, reference)

"""Moves rows whose blocks were each rounded to FP8 with a scale of their own to one scale a row.

The scales are powers of two, so only exponents change. Just the values that become subnormal are rounded again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops.fp8 import Rounded


def new_scales(rows: Tensor, blocks: int) -> Tensor:
    return rows.new_empty(len(rows), blocks, dtype=torch.float32)


def align(scales: Tensor, block: int, width: int, out: Rounded) -> None:
    """`scales` has one for each `block` columns of `width`. The rows of `out` may hold several parts of that width."""
    _align[(len(scales), out.values.size(1) // width)](
        scales, *out, WIDTH=width, BLOCK=block, ALL=triton.next_power_of_2(scales.size(1)), SOME=4096 // block
    )


@triton.jit
def _align(scales, values, row_scales, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ALL: tl.constexpr, SOME: tl.constexpr):  # type: ignore[no-untyped-def]
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = tl.program_id(0).to(tl.int64)
    scales += row * BLOCKS
    values += (row * tl.num_programs(1) + tl.program_id(1)) * WIDTH
    largest = tl.max(tl.load(scales + tl.arange(0, ALL), mask=tl.arange(0, ALL) < BLOCKS, other=0))
    tl.store(row_scales + row, largest, mask=tl.program_id(1) == 0)
    for first in tl.static_range(0, BLOCKS, SOME):
        block = first + tl.arange(0, SOME)[:, None]
        own, column = tl.load(scales + block, mask=block < BLOCKS), block * BLOCK + tl.arange(0, BLOCK)[None, :]
        moves = (column < WIDTH) & (own != largest)
        moved = tl.load(values + column, mask=moves).to(tl.float32) * (own / largest)
        tl.store(values + column, moved.to(values.dtype.element_ty), mask=moves)

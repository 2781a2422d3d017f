"""Completes a frozen product in one pass, with one rounding: `out = product + low @ b.T + bias + residual`.

Each of the three further terms may be None. `product` is contiguous, and `out` may be it or `residual`. The width of
`low` and `b` is a multiple of `RANK`.
"""

import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops.dispatch import by_device
from fa2_recipes.ops.tiles import RANK

_TILE = {"ROWS": 64, "BLOCK": 64}


def reference(
    product: Tensor, low: Tensor | None, b: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor
) -> None:
    y = product.float() if low is None else product.float().addmm(low.float(), b.float().T)
    out.copy_(sum((term for term in (bias, residual) if term is not None), y))


def kernel(
    product: Tensor, low: Tensor | None, b: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor
) -> None:
    tokens, width = product.shape
    matrices = (one for matrix in (low, residual, out) for one in (matrix, 0 if matrix is None else matrix.stride(0)))
    _add[(-(-tokens // _TILE["ROWS"]) * -(-width // _TILE["BLOCK"]),)](
        product, bias, b, *b.stride(), *matrices, tokens, WIDTH=width, INNER=b.size(1), RANK=RANK, **_TILE
    )


@triton.jit(do_not_specialize=["tokens"])
def _add(  # type: ignore[no-untyped-def]
    product, bias, b, b_stride, rank_stride, low, low_stride, residual, residual_stride, out, out_stride, tokens,
    WIDTH: tl.constexpr, INNER: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs take neighbouring memory.
    per_row = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // per_row).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % per_row * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < tokens) & (column < WIDTH)
    frozen = tl.load(product + row * WIDTH + column, mask=inside, other=0)
    y = tl.zeros((ROWS, BLOCK), tl.float32)
    if low is not None:
        for first in tl.static_range(0, INNER, RANK):
            rank = first + tl.arange(0, RANK)
            images = tl.load(low + row * low_stride + rank[None, :], mask=row < tokens, other=0)
            weights = tl.load(b + column * b_stride + rank[:, None] * rank_stride, mask=column < WIDTH, other=0)
            y = tl.dot(images, weights, y)
    y += frozen.to(tl.float32)
    if bias is not None:
        y += tl.load(bias + column, mask=column < WIDTH, other=0).to(tl.float32)
    if residual is not None:
        y += tl.load(residual + row * residual_stride + column, mask=inside, other=0).to(tl.float32)
    tl.store(out + row * out_stride + column, y, mask=inside)


add = by_device(kernel, reference)

"""Completes a frozen product in one pass, with one rounding: `out = product + low @ b.T + bias + residual`.

Each of the three further terms may be None. `product` is contiguous, and `out` may be it or `residual`. The width of
`low` and `b` is a multiple of `RANK`.
"""

import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops.dispatch import by_device
from fa2_recipes.ops.tiles import RANK

_ROWS, _BLOCK = 64, 128


def reference(
    product: Tensor, low: Tensor | None, b: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor
) -> None:
    y = product.float() if low is None else product.float().addmm(low.float(), b.float().T)
    out.copy_(sum((term for term in (bias, residual) if term is not None), y))


def kernel(
    product: Tensor, low: Tensor | None, b: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor
) -> None:
    tokens, width = product.shape
    matrices = (
        one for matrix in (low, b, residual, out) for one in (matrix, 0 if matrix is None else matrix.stride(0))
    )
    _add[(-(-tokens // _ROWS), -(-width // _BLOCK))](
        product, bias, *matrices, tokens, WIDTH=width, INNER=b.size(1), RANK=RANK, ROWS=_ROWS, BLOCK=_BLOCK
    )


@triton.jit(do_not_specialize=["tokens"])
def _add(  # type: ignore[no-untyped-def]
    product, bias, low, low_stride, b, b_stride, residual, residual_stride, out, out_stride, tokens,
    WIDTH: tl.constexpr, INNER: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < tokens) & (column < WIDTH)
    y = tl.zeros((ROWS, BLOCK), tl.float32)
    if low is not None:
        for first in range(0, INNER, RANK):
            rank = first + tl.arange(0, RANK)
            images = tl.load(low + row * low_stride + rank[None, :], mask=row < tokens, other=0)
            y = tl.dot(images, tl.load(b + column * b_stride + rank[:, None], mask=column < WIDTH, other=0), y)
    y += tl.load(product + row * WIDTH + column, mask=inside, other=0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + column, mask=column < WIDTH, other=0).to(tl.float32)
    if residual is not None:
        y += tl.load(residual + row * residual_stride + column, mask=inside, other=0).to(tl.float32)
    tl.store(out + row * out_stride + column, y, mask=inside)


add = by_device(kernel, reference)

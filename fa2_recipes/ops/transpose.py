"""Copies a contiguous matrix into a slice of another, transposed. PyTorch's own copy does not work in tiles."""

import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops.dispatch import by_device

_BLOCK = 128


def reference(source: Tensor, out: Tensor) -> None:
    out.copy_(source.T)


def kernel(source: Tensor, out: Tensor) -> None:
    rows, columns = source.shape
    _transpose[(-(-rows // _BLOCK), -(-columns // _BLOCK))](source, out, out.stride(0), rows, columns, _BLOCK)


@triton.jit
def _transpose(source, out, stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < ROWS) & (column < COLUMNS)
    tl.store(out + column * stride + row, tl.load(source + row * COLUMNS + column, mask=inside), mask=inside)


copy = by_device(kernel, reference)

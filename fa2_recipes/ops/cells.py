"""Copies several matrices into cells of one buffer, in the buffer's dtype. PyTorch would launch a kernel for each."""

import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops.dispatch import by_device

_BLOCK = 1024


def reference(buffer: Tensor, cells: list[Tensor], sources: list[Tensor]) -> None:
    for cell, source in zip(cells, sources, strict=True):
        cell.copy_(source)


def kernel(buffer: Tensor, cells: list[Tensor], sources: list[Tensor]) -> None:
    counts, widths = tuple(cell.numel() for cell in cells), tuple(cell.size(1) for cell in cells)
    _copy[(-(-max(counts) // _BLOCK),)](
        tuple(cells), tuple(source.contiguous() for source in sources), buffer.stride(0), counts, widths, _BLOCK
    )


@triton.jit
def _copy(cells, sources, stride, COUNTS: tl.constexpr, WIDTHS: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for index in tl.static_range(len(cells)):
        inside, row = place < COUNTS[index], (place // WIDTHS[index]).to(tl.int64)
        values = tl.load(sources[index] + place, mask=inside)
        tl.store(cells[index] + row * stride + place % WIDTHS[index], values, mask=inside)


write = by_device(kernel, reference)

"""Copies matrices into cells of larger ones, in those ones' dtype. PyTorch would launch a kernel for each."""

from collections.abc import Callable
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


def writer(cells: list[Tensor], sources: list[Tensor]) -> Callable[[], object]:
    """Each call of the result copies what the sources hold then."""
    pairs = list(zip(cells, sources, strict=True))
    matrices = [pair for pair in pairs if _suits(*pair)]
    others = [pair for pair in pairs if not _suits(*pair)]
    rest = partial(reference, [cell for cell, _ in others], [source for _, source in others])
    if not matrices:
        return rest
    launch = kernel([cell for cell, _ in matrices], [source for _, source in matrices])
    return (lambda: (launch(), rest())) if others else launch


def _suits(cell: Tensor, source: Tensor) -> bool:
    return cell.is_cuda and cell.dim() == 2 and cell.stride(1) == 1 and source.is_contiguous()


def reference(cells: list[Tensor], sources: list[Tensor]) -> None:
    for cell, source in zip(cells, sources, strict=True):
        cell.copy_(source.view_as(cell))


def kernel(cells: list[Tensor], sources: list[Tensor]) -> Callable[[], object]:
    counts, widths, strides = zip(*((cell.numel(), cell.size(1), cell.stride(0)) for cell in cells), strict=True)
    return partial(_copy[(-(-max(counts) // _BLOCK),)], tuple(cells), tuple(sources), counts, widths, strides, _BLOCK)


@triton.jit
def _copy(cells, sources, COUNTS: tl.constexpr, WIDTHS: tl.constexpr, STRIDES: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for index in tl.static_range(len(cells)):
        inside, row = place < COUNTS[index], (place // WIDTHS[index]).to(tl.int64)
        values = tl.load(sources[index] + place, mask=inside)
        tl.store(cells[index] + row * STRIDES[index] + place % WIDTHS[index], values, mask=inside)

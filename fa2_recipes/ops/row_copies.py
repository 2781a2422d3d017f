"""Copies each row of `source` to several rows of `out`: to those that its row of the contiguous `places` names."""

import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops.dispatch import by_device

_BLOCK = 1024


def reference(source: Tensor, places: Tensor, out: Tensor) -> None:
    out[places] = source[:, None].to(out.dtype)


def kernel(source: Tensor, places: Tensor, out: Tensor) -> None:
    rows, width = source.shape
    _spread[(rows * -(-width // _BLOCK),)](
        source, *source.stride(), places, out, out.stride(0), COPIES=places.size(1), WIDTH=width, BLOCK=_BLOCK
    )


@triton.jit
def _spread(  # type: ignore[no-untyped-def]
    source, stride, step, places, out, out_stride, COPIES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    per_row = (WIDTH + BLOCK - 1) // BLOCK
    row, column = (tl.program_id(0) // per_row).to(tl.int64), tl.program_id(0) % per_row * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + row * stride + column * step, mask=column < WIDTH)
    for copy in tl.static_range(COPIES):
        place = tl.load(places + row * COPIES + copy).to(tl.int64)
        tl.store(out + place * out_stride + column, values, mask=column < WIDTH)


spread = by_device(kernel, reference)

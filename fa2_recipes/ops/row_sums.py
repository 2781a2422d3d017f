"""The backward pass of gathering rows: `out[i]` is the sum of `source[uses[offsets[i] : offsets[i + 1]]]`, in fp32."""

import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import embedding_bag

from fa2_recipes.ops.dispatch import by_device


def reference(source: Tensor, uses: Tensor, offsets: Tensor, out: Tensor) -> None:
    out.copy_(embedding_bag(uses, source.float(), offsets[:-1], mode="sum"))


def kernel(source: Tensor, uses: Tensor, offsets: Tensor, out: Tensor) -> None:
    _sum[(len(out), -(-out.size(1) // 256))](
        source, source.stride(0), uses, offsets, out, out.stride(0), WIDTH=out.size(1), BLOCK=256, num_warps=1
    )


@triton.jit
def _sum(source, stride, uses, offsets, out, out_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start, end = tl.load(offsets + row), tl.load(offsets + row + 1)
    total = tl.zeros((BLOCK,), tl.float32)
    # A system turn has a use in every row of the micro-batch, so several are fetched at once.
    while start < end:
        for step in tl.static_range(4):
            use = tl.load(uses + start + step, mask=start + step < end, other=0)
            # Widened first: Triton 3.9's interpreter makes integers of a scalar comparison that it broadcasts.
            inside = (tl.full((BLOCK,), start + step, start.dtype) < end) & (column < WIDTH)
            total += tl.load(source + use * stride + column, mask=inside, other=0).to(tl.float32)
        start += 4
    tl.store(out + row * out_stride + column, total, mask=column < WIDTH)


add_up = by_device(kernel, reference)

"""The gradient of heads that several neighbouring heads share, from those heads' own gradients.

`parts` is `[terms, tokens, heads, sharers, size]` and `out` is `[tokens, heads, size]`. Both are contiguous.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops.dispatch import by_device

_BLOCK = 1024


def reference(parts: Tensor, out: Tensor) -> None:
    out.copy_(parts.sum((0, 3), dtype=torch.float32))


def kernel(parts: Tensor, out: Tensor) -> None:
    terms, tokens, heads, sharers, size = parts.shape
    _add[(tokens, -(-heads * size // _BLOCK))](
        parts, out, TERMS=terms, WIDTH=heads * size, SHARERS=sharers, SIZE=size, BLOCK=_BLOCK
    )


@triton.jit
def _add(  # type: ignore[no-untyped-def]
    parts, out, TERMS: tl.constexpr, WIDTH: tl.constexpr, SHARERS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for term in tl.static_range(TERMS):
        first = parts + (term * tl.num_programs(0) + token) * WIDTH * SHARERS + column // SIZE * SIZE * SHARERS
        for sharer in tl.static_range(SHARERS):
            total += tl.load(first + sharer * SIZE + column % SIZE, mask=column < WIDTH, other=0).to(tl.float32)
    tl.store(out + token * WIDTH + column, total, mask=column < WIDTH)


add_up = by_device(kernel, reference)

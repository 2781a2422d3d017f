"""The gradient of an RMS norm's weight, in fp32. `dy` and the norm's input `x` are `[tokens, heads, size]`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops.dispatch import by_device

# The tokens of one program, which writes a sum of its own. Atomic additions would come in another order in each run.
_PART = 32


def reference(dy: Tensor, x: Tensor, eps: float) -> Tensor:
    x = x.float()
    return (dy * x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()).sum((0, 1))


def kernel(dy: Tensor, x: Tensor, eps: float) -> Tensor:
    tokens, heads, size = x.shape
    block = triton.next_power_of_2(size)
    sums = x.new_empty(-(-tokens // _PART), heads, size, dtype=torch.float32)
    _sums[(len(sums), heads)](
        *(dy, dy.stride(0), x, x.stride(0), eps, sums, tokens),
        SIZE=size,
        BLOCK=block,
        PART=_PART,
        num_warps=min(max(block // 256, 1), 16),
    )
    return sums.sum((0, 1))


@triton.jit(do_not_specialize=["tokens"])
def _sums(dy, dy_stride, x, x_stride, eps, sums, tokens, SIZE: tl.constexpr, BLOCK: tl.constexpr, PART: tl.constexpr):  # type: ignore[no-untyped-def]
    part, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    place, total = tl.program_id(1) * SIZE + column, tl.zeros((BLOCK,), tl.float32)
    for step in range(PART):
        token = part * PART + step
        inside = column < tl.where(token < tokens, SIZE, 0)
        values = tl.load(x + token * x_stride + place, mask=inside, other=0).to(tl.float32)
        grad = tl.load(dy + token * dy_stride + place, mask=inside, other=0).to(tl.float32)
        total += grad * values * tl.rsqrt(tl.sum(values * values) / SIZE + eps)
    tl.store(sums + part * tl.num_programs(1) * SIZE + place, total, mask=column < SIZE)


grad = by_device(kernel, reference)

"""Dequantizes bitsandbytes' 4-bit weights straight into a slice of a larger matrix, scales and all in one pass."""

from typing import Any

import triton
import triton.language as tl
from bitsandbytes.functional import dequantize_4bit
from torch import Tensor, uint8

from fa2_recipes.ops.dispatch import by_device

_BLOCKS = 64


def reference(packed: Tensor, state: Any, out: Tensor) -> None:
    out.copy_(dequantize_4bit(packed, state))


def kernel(packed: Tensor, state: Any, out: Tensor) -> None:
    if out.size(1) % state.blocksize:
        # Blocks that run over the end of a row: no model of any size has them.
        reference(packed, state, out)
        return
    blocks = out.numel() // state.blocksize
    outer = (state.state2.code, state.state2.absmax, state.offset) if state.nested else (state.code,) * 3
    _dequantize[(triton.cdiv(blocks, _BLOCKS),)](
        *(packed.view(uint8), state.code, state.absmax, *outer, out, out.stride(0), blocks),
        PER_ROW=out.size(1) // state.blocksize,
        SIZE=state.blocksize,
        OUTER=state.state2.blocksize if state.nested else 0,
        BLOCKS=_BLOCKS,
    )


@triton.jit
def _dequantize(  # type: ignore[no-untyped-def]
    packed, code, scales, outer_code, outer_scales, offset, out, stride, blocks,
    PER_ROW: tl.constexpr, SIZE: tl.constexpr, OUTER: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)
    inside = block < blocks
    scale = tl.load(scales + block, mask=inside, other=0)
    if OUTER:
        scale = tl.load(outer_code + scale.to(tl.int32)) * tl.load(outer_scales + block // OUTER, mask=inside, other=0)
        scale += tl.load(offset)
    source = packed + block.to(tl.int64)[:, None] * (SIZE // 2) + tl.arange(0, SIZE // 2)[None, :]
    pairs = tl.load(source, mask=inside[:, None], other=0).to(tl.int32)
    values = tl.load(code + tl.interleave(pairs >> 4, pairs & 15)) * scale[:, None]
    start = (block // PER_ROW).to(tl.int64) * stride + (block % PER_ROW) * SIZE
    tl.store(out + start[:, None] + tl.arange(0, SIZE)[None, :], values, mask=inside[:, None])


dequantize = by_device(kernel, reference)

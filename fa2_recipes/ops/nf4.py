"""Dequantizes bitsandbytes' 4-bit weights straight into a slice of a larger matrix, scales and all in one pass."""

from typing import Any

import triton
import triton.language as tl
from bitsandbytes.functional import dequantize_4bit
from torch import Tensor, int32

from fa2_recipes.ops.dispatch import by_device

_WORDS = 512


def reference(packed: Tensor, state: Any, out: Tensor) -> None:
    out.copy_(dequantize_4bit(packed, state))


def kernel(packed: Tensor, state: Any, out: Tensor) -> None:
    if out.size(1) % state.blocksize:
        # Blocks that run over the end of a row: no model of any size has them.
        reference(packed, state, out)
        return
    words = packed.view(-1).view(int32)
    outer = (state.state2.code, state.state2.absmax, state.offset) if state.nested else (state.code,) * 3
    _dequantize[(-(-words.numel() // _WORDS),)](
        *(words, state.code, state.absmax, *outer, out, out.stride(0), words.numel()),
        PER_ROW=out.size(1) // 8,
        PER_BLOCK=state.blocksize // 8,
        OUTER=state.state2.blocksize if state.nested else 0,
        WORDS=_WORDS,
    )


@triton.jit
def _dequantize(  # type: ignore[no-untyped-def]
    words, code, scales, outer_code, outer_scales, offset, out, stride, count,
    PER_ROW: tl.constexpr, PER_BLOCK: tl.constexpr, OUTER: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    # A 32-bit word holds eight weights, which a thread stores at once.
    word = tl.program_id(0) * WORDS + tl.arange(0, WORDS)
    inside, block, place = word < count, word // PER_BLOCK, tl.arange(0, 8)[None, :]
    bits = tl.load(words + word, mask=inside, other=0)
    scale = tl.load(scales + block, mask=inside, other=0)
    if OUTER:
        scale = tl.load(outer_code + scale.to(tl.int32)) * tl.load(outer_scales + block // OUTER, mask=inside, other=0)
        scale += tl.load(offset)
    # In each byte the high half comes first.
    values = tl.load(code + ((bits[:, None] >> 4 * (place ^ 1)) & 15)) * scale[:, None]
    start = (word // PER_ROW).to(tl.int64) * stride + (word % PER_ROW) * 8
    tl.store(out + start[:, None] + place, values, mask=inside[:, None])


dequantize = by_device(kernel, reference)

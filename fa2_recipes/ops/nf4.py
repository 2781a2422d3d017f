"""Dequantizes bitsandbytes' 4-bit weights straight into slices of larger matrices, scales and all in one launch."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import triton
import triton.language as tl
from bitsandbytes.functional import dequantize_4bit
from torch import Tensor, int32

_WORDS = 512

Job = tuple[Tensor, Any, Tensor]
"""Packed weights, their quantization state, and where they go: a matrix, or a stack of them."""


def dequantizer(jobs: list[Job], divisors: list[Tensor] | None = None) -> Callable[[], object]:
    """With `divisors`, each row of each job is divided by a number of its own, as FP8 needs."""
    # The kernel takes no blocks that run over the end of a row: no model of any size has them.
    if jobs and all(out.is_cuda and out.size(-1) % state.blocksize == 0 for _, state, out in jobs):
        return kernel(jobs, divisors)
    return partial(reference, jobs, divisors)


def reference(jobs: list[Job], divisors: list[Tensor] | None = None) -> None:
    for index, (packed, state, out) in enumerate(jobs):
        dense = dequantize_4bit(packed, state).view(out.shape)
        out.copy_(dense / divisors[index][:, None] if divisors else dense)


def kernel(jobs: list[Job], divisors: list[Tensor] | None = None) -> Callable[[], object]:
    """Returns the launch, with its arguments bound."""
    tensors, shapes = [], []
    for packed, state, out in jobs:
        outer = (state.state2.code, state.state2.absmax, state.offset) if state.nested else (state.code,) * 3
        tensors.append((packed.view(-1).view(int32), state.code, state.absmax, *outer, out))
        outer_block = state.state2.blocksize if state.nested else 0
        # The rows that lie between two matrices of a stack.
        gap = out.stride(0) // out.stride(1) - out.size(1) if out.dim() == 3 else 0
        rows = (out.size(-1) // 8, out.stride(-2), out.size(-2), gap)
        shapes.append((out.numel() // 8, *rows, state.blocksize // 8, outer_block))
    starts = (0, *itertools.accumulate(-(-shape[0] // _WORDS) for shape in shapes))
    inputs = tuple(tensors), tuple(divisors) if divisors else None
    return partial(_dequantize[(starts[-1],)], *inputs, starts, *zip(*shapes, strict=True), _WORDS)


@triton.jit
def _dequantize(  # type: ignore[no-untyped-def]
    tensors, divisors, STARTS: tl.constexpr, COUNTS: tl.constexpr, PER_ROW: tl.constexpr, STRIDES: tl.constexpr,
    ROWS: tl.constexpr, GAPS: tl.constexpr, PER_BLOCK: tl.constexpr, OUTER: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    for job in tl.static_range(len(tensors)):
        if (tl.program_id(0) >= STARTS[job]) & (tl.program_id(0) < STARTS[job + 1]):
            words, code, scales, outer_code, outer_scales, offset, out = tensors[job]
            # A 32-bit word holds eight weights, which a thread stores at once.
            word = (tl.program_id(0) - STARTS[job]) * WORDS + tl.arange(0, WORDS)
            inside, block, place = word < COUNTS[job], word // PER_BLOCK[job], tl.arange(0, 8)[None, :]
            bits = tl.load(words + word, mask=inside, other=0)
            scale = tl.load(scales + block, mask=inside, other=0)
            if OUTER[job]:
                outer = tl.load(outer_scales + block // OUTER[job], mask=inside, other=0)
                scale = tl.load(outer_code + scale.to(tl.int32)) * outer + tl.load(offset)
            row = word // PER_ROW[job]
            if divisors is not None:
                scale /= tl.load(divisors[job] + row, mask=inside, other=1)
            # In each byte the high half comes first.
            values = tl.load(code + ((bits[:, None] >> 4 * (place ^ 1)) & 15)) * scale[:, None]
            if GAPS[job]:
                row += row // ROWS[job] * GAPS[job]
            start = row.to(tl.int64) * STRIDES[job] + (word % PER_ROW[job]) * 8
            tl.store(out + start[:, None] + place, values, mask=inside[:, None])

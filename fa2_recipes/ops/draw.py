"""Draws one token from each row of logits, and gives its log-probability. Its reference is `sampler.draw`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


def kernel(logits: Tensor, uniform: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """The first launch sums each block of a row. The second picks a block, and then a token in it."""
    rows, width = logits.shape
    blocks = -(-width // _BLOCK)
    sums = logits.new_empty(rows, blocks, 2, dtype=torch.float32)
    chosen, log_probs = logits.new_empty(rows, dtype=torch.long), sums.new_empty(rows)
    inputs = logits, logits.stride(0), 1 / (temperature or 1), sums
    _sum_blocks[(rows, blocks)](*inputs, width, _BLOCK)
    _pick[(rows,)](*inputs, uniform, chosen, log_probs, width, _BLOCK, triton.next_power_of_2(blocks), not temperature)
    return chosen, log_probs


@triton.jit
def _block(logits, stride, factor, block, WIDTH: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    column = block * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + tl.program_id(0).to(tl.int64) * stride + column, mask=column < WIDTH, other=0)
    return tl.where(column < WIDTH, values.to(tl.float32) * factor, -float("inf"))


@triton.jit
def _sum_blocks(logits, stride, factor, sums, WIDTH: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    values = _block(logits, stride, factor, tl.program_id(1), WIDTH, BLOCK)
    # A filter may have left a block no token.
    top = tl.maximum(tl.max(values), -1e30)
    sums += 2 * (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1))
    tl.store(sums, top)
    tl.store(sums + 1, tl.sum(tl.exp(values - top)))


@triton.jit
def _first_past(masses, target, COUNT: tl.constexpr):  # type: ignore[no-untyped-def]
    """The first entry at which the sum passes `target`. If rounding lets none pass, the last that has any mass."""
    place = tl.arange(0, COUNT)
    passing = tl.where((tl.cumsum(masses, 0) > target) & (masses > 0), place, COUNT)
    return tl.minimum(tl.min(passing), tl.max(tl.where(masses > 0, place, 0)))


@triton.jit
def _pick(  # type: ignore[no-untyped-def]
    logits, stride, factor, sums, uniform, chosen, log_probs, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    MOST: tl.constexpr, GREEDY: tl.constexpr,
):  # fmt: skip
    row, place, blocks = tl.program_id(0), tl.arange(0, MOST), (WIDTH + BLOCK - 1) // BLOCK
    tops = tl.load(sums + 2 * (row * blocks + place), mask=place < blocks, other=-float("inf"))
    top = tl.max(tops)
    masses = tl.load(sums + 2 * (row * blocks + place) + 1, mask=place < blocks, other=0) * tl.exp(tops - top)
    total = tl.sum(masses)
    if GREEDY:
        block = tl.argmax(tops, 0)
        values = _block(logits, stride, factor, block, WIDTH, BLOCK)
        at = tl.argmax(values, 0)
    else:
        target = tl.load(uniform + row) * total
        block = _first_past(masses, target, MOST)
        values = _block(logits, stride, factor, block, WIDTH, BLOCK)
        at = _first_past(tl.exp(values - top), target - tl.sum(tl.where(place < block, masses, 0.0)), BLOCK)
    tl.store(chosen + row, tl.minimum(block * BLOCK + at, WIDTH - 1))
    tl.store(log_probs + row, tl.sum(tl.where(tl.arange(0, BLOCK) == at, values, 0.0)) - top - tl.log(total))

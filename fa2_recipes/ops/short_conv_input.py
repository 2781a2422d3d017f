"""The gradient of `short_conv`'s input. The end of a shared beginning gets it from each sequence that has it."""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops.dispatch import by_device

_ROWS, _BLOCK = 16, 128


class Reads(NamedTuple):
    windows: Tensor
    """As `short_conv` takes them."""
    jumps: Tensor
    """The entries of the flat `windows` that lead to another place in the micro-batch, by the token that they name."""
    offsets: Tensor
    """Where the jumps to each block of tokens begin."""


def indices(windows: np.ndarray) -> list[np.ndarray]:
    """The fields of `Reads`, on the host."""
    tokens, width = windows.shape
    jumps = np.flatnonzero((windows >= 0) & (windows != np.arange(tokens)[:, None] - np.arange(width)))
    jumps = jumps[np.argsort(windows.flat[jumps], kind="stable")]
    offsets = np.searchsorted(windows.flat[jumps], np.arange(0, tokens + _ROWS, _ROWS))
    # One more entry, as a kernel takes no empty tensor.
    return [one.astype(np.int32) for one in (windows, np.append(jumps, 0), offsets)]


def reference(d_sums: Tensor, weight: Tensor, reads: Reads, dx: Tensor) -> None:
    total = d_sums.new_zeros(len(dx) + 1, dx.size(1), dtype=torch.float32)
    for rows, factors in zip(reads.windows.T, weight.flip(1).T.float(), strict=True):
        total.index_add_(0, rows + 1, d_sums * factors)
    dx.copy_(total[1:])


def kernel(d_sums: Tensor, weight: Tensor, reads: Reads, dx: Tensor) -> None:
    """`d_sums` is contiguous."""
    tokens, (channels, width) = len(dx), weight.shape
    _collect[(-(-channels // _BLOCK), -(-tokens // _ROWS))](
        d_sums, weight, *reads, dx, dx.stride(0), tokens,
        CHANNELS=channels, WIDTH=width, ROWS=_ROWS, BLOCK=_BLOCK, num_warps=2,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _collect(  # type: ignore[no-untyped-def]
    d_sums, weight, windows, jumps, offsets, dx, stride, tokens,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    block, channel = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token, is_channel = block * ROWS + tl.arange(0, ROWS), channel < CHANNELS
    last_factors = weight + channel * WIDTH + WIDTH - 1
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for back in tl.static_range(WIDTH):
        reader = token + back
        is_read = tl.load(windows + reader * WIDTH + back, mask=reader < tokens, other=-1) == token
        places = d_sums + reader[:, None] * CHANNELS + channel[None, :]
        grad = tl.load(places, mask=is_read[:, None] & is_channel[None, :], other=0).to(tl.float32)
        total += grad * tl.load(last_factors - back, mask=is_channel, other=0).to(tl.float32)[None, :]
    start, end = tl.load(offsets + block), tl.load(offsets + block + 1)
    # Every row of a micro-batch may jump to the end of a system turn, so several jumps are fetched at once.
    while start < end:
        for step in tl.static_range(4):
            jump = tl.load(jumps + start + step, mask=start + step < end, other=0).to(tl.int64)
            is_due = (tl.full((BLOCK,), start + step, start.dtype) < end) & is_channel
            row = tl.load(d_sums + jump // WIDTH * CHANNELS + channel, mask=is_due, other=0).to(tl.float32)
            row *= tl.load(last_factors - jump % WIDTH, mask=is_due, other=0).to(tl.float32)
            total += tl.where(token[:, None] == tl.load(windows + jump), row[None, :], 0.0)
        start += 4
    inside = (token < tokens)[:, None] & is_channel[None, :]
    tl.store(dx + token[:, None] * stride + channel[None, :], total, mask=inside)


fill = by_device(kernel, reference)

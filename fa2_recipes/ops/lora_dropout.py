"""LoRA's products under dropout. The masks are never stored: each kernel makes them again from a seed.

Several adapters of one rank may read the same input `x`, each through a mask of its own. `a` holds their A matrices,
one below the other, and `low` and `d_low` their low-rank images and those images' gradients, side by side.

Where the small products inside a kernel do not suit the device, a kernel only drops, and PyTorch multiplies.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops import tiles
from fa2_recipes.ops.dispatch import by_device

# A mask is a hash of the seed, the adapter, the row and the column. The steps are odd, and the two factors mix well.
_ADAPTER_STEP, _ROW_STEP, _COLUMN_STEP = tl.constexpr(0x3C6EF373), tl.constexpr(0x2545F491), tl.constexpr(0x61C88647)
_FIRST, _SECOND = tl.constexpr(0x21F0AAAD), tl.constexpr(0x735A2D97)
# The tokens of one program that sums A's gradient.
_PART = 1024


class Masks(NamedTuple):
    seed: int
    """From 0 to below 2**31."""
    rate: float
    adapters: int
    more: Tensor | None = None
    """One number on the device that is added to `seed`, modulo 2**31. A replayed pass gets its seed so."""

    @property
    def threshold(self) -> int:
        """A value is kept if its hash, as a signed number, is at least this."""
        return int((self.rate - 0.5) * 2**32)

    def factors(self, adapter: int, x: Tensor) -> Tensor:
        """For each value of `x`: 0 if it is dropped, else 1 / (1 - rate)."""

        def mix(bits: Tensor) -> Tensor:
            bits = bits % 2**32
            bits = (bits ^ bits >> 16) * _FIRST.value % 2**32
            return (bits ^ bits >> 15) * _SECOND.value % 2**32

        rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
        seed = self.seed if self.more is None else (self.seed + self.more.long()) % 2**31
        keys = mix(mix(rows * _ROW_STEP.value) + seed + adapter * _ADAPTER_STEP.value)
        return (mix(keys[:, None] + columns * _COLUMN_STEP.value).int() >= self.threshold) / (1 - self.rate)


def drop_reference(x: Tensor, masks: Masks, adapter: int, out: Tensor) -> None:
    """`out` is `x` as one adapter sees it."""
    out.copy_(x * masks.factors(adapter, x))


def project_reference(x: Tensor, a: Tensor, masks: Masks, scale: float, low: Tensor) -> None:
    for index, (own, image) in enumerate(zip(a.chunk(masks.adapters), low.chunk(masks.adapters, 1), strict=True)):
        image.copy_(scale * (x * masks.factors(index, x)) @ own.T.float())


def add_input_grad_reference(d_low: Tensor, a: Tensor, masks: Masks, dx: Tensor) -> None:
    pairs = enumerate(zip(d_low.float().chunk(masks.adapters, 1), a.float().chunk(masks.adapters), strict=True))
    dx.copy_(dx + sum(masks.factors(index, dx) * (grad @ own) for index, (grad, own) in pairs))


def a_grad_reference(d_low: Tensor, x: Tensor, masks: Masks) -> Tensor:
    """The gradient of `a`, in fp32."""
    return torch.cat(
        [grad.T @ (x * masks.factors(i, x)) for i, grad in enumerate(d_low.float().chunk(masks.adapters, 1))]
    )


def drop_kernel(x: Tensor, masks: Masks, adapter: int, out: Tensor, scale: float = 1.0) -> None:
    _drop[(len(x), -(-x.size(1) // 1024))](
        x, x.stride(0), out, out.stride(0), adapter, *_arguments(masks, scale), WIDTH=x.size(1), BLOCK=1024
    )


def project_kernel(x: Tensor, a: Tensor, masks: Masks, scale: float, low: Tensor) -> None:
    if not tiles.suits(x.device, x.dtype):
        for own, image, seen in zip(
            a.chunk(masks.adapters), low.chunk(masks.adapters, 1), _seen(x, masks), strict=True
        ):
            image.copy_(tiles.product(seen, own.T).mul_(scale / (1 - masks.rate)))
        return
    shape = _shape(masks, len(a), x.size(1))
    _project[(-(-len(x) // 32) * masks.adapters,)](
        *(x, x.stride(0), a, a.stride(0), low, low.stride(0), len(x), *_arguments(masks, scale)),
        ROWS=32,
        BLOCK=128 if shape["RANK"] <= 64 else 32,
        **shape,
    )


def add_input_grad_kernel(d_low: Tensor, a: Tensor, masks: Masks, dx: Tensor) -> None:
    if not tiles.suits(dx.device, dx.dtype):
        for index, (grad, own) in enumerate(zip(d_low.chunk(masks.adapters, 1), a.chunk(masks.adapters), strict=True)):
            term = torch.mm(grad, own)
            drop_kernel(term, masks, index, term)
            dx += term
        return
    _add_input_grad[(-(-len(dx) // 64) * -(-dx.size(1) // 128),)](
        *(d_low, d_low.stride(0), a, a.stride(0), dx, dx.stride(0), len(dx), *_arguments(masks)),
        ROWS=64,
        BLOCK=128,
        **_shape(masks, len(a), dx.size(1)),
    )


def a_grad_kernel(d_low: Tensor, x: Tensor, masks: Masks) -> Tensor:
    if not tiles.suits(x.device, x.dtype):
        pairs = zip(d_low.chunk(masks.adapters, 1), _seen(x, masks), strict=True)
        return torch.cat([tiles.product(grad.T, seen) for grad, seen in pairs]).div_(1 - masks.rate)
    tokens, width = x.shape
    sums = x.new_empty(-(-tokens // _PART), d_low.size(1), width, dtype=torch.float32)
    _a_grad[(-(-width // 64) * masks.adapters, len(sums))](
        *(d_low, d_low.stride(0), x, x.stride(0), sums, tokens, *_arguments(masks)),
        PART=_PART,
        ROWS=64,
        BLOCK=64,
        **_shape(masks, d_low.size(1), width),
    )
    return sums.sum(0)


def _seen(x: Tensor, masks: Masks) -> Iterator[Tensor]:
    """The values of `x` that each adapter keeps, in one buffer. They are not scaled, which would round them."""
    out = x.new_empty(x.shape)
    for adapter in range(masks.adapters):
        drop_kernel(x, masks, adapter, out, 1 - masks.rate)
        yield out


def _arguments(masks: Masks, scale: float = 1.0) -> tuple[int, Tensor | None, int, float]:
    return masks.seed, masks.more, masks.threshold, scale / (1 - masks.rate)


def _shape(masks: Masks, ranks: int, width: int) -> dict[str, int]:
    rank = ranks // masks.adapters
    return {"WIDTH": width, "COUNT": masks.adapters, "USED": rank, "RANK": max(1 << (rank - 1).bit_length(), 16)}


@triton.jit
def _mix(bits):  # type: ignore[no-untyped-def]
    bits = (bits ^ bits >> 16) * _FIRST
    return (bits ^ bits >> 15) * _SECOND


@triton.jit
def _keys(row, seed, more, adapter):  # type: ignore[no-untyped-def]
    start = seed.to(tl.uint32)
    if more is not None:
        start = (start + tl.load(more).to(tl.uint32)) & 0x7FFFFFFF
    adapters = (tl.zeros_like(row) + adapter).to(tl.uint32) * _ADAPTER_STEP
    return _mix(_mix(row.to(tl.uint32) * _ROW_STEP) + start + adapters)


@triton.jit
def _kept(keys, column, threshold):  # type: ignore[no-untyped-def]
    return _mix(keys + column.to(tl.uint32) * _COLUMN_STEP).to(tl.int32, bitcast=True) >= threshold


@triton.jit(do_not_specialize=["adapter", "seed", "threshold"])
def _drop(  # type: ignore[no-untyped-def]
    x, stride, out, out_stride, adapter, seed, more, threshold, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + row * stride + column, mask=column < WIDTH, other=0).to(tl.float32)
    kept = _kept(_keys(row + tl.arange(0, 1), seed, more, adapter), column, threshold)
    tl.store(out + row * out_stride + column, tl.where(kept, values * scale, 0.0), mask=column < WIDTH)


@triton.jit(do_not_specialize=["tokens", "seed", "threshold"])
def _project(  # type: ignore[no-untyped-def]
    x, stride, a, a_stride, low, low_stride, tokens, seed, more, threshold, scale, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, WIDTH: tl.constexpr, COUNT: tl.constexpr, USED: tl.constexpr, RANK: tl.constexpr,
):  # fmt: skip
    # The adapters of the same rows run side by side, so that all but one read `x` from the cache.
    adapter, row = (
        tl.program_id(0) % COUNT,
        (tl.program_id(0) // COUNT).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None],
    )
    rank, keys = tl.arange(0, RANK)[None, :], _keys(row, seed, more, adapter)
    image = tl.zeros((ROWS, RANK), tl.float32)
    for start in tl.range(0, WIDTH, BLOCK, num_stages=4):
        column = start + tl.arange(0, BLOCK)
        values = tl.load(x + row * stride + column[None, :], mask=(row < tokens) & (column < WIDTH)[None, :], other=0)
        in_a = (column < WIDTH)[:, None] & (rank < USED)
        weights = tl.load(a + (adapter * USED + rank) * a_stride + column[:, None], mask=in_a, other=0)
        image = tl.dot(tl.where(_kept(keys, column[None, :], threshold), values, tl.zeros_like(values)), weights, image)
    tl.store(low + row * low_stride + adapter * USED + rank, image * scale, mask=(row < tokens) & (rank < USED))


@triton.jit(do_not_specialize=["tokens", "seed", "threshold"])
def _add_input_grad(  # type: ignore[no-untyped-def]
    d_low, low_stride, a, a_stride, dx, stride, tokens, seed, more, threshold, scale, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, WIDTH: tl.constexpr, COUNT: tl.constexpr, USED: tl.constexpr, RANK: tl.constexpr,
):  # fmt: skip
    per_row, rank = (WIDTH + BLOCK - 1) // BLOCK, tl.arange(0, RANK)
    row = (tl.program_id(0) // per_row).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % per_row * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < tokens) & (column < WIDTH)
    total = tl.load(dx + row * stride + column, mask=inside, other=0).to(tl.float32)
    for adapter in tl.static_range(COUNT):
        own, used = adapter * USED + rank, rank < USED
        grad = tl.load(d_low + row * low_stride + own[None, :], mask=(row < tokens) & used[None, :], other=0)
        weights = tl.load(a + own[:, None] * a_stride + column, mask=used[:, None] & (column < WIDTH), other=0)
        total += tl.where(_kept(_keys(row, seed, more, adapter), column, threshold), scale * tl.dot(grad, weights), 0.0)
    tl.store(dx + row * stride + column, total, mask=inside)


@triton.jit(do_not_specialize=["tokens", "seed", "threshold"])
def _a_grad(  # type: ignore[no-untyped-def]
    d_low, low_stride, x, stride, sums, tokens, seed, more, threshold, scale, PART: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, WIDTH: tl.constexpr, COUNT: tl.constexpr, USED: tl.constexpr, RANK: tl.constexpr,
):  # fmt: skip
    adapter, column = tl.program_id(0) % COUNT, tl.program_id(0) // COUNT * BLOCK + tl.arange(0, BLOCK)[None, :]
    part, rank = tl.program_id(1).to(tl.int64), tl.arange(0, RANK)[:, None]
    total = tl.zeros((RANK, BLOCK), tl.float32)
    for start in tl.range(0, PART, ROWS, num_stages=3):
        row = part * PART + start + tl.arange(0, ROWS)
        in_low = (row < tokens)[None, :] & (rank < USED)
        grad = tl.load(d_low + row[None, :] * low_stride + adapter * USED + rank, mask=in_low, other=0)
        values = tl.load(x + row[:, None] * stride + column, mask=(row < tokens)[:, None] & (column < WIDTH), other=0)
        kept = _kept(_keys(row[:, None], seed, more, adapter), column, threshold)
        total = tl.dot(grad, tl.where(kept, values, tl.zeros_like(values)), total)
    place = ((part * COUNT + adapter) * USED + rank) * WIDTH + column
    tl.store(sums + place, total * scale, mask=(rank < USED) & (column < WIDTH))


drop = by_device(drop_kernel, drop_reference)
project = by_device(project_kernel, project_reference)
add_input_grad = by_device(add_input_grad_kernel, add_input_grad_reference)
a_grad = by_device(a_grad_kernel, a_grad_reference)

"""FlashAttention-2's backward pass over segments, for Hopper, whose matrix instructions that library does not use.

Tensors are `[tokens, heads, size]`, and `log_sums` is the forward kernel's `[heads, tokens]`. The queries that share a
key head are taken as one matrix, so that head's gradient is summed in fp32, and nothing is added atomically.
Its reference is autograd on eager attention.
"""

from typing import Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 64
_LOG2_E = tl.constexpr(1.4426950408889634)


class Segments(Protocol):
    """Each has at least as many keys as queries, and its last query sees its last key."""

    query_offsets: Tensor
    key_offsets: Tensor
    longest_query: int
    longest_key: int


def suits(device: torch.device, head_size: int) -> bool:
    """Where it was measured to beat FlashAttention-2's own."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) == (9, 0) and head_size in (64, 128)


def kernel(
    query: Tensor, key_value: Tensor, out: Tensor, log_sums: Tensor, segments: Segments, scale: float,
    window: int | None, d_out: Tensor, d_query: Tensor, d_key_value: Tensor,
) -> None:  # fmt: skip
    """`key_value` has the keys' heads, then the values'. `out`, `log_sums` and `d_out` are contiguous."""
    tokens, heads, size = query.shape
    key_heads, dots = key_value.size(1) // 2, torch.empty_like(log_sums)
    _dots[(-(-tokens * heads // 32),)](out, d_out, dots, tokens, HEADS=heads, SIZE=size, ROWS=32)
    key_blocks = -(-segments.longest_key // _BLOCK)
    blocks = key_blocks + -(-segments.longest_query * (heads // key_heads) // _BLOCK)
    # The blocks of keys take longest and come first. The blocks of queries fill the gaps that they leave.
    _backward[(blocks * (len(segments.key_offsets) - 1) * key_heads,)](
        *(query, query.stride(0), key_value, key_value.stride(0), d_out, log_sums, dots),
        *(d_query, d_query.stride(0), d_key_value, d_key_value.stride(0)),
        *(segments.query_offsets, segments.key_offsets, tokens, key_blocks, blocks, scale),
        KEY_HEADS=key_heads,
        GROUP=heads // key_heads,
        SIZE=size,
        WINDOW=window or 0,
        BLOCK=_BLOCK,
        num_stages=2,
    )


@triton.jit(do_not_specialize=["tokens"])
def _dots(out, d_out, dots, tokens, HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    place, inside = row[:, None] * SIZE + tl.arange(0, SIZE)[None, :], row // HEADS < tokens
    products = tl.load(out + place, mask=inside[:, None], other=0).to(tl.float32)
    products *= tl.load(d_out + place, mask=inside[:, None], other=0).to(tl.float32)
    tl.store(dots + row % HEADS * tokens + row // HEADS, tl.sum(products, 1), mask=inside)


@triton.jit(do_not_specialize=["tokens", "key_blocks", "blocks"])
def _backward(  # type: ignore[no-untyped-def]
    query, query_stride, key_value, key_stride, d_out, log_sums, dots, d_query, d_query_stride, d_key_value,
    d_key_stride, query_offsets, key_offsets, tokens, key_blocks, blocks, scale,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WINDOW: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    per_block = tl.num_programs(0) // blocks
    block, segment = tl.program_id(0) // per_block, tl.program_id(0) % per_block // KEY_HEADS
    head, column = tl.program_id(0) % KEY_HEADS, tl.arange(0, SIZE)[None, :]
    first_query, first_key = tl.load(query_offsets + segment), tl.load(key_offsets + segment)
    queries, keys = tl.load(query_offsets + segment + 1) - first_query, tl.load(key_offsets + segment + 1) - first_key
    first_query, first_key, borrowed = first_query.to(tl.int64), first_key.to(tl.int64), keys - queries
    query += first_query * query_stride + head * GROUP * SIZE
    d_out += (first_query * KEY_HEADS + head) * GROUP * SIZE
    log_sums += first_query + head * GROUP * tokens
    dots += first_query + head * GROUP * tokens
    key_value += first_key * key_stride + head * SIZE

    # A row is one query head of one token.
    if block < key_blocks:
        if block * BLOCK < keys:
            key = block * BLOCK + tl.arange(0, BLOCK)
            k, v = _keys(key_value, key_stride, key, keys, KEY_HEADS, SIZE)
            dk, dv = tl.zeros((BLOCK, SIZE), tl.float32), tl.zeros((BLOCK, SIZE), tl.float32)
            end = tl.minimum(queries, block * BLOCK + BLOCK + WINDOW - borrowed) if WINDOW else queries
            for start in range(tl.maximum(block * BLOCK - borrowed, 0) * GROUP, end * GROUP, BLOCK):
                row = start + tl.arange(0, BLOCK)
                q, dy, log_sum, dot = _rows(
                    query, query_stride, d_out, log_sums, dots, row, queries, tokens, KEY_HEADS, GROUP, SIZE
                )
                seen = _seen(row[None, :], key[:, None] - borrowed, GROUP, WINDOW)
                weights = _weights(tl.dot(k, tl.trans(q)), scale, log_sum[None, :], seen)
                dv = tl.dot(weights.to(dy.dtype), dy, dv)
                dk = tl.dot((weights * (tl.dot(v, tl.trans(dy)) - dot[None, :])).to(q.dtype), q, dk)
            d_keys = d_key_value + (first_key + key[:, None]) * d_key_stride + head * SIZE + column
            tl.store(d_keys, dk * scale, mask=key[:, None] < keys)
            tl.store(d_keys + KEY_HEADS * SIZE, dv, mask=key[:, None] < keys)
    else:
        first_row = (tl.cdiv(queries * GROUP, BLOCK) - 1 - (block - key_blocks)) * BLOCK
        if first_row >= 0:
            row = first_row + tl.arange(0, BLOCK)
            q, dy, log_sum, dot = _rows(
                query, query_stride, d_out, log_sums, dots, row, queries, tokens, KEY_HEADS, GROUP, SIZE
            )
            dq, token = tl.zeros((BLOCK, SIZE), tl.float32), row[:, None] // GROUP
            oldest = tl.maximum(first_row // GROUP + borrowed - WINDOW + 1, 0) if WINDOW else 0
            for start in range(oldest, tl.minimum((first_row + BLOCK - 1) // GROUP + borrowed + 1, keys), BLOCK):
                key = start + tl.arange(0, BLOCK)
                k, v = _keys(key_value, key_stride, key, keys, KEY_HEADS, SIZE)
                seen = _seen(row[:, None], key[None, :] - borrowed, GROUP, WINDOW)
                weights = _weights(tl.dot(q, tl.trans(k)), scale, log_sum[:, None], seen)
                dq = tl.dot((weights * (tl.dot(dy, tl.trans(v)) - dot[:, None])).to(k.dtype), k, dq)
            place = (first_query + token) * d_query_stride + (head * GROUP + row[:, None] % GROUP) * SIZE + column
            tl.store(d_query + place, dq * scale, mask=token < queries)


@triton.jit
def _keys(key_value, stride, key, keys, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr):  # type: ignore[no-untyped-def]
    places, inside = key_value + key[:, None].to(tl.int64) * stride + tl.arange(0, SIZE)[None, :], key[:, None] < keys
    return tl.load(places, mask=inside, other=0), tl.load(places + KEY_HEADS * SIZE, mask=inside, other=0)


@triton.jit
def _rows(  # type: ignore[no-untyped-def]
    query, stride, d_out, log_sums, dots, row, queries, tokens,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """Zeros past the segment's end, which add nothing to any gradient."""
    token, member = row // GROUP, row % GROUP
    inside, far = token < queries, token[:, None].to(tl.int64)
    column = member[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    return (
        tl.load(query + far * stride + column, mask=inside[:, None], other=0),
        tl.load(d_out + far * (KEY_HEADS * GROUP * SIZE) + column, mask=inside[:, None], other=0),
        tl.load(log_sums + member * tokens + token, mask=inside, other=0),
        tl.load(dots + member * tokens + token, mask=inside, other=0),
    )


@triton.jit
def _seen(row, key, GROUP: tl.constexpr, WINDOW: tl.constexpr):  # type: ignore[no-untyped-def]
    """`key` counts from the segment's first query."""
    return (row >= key * GROUP) & (row < (key + WINDOW) * GROUP) if WINDOW else row >= key * GROUP


@triton.jit
def _weights(scores, scale, log_sum, seen):  # type: ignore[no-untyped-def]
    return tl.where(seen, tl.exp2(scores * (scale * _LOG2_E) - log_sum * _LOG2_E), 0.0)

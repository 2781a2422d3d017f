"""FlashAttention-2's backward pass over segments.

It serves where `attention_forward` does, and for sinks. A key head's gradient is summed in fp32, and nothing is added
atomically. Its reference is autograd on eager attention.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops.segments import LOG2_E, Segments, load_keys, logits, reach, tile, visible


def kernel(
    query: Tensor, key_value: Tensor, out: Tensor, logsumexp: Tensor, segments: Segments, scale: float,
    window: int | None, softcap: float | None, d_out: Tensor, d_query: Tensor, d_key_value: Tensor,
) -> None:  # fmt: skip
    """Fills `d_query` and `d_key_value`. `out`, `logsumexp` and `d_out` are contiguous."""
    tokens, heads, size = query.shape
    key_heads, dots = key_value.size(1) // 2, torch.empty_like(logsumexp)
    rows, settings = min(4096 // size, 32), tile(query.device, size)
    _dots[(-(-tokens * heads // rows),)](out, d_out, dots, tokens, HEADS=heads, SIZE=size, ROWS=rows)
    key_blocks = -(-segments.longest_key // settings["BLOCK"])
    blocks = key_blocks + -(-segments.longest_query * (heads // key_heads) // settings["BLOCK"])
    # The blocks of keys take longest and come first. The blocks of queries fill the gaps that they leave.
    _backward[(blocks * (len(segments.key_offsets) - 1) * key_heads,)](
        *(query, query.stride(0), key_value, key_value.stride(0), d_out, logsumexp, dots),
        *(d_query, d_query.stride(0), d_key_value, d_key_value.stride(0)),
        *(segments.query_offsets, segments.key_offsets, tokens, key_blocks, blocks, scale, window, softcap),
        *reach(segments, window),
        KEY_HEADS=key_heads,
        GROUP=heads // key_heads,
        SIZE=size,
        **settings,
    )


@triton.jit(do_not_specialize=["tokens"])
def _dots(out, d_out, dots, tokens, HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    place, inside = row[:, None] * SIZE + tl.arange(0, SIZE)[None, :], row // HEADS < tokens
    products = tl.load(out + place, mask=inside[:, None], other=0).to(tl.float32)
    products *= tl.load(d_out + place, mask=inside[:, None], other=0).to(tl.float32)
    tl.store(dots + row % HEADS * tokens + row // HEADS, tl.sum(products, 1), mask=inside)


@triton.jit(do_not_specialize=["tokens", "key_blocks", "blocks", "window"])
def _backward(  # type: ignore[no-untyped-def]
    query, query_stride, key_value, key_stride, d_out, logsumexp, dots, d_query, d_query_stride, d_key_value,
    d_key_stride, query_offsets, key_offsets, tokens, key_blocks, blocks, scale, window, softcap, ahead, behind,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    per_block = tl.num_programs(0) // blocks
    block, segment = tl.program_id(0) // per_block, tl.program_id(0) % per_block // KEY_HEADS
    head, column = tl.program_id(0) % KEY_HEADS, tl.arange(0, SIZE)[None, :]
    first_query, first_key = tl.load(query_offsets + segment), tl.load(key_offsets + segment)
    queries, keys = tl.load(query_offsets + segment + 1) - first_query, tl.load(key_offsets + segment + 1) - first_key
    first_query, first_key, borrowed = first_query.to(tl.int64), first_key.to(tl.int64), keys - queries
    query += first_query * query_stride + head * GROUP * SIZE
    d_out += (first_query * KEY_HEADS + head) * GROUP * SIZE
    logsumexp += first_query + head * GROUP * tokens
    dots += first_query + head * GROUP * tokens
    key_value += first_key * key_stride + head * SIZE

    # A row is one query head of one token.
    if block < key_blocks:
        if block * BLOCK < keys:
            key = block * BLOCK + tl.arange(0, BLOCK)
            k, v = load_keys(key_value, key_stride, key, keys, KEY_HEADS, SIZE)
            dk, dv = tl.zeros((BLOCK, SIZE), tl.float32), tl.zeros((BLOCK, SIZE), tl.float32)
            end = queries
            if window is not None:
                end = tl.minimum(queries, block * BLOCK + BLOCK + window - borrowed)
            if behind is None:
                earliest, lead = block * BLOCK - borrowed, 0
            else:
                own = key[:, None] - borrowed
                lead = tl.load(behind + first_query + own, mask=(own >= 0) & (own < queries), other=0)
                earliest = tl.min(own - lead)
            for start in range(tl.maximum(earliest, 0) * GROUP, end * GROUP, BLOCK):
                row = start + tl.arange(0, BLOCK)
                q, dy, lse, dot = _rows(
                    query, query_stride, d_out, logsumexp, dots, row, queries, tokens, KEY_HEADS, GROUP, SIZE
                )
                seen = visible(row[None, :], key[:, None] - borrowed, lead, window, GROUP)
                weights, capped = _weights(tl.dot(k, tl.trans(q)), scale, softcap, lse[None, :], seen)
                dv = tl.dot(weights.to(dy.dtype), dy, dv)
                dk = tl.dot((weights * capped * (tl.dot(v, tl.trans(dy)) - dot[None, :])).to(q.dtype), q, dk)
            d_keys = d_key_value + (first_key + key[:, None]) * d_key_stride + head * SIZE + column
            tl.store(d_keys, dk * scale, mask=key[:, None] < keys)
            tl.store(d_keys + KEY_HEADS * SIZE, dv, mask=key[:, None] < keys)
    else:
        first_row = (tl.cdiv(queries * GROUP, BLOCK) - 1 - (block - key_blocks)) * BLOCK
        if first_row >= 0:
            row = first_row + tl.arange(0, BLOCK)
            q, dy, lse, dot = _rows(
                query, query_stride, d_out, logsumexp, dots, row, queries, tokens, KEY_HEADS, GROUP, SIZE
            )
            dq, token = tl.zeros((BLOCK, SIZE), tl.float32), row[:, None] // GROUP
            oldest = 0
            if window is not None:
                oldest = tl.maximum(first_row // GROUP + borrowed - window + 1, 0)
            if ahead is None:
                newest, further = (first_row + BLOCK - 1) // GROUP, 0
            else:
                further = tl.load(ahead + first_query + token, mask=token < queries, other=0)
                newest = tl.max(token + further)
            for start in range(oldest, tl.minimum(newest + borrowed + 1, keys), BLOCK):
                key = start + tl.arange(0, BLOCK)
                k, v = load_keys(key_value, key_stride, key, keys, KEY_HEADS, SIZE)
                seen = visible(row[:, None], key[None, :] - borrowed, further, window, GROUP)
                weights, capped = _weights(tl.dot(q, tl.trans(k)), scale, softcap, lse[:, None], seen)
                dq = tl.dot((weights * capped * (tl.dot(dy, tl.trans(v)) - dot[:, None])).to(k.dtype), k, dq)
            place = (first_query + token) * d_query_stride + (head * GROUP + row[:, None] % GROUP) * SIZE + column
            tl.store(d_query + place, dq * scale, mask=token < queries)


@triton.jit
def _rows(  # type: ignore[no-untyped-def]
    query, stride, d_out, logsumexp, dots, row, queries, tokens,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """Zeros past the segment's end, which add nothing to any gradient."""
    token, member = row // GROUP, row % GROUP
    inside, far = token < queries, token[:, None].to(tl.int64)
    column = member[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    return (
        tl.load(query + far * stride + column, mask=inside[:, None], other=0),
        tl.load(d_out + far * (KEY_HEADS * GROUP * SIZE) + column, mask=inside[:, None], other=0),
        tl.load(logsumexp + member * tokens + token, mask=inside, other=0),
        tl.load(dots + member * tokens + token, mask=inside, other=0),
    )


@triton.jit
def _weights(scores, scale, softcap, lse, seen):  # type: ignore[no-untyped-def]
    """The softmax's weights, and the derivative of the soft cap."""
    scores, derivative = logits(scores, scale, softcap)
    return tl.where(seen, tl.exp2(scores - lse * LOG2_E), 0.0), derivative

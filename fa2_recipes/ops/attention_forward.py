"""FlashAttention-2's forward pass over segments.

It serves on Hopper, and for what the installed kernels lack: heads of 512, soft-capping, and images whose tokens see
each other both ways. Its reference is eager attention.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops.segments import LOG2_E, Segments, is_faster, load_keys, logits, reach, tile, visible


def kernel(
    query: Tensor, key_value: Tensor, segments: Segments, scale: float, window: int | None, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """The output, and the softmax's logsumexp as `[heads, tokens]`."""
    tokens, heads, size = query.shape
    key_heads, settings = key_value.size(1) // 2, tile(query.device, size)
    if is_faster(query.device, query.dtype, size):
        settings = settings | {"num_stages": 3}
    out, logsumexp = query.new_empty(query.shape), query.new_empty(heads, tokens, dtype=torch.float32)
    blocks = -(-segments.longest_query * (heads // key_heads) // settings["BLOCK"])
    _forward[(blocks * (len(segments.key_offsets) - 1) * key_heads,)](
        *(query, query.stride(0), key_value, key_value.stride(0), out, logsumexp),
        *(segments.query_offsets, segments.key_offsets, tokens, blocks, scale, window, softcap),
        reach(segments, window)[0],
        KEY_HEADS=key_heads,
        GROUP=heads // key_heads,
        SIZE=size,
        **settings,
    )
    return out, logsumexp


@triton.jit(do_not_specialize=["tokens", "blocks", "window"])
def _forward(  # type: ignore[no-untyped-def]
    query, query_stride, key_value, key_stride, out, logsumexp, query_offsets, key_offsets, tokens, blocks, scale,
    window, softcap, ahead, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    per_block = tl.num_programs(0) // blocks
    block, segment = tl.program_id(0) // per_block, tl.program_id(0) % per_block // KEY_HEADS
    head, column = tl.program_id(0) % KEY_HEADS, tl.arange(0, SIZE)[None, :]
    first_query, first_key = tl.load(query_offsets + segment), tl.load(key_offsets + segment)
    queries, keys = tl.load(query_offsets + segment + 1) - first_query, tl.load(key_offsets + segment + 1) - first_key
    key_value += first_key.to(tl.int64) * key_stride + head * SIZE
    # The last rows see the most keys, so they start first.
    first_row, borrowed = (tl.cdiv(queries * GROUP, BLOCK) - 1 - block) * BLOCK, keys - queries
    if first_row >= 0:
        row = first_row + tl.arange(0, BLOCK)
        token, own_head, inside = (
            first_query.to(tl.int64) + row // GROUP,
            head * GROUP + row % GROUP,
            row < queries * GROUP,
        )
        q = tl.load(query + (token * query_stride + own_head * SIZE)[:, None] + column, mask=inside[:, None], other=0)
        # The top starts finite, because a row may see no key of the first block.
        top, mass = tl.full((BLOCK,), -1e30, tl.float32), tl.zeros((BLOCK,), tl.float32)
        total = tl.zeros((BLOCK, SIZE), tl.float32)
        if window is None:
            # Every row sees all keys of these blocks, so they need no mask.
            oldest = (first_row // GROUP + borrowed + 1) // BLOCK * BLOCK
            for start in range(0, oldest, BLOCK):
                k, v = load_keys(key_value, key_stride, start + tl.arange(0, BLOCK), keys, KEY_HEADS, SIZE)
                top, mass, total = _added(logits(tl.dot(q, tl.trans(k)), scale, softcap)[0], v, top, mass, total)
        else:
            oldest = tl.maximum(first_row // GROUP + borrowed - window + 1, 0)
        if ahead is None:
            newest, lead = (first_row + BLOCK - 1) // GROUP, 0
        else:
            lead = tl.load(ahead + token, mask=inside, other=0)[:, None]
            newest = tl.max(row[:, None] // GROUP + lead)
        for start in range(oldest, tl.minimum(newest + borrowed + 1, keys), BLOCK):
            key = start + tl.arange(0, BLOCK)
            k, v = load_keys(key_value, key_stride, key, keys, KEY_HEADS, SIZE)
            scores, _ = logits(tl.dot(q, tl.trans(k)), scale, softcap)
            seen = visible(row[:, None], key[None, :] - borrowed, lead, window, GROUP)
            top, mass, total = _added(tl.where(seen, scores, -float("inf")), v, top, mass, total)
        mass = tl.where(inside, mass, 1.0)
        place = ((token * KEY_HEADS * GROUP + own_head) * SIZE)[:, None] + column
        tl.store(out + place, total / mass[:, None], mask=inside[:, None])
        tl.store(logsumexp + own_head * tokens + token, (top + tl.log2(mass)) / LOG2_E, mask=inside)


@triton.jit
def _added(scores, values, top, mass, total):  # type: ignore[no-untyped-def]
    """The running softmax, after one more block of keys."""
    higher = tl.maximum(top, tl.max(scores, 1))
    shrink, weights = tl.exp2(top - higher), tl.exp2(scores - higher[:, None])
    return higher, mass * shrink + tl.sum(weights, 1), tl.dot(weights.to(values.dtype), values, total * shrink[:, None])

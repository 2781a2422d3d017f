"""Attention of one new token for each request, over keys and values that lie anywhere in a cache.

The cache is `[slots, heads, size]`, with the keys' heads and then the values'. The requests of a tile begin alike, and
that beginning is read once for all of them. A second launch joins the parts by their logsumexp, adds the new token, and
stores its key and value.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops.dispatch import by_device
from fa2_recipes.ops.movable import Movable, pointer
from fa2_recipes.ops.segments import LOG2_E, logits

TILE = 8
"""The most requests in a tile."""
_MOST_SPLITS = 16
# The reference gathers about so many tokens at a time, which stay in a CPU's cache.
_GATHERED = 2048


@dataclass
class Pages:
    """Where each request's tokens lie. All tensors but `tiles` and `slots` have one integer for each request."""

    slots: Movable
    """The slot of each token, for one request after another, as int32."""
    starts: Tensor
    """Where a request's tokens begin in `slots`."""
    positions: Tensor
    """That of the new token."""
    active: Tensor
    """0 for a request that has ended, or that only pads the batch. It stores nothing, and its output means nothing."""
    shared: Tensor
    """How many first tokens a request has in common with its tile. 0 if it is in none."""
    tiles: Tensor
    """`[tiles, TILE]`: the requests of each, and then -1."""

    @functools.cached_property
    def gathers(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """For the reference: groups of requests of like length, their slots, and how far back each of those lies."""
        order, found = self.active.nonzero()[:, 0], []
        order = order[self.positions[order].argsort(descending=True)]
        while len(order):
            width = int(self.positions[order[0]]) + 1
            rows, order = order.tensor_split([max(_GATHERED // width, 1)])
            back = self.positions[rows, None] - torch.arange(width, device=rows.device)
            places = self.starts[rows, None] + self.positions[rows, None] - back.clamp(min=0)
            found.append((rows, self.slots.tensor[places].flatten(), back[:, None, None]))
        return found


def reference(
    query: Tensor, key_value: Tensor, cache: Movable, pages: Pages, scale: float, window: int | None,
    softcap: float | None, sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    active, out = pages.active.bool(), query.new_zeros(query.shape)
    cache.tensor[pages.slots.tensor[(pages.starts + pages.positions)[active]]] = key_value[active]
    for rows, slots, back in pages.gathers:
        key, value = cache.tensor.index_select(0, slots).float().unflatten(0, (len(rows), -1)).chunk(2, dim=2)
        grouped = query[rows].float().unflatten(1, (key.size(2), -1)) * scale
        # One head at a time, a batched product reads the gathered values where they lie.
        scores = torch.stack([torch.bmm(q, k.mT) for q, k in zip(grouped.unbind(1), key.unbind(2), strict=True)], 1)
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        scores.masked_fill_((back < 0) | (back >= (window or 2**31)), -torch.inf)
        weights = scores.softmax(3)
        if sinks is not None:
            weights *= (scores.logsumexp(3, keepdim=True) - sinks.float().view(key.size(2), -1, 1)).sigmoid()
        heads = [torch.bmm(w, v) for w, v in zip(weights.unbind(1), value.unbind(2), strict=True)]
        out[rows] = torch.cat(heads, 1).to(out.dtype)
    return out


def kernel(
    query: Tensor, key_value: Tensor, cache: Movable, pages: Pages, scale: float, window: int | None,
    softcap: float | None, sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    rows, heads, size = query.shape
    key_heads = key_value.size(1) // 2
    shape = {"KEY_HEADS": key_heads, "GROUP": heads // key_heads, "SIZE": size, "WIDE": triton.next_power_of_2(size)}
    settings = _settings(query.device, query.element_size(), shape["WIDE"], shape["GROUP"])
    # With few requests, the keys are cut into more parts, so that the whole GPU has work.
    splits = min(max(256 // (rows * key_heads), 2), _MOST_SPLITS)
    parts = query.new_empty(rows, heads, 2 * splits, size, dtype=torch.float32)
    logsumexps, out = parts.new_empty(parts.shape[:3]), query.new_empty(query.shape)
    where = cache.address, pages.slots.address, pages.starts, pages.positions, pages.active, pages.shared
    tiles = len(pages.tiles) * (TILE // settings["MEMBERS"])
    _parts[(tiles + rows, key_heads, splits)](
        query,
        query.stride(0),
        *where,
        pages.tiles,
        tiles,
        parts,
        logsumexps,
        scale,
        window,
        softcap,
        **shape,
        **settings,
    )
    inputs = query, query.stride(0), key_value, key_value.stride(0), *where, parts, logsumexps, splits, sinks
    _join[(rows, heads)](
        *inputs, scale, softcap, out, MOST=2 * _MOST_SPLITS, num_warps=shape["WIDE"] // 64 or 1, **shape
    )
    return out


@functools.cache
def _settings(device: torch.device, value_bytes: int, size: int, group: int) -> dict[str, int]:
    """As many keys and as many requests of a tile at a time as the registers and the shared memory hold."""
    properties: Any = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    room = properties.shared_memory_per_block_optin if properties else 2**17
    head_bytes = value_bytes * size
    block = next((keys for keys in ((128, 64, 32) if value_bytes == 2 else (32,)) if 6 * keys * head_bytes <= room), 16)
    lanes = triton.next_power_of_2(group)
    members = max(min(2**14 // head_bytes // lanes, TILE), 1)
    return {
        "BLOCK": block,
        "MEMBERS": members,
        "LANES": lanes,
        "TILE_ROWS": max(members * lanes, 16),
        "OWN_ROWS": max(lanes, 16),
        "num_stages": 1 if 6 * block * head_bytes > room else 2 if block == 128 else 3,
    }


@triton.jit(do_not_specialize=["tile_count", "window"])
def _parts(  # type: ignore[no-untyped-def]
    query, stride, cache_address, slots_address, starts, positions, active, shared, tiles, tile_count, parts,
    logsumexps, scale, window, softcap, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    WIDE: tl.constexpr, BLOCK: tl.constexpr, MEMBERS: tl.constexpr, LANES: tl.constexpr, TILE_ROWS: tl.constexpr,
    OWN_ROWS: tl.constexpr,
):  # fmt: skip
    item, splits = tl.program_id(0), tl.num_programs(2)
    cache, slots = pointer(cache_address, query.dtype.element_ty), pointer(slots_address, tl.int32)
    if item < tile_count:
        leader = tl.load(tiles + item * MEMBERS)
        if leader >= 0:
            member = tl.arange(0, TILE_ROWS) // LANES
            _part(
                tl.load(tiles + item * MEMBERS + member, mask=member < MEMBERS, other=-1), 0, tl.load(shared + leader),
                splits, query, stride, cache, slots + tl.load(starts + leader), positions, parts, logsumexps, scale,
                window, softcap, KEY_HEADS, GROUP, SIZE, WIDE, BLOCK, LANES, TILE_ROWS,
            )  # fmt: skip
    else:
        row = item - tile_count
        if tl.load(active + row) != 0:
            _part(
                tl.where(tl.arange(0, OWN_ROWS) < LANES, row, -1), tl.load(shared + row), tl.load(positions + row),
                0, query, stride, cache, slots + tl.load(starts + row), positions, parts, logsumexps, scale,
                window, softcap, KEY_HEADS, GROUP, SIZE, WIDE, BLOCK, LANES, OWN_ROWS,
            )  # fmt: skip


@triton.jit
def _part(  # type: ignore[no-untyped-def]
    row, first, end, first_part, query, stride, cache, slots, positions, parts, logsumexps, scale, window, softcap,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
    LANES: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """This program's share of the keys from `first` to `end`, for the query heads of one key head in each `row`."""
    head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    lane, column = tl.arange(0, ROWS) % LANES, tl.arange(0, WIDE)[None, :]
    inside, own_head = (row >= 0) & (lane < GROUP), head * GROUP + lane
    cells = inside[:, None] & (column < SIZE)
    q = tl.load(query + (row * stride + own_head * SIZE)[:, None] + column, mask=cells, other=0)
    if window is not None:
        oldest = tl.load(positions + row, mask=inside, other=2**30).to(tl.int32) - window + 1
        first = tl.maximum(first, tl.min(oldest))
    share = tl.cdiv(tl.maximum(end - first, 0), splits * BLOCK) * BLOCK
    first = (first + split * share).to(tl.int32)
    end = tl.minimum(end, first + share).to(tl.int32)
    # The top starts finite, because a row may see no key of a block.
    top, mass = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, WIDE), tl.float32)
    for start in range(first, end, BLOCK):
        key = start + tl.arange(0, BLOCK)
        slot = tl.load(slots + key, mask=key < end, other=0).to(tl.int64)
        places = cache + (slot * (2 * KEY_HEADS * SIZE) + head * SIZE)[:, None] + column
        known = (key < end)[:, None] & (column < SIZE)
        k, v = tl.load(places, mask=known, other=0), tl.load(places + KEY_HEADS * SIZE, mask=known, other=0)
        scores, _ = logits(tl.dot(q, tl.trans(k), input_precision="ieee"), scale, softcap)
        scores = tl.where((key < end)[None, :], scores, -float("inf"))
        if window is not None:
            scores = tl.where(key[None, :] >= oldest[:, None], scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        shrink, weights = tl.exp2(top - higher), tl.exp2(scores - higher[:, None])
        top, mass = higher, mass * shrink + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * shrink[:, None], input_precision="ieee")
    place, is_empty = (row * KEY_HEADS * GROUP + own_head) * 2 * splits + first_part + split, mass == 0
    mass = tl.where(is_empty, 1.0, mass)
    tl.store(logsumexps + place, tl.where(is_empty, -float("inf"), top + tl.log2(mass)), mask=inside)
    tl.store(parts + place[:, None] * SIZE + column, total / mass[:, None], mask=cells & ~is_empty[:, None])


@triton.jit(do_not_specialize=["splits"])
def _join(  # type: ignore[no-untyped-def]
    query, query_stride, key_value, key_stride, cache_address, slots_address, starts, positions, active, shared, parts,
    logsumexps, splits, sinks, scale, softcap, out, MOST: tl.constexpr, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr,
    SIZE: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    row, head, column, part = tl.program_id(0), tl.program_id(1), tl.arange(0, WIDE), tl.arange(0, MOST)
    inside, is_active, new = column < SIZE, tl.load(active + row) != 0, key_value + row * key_stride
    own = head // GROUP * SIZE + column
    q = tl.load(query + row * query_stride + head * SIZE + column, mask=inside, other=0).to(tl.float32)
    k, v = tl.load(new + own, mask=inside, other=0), tl.load(new + KEY_HEADS * SIZE + own, mask=inside, other=0)
    score, _ = logits(tl.sum(q * k.to(tl.float32)), scale, softcap)
    place = (row * KEY_HEADS * GROUP + head) * 2 * splits + part
    count = tl.where(tl.load(shared + row) > 0, 2 * splits, splits)
    found = tl.load(logsumexps + place, mask=is_active & (part < count), other=-float("inf"))
    top = tl.maximum(tl.max(found), score)
    weights, weight = tl.exp2(found - top), tl.exp2(score - top)
    known = (found > -float("inf"))[:, None] & inside[None, :]
    values = tl.load(parts + place[:, None] * SIZE + column[None, :], mask=known, other=0)
    mass = tl.sum(weights) + weight
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + head).to(tl.float32) * LOG2_E - top)
    total = tl.sum(values * weights[:, None], 0) + weight * v.to(tl.float32)
    tl.store(out + (row * KEY_HEADS * GROUP + head) * SIZE + column, total / mass, mask=inside)
    if is_active & (head % GROUP == 0):
        slot = tl.load(pointer(slots_address, tl.int32) + tl.load(starts + row) + tl.load(positions + row))
        cell = pointer(cache_address, k.dtype) + slot.to(tl.int64) * (2 * KEY_HEADS * SIZE) + own
        tl.store(cell, k, mask=inside)
        tl.store(cell + KEY_HEADS * SIZE, v, mask=inside)


attend = by_device(kernel, reference)

"""What the two attention kernels share.

Tensors are `[tokens, heads, size]`, and `key_value` has the keys' heads, then the values'. The queries that share a key
head are taken as one matrix, whose rows are the query heads of one token after another.
"""

import functools
from typing import Any, Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops import tiles

LOG2_E = tl.constexpr(1.4426950408889634)


class Segments(Protocol):
    """Each has at least as many keys as queries, and its last query sees its last key."""

    query_offsets: Tensor
    key_offsets: Tensor
    longest_query: int
    longest_key: int

    def both_ways(self, window: int | None) -> Any:
        """None, or the runs of queries that see each other in both directions."""


def reach(segments: Segments, window: int | None) -> tuple[Tensor | None, Tensor | None]:
    """For each query, how many tokens of its run lie ahead and behind. None compiles the causal kernels."""
    runs = segments.both_ways(window)
    return runs.reach if runs else (None, None)


def suits(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    return device.type == "cuda" and tiles.suits(device, dtype) and head_size in (64, 128, 256, 512)


@functools.cache
def is_faster(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Where both kernels were measured to beat FlashAttention-2, which does not use Hopper's matrix instructions."""
    return suits(device, dtype, head_size) and torch.cuda.get_device_capability(device) == (9, 0) and head_size <= 128


@functools.cache
def tile(device: torch.device, head_size: int) -> dict[str, int]:
    """The largest block of rows whose matrices fit in the GPU's shared memory, and the launch settings for it."""
    properties: Any = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    room = properties.shared_memory_per_block_optin if properties else 2**18
    block = next((rows for rows in (64, 32) if 13 * rows * head_size <= room), 16)
    stages = 2 if 13 * block * head_size <= room else 1
    return {"BLOCK": block, "num_stages": stages, "num_warps": 8 if block * head_size > 64 * 128 else 4}


@triton.jit
def load_keys(key_value, stride, key, keys, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr):  # type: ignore[no-untyped-def]
    places, inside = key_value + key[:, None].to(tl.int64) * stride + tl.arange(0, SIZE)[None, :], key[:, None] < keys
    return tl.load(places, mask=inside, other=0), tl.load(places + KEY_HEADS * SIZE, mask=inside, other=0)


@triton.jit
def visible(row, key, lead, window, GROUP: tl.constexpr):  # type: ignore[no-untyped-def]
    """`key` counts from the segment's first query. It may lie `lead` tokens after the row's own."""
    seen = row >= (key - lead) * GROUP
    if window is not None:
        seen &= row < (key + window) * GROUP
    return seen


@triton.jit
def logits(scores, scale, softcap):  # type: ignore[no-untyped-def]
    """The softmax's inputs in base 2, and their derivative by the scaled scores."""
    if softcap is not None:
        tanh = 2 * tl.sigmoid(scores * (2 * scale / softcap)) - 1
        result, derivative = tanh * (softcap * LOG2_E), 1 - tanh * tanh
    else:
        result, derivative = scores * (scale * LOG2_E), 1.0
    return result, derivative

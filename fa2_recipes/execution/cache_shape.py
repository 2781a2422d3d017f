"""What a model must remember of each request while it generates. Needs no weights."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from fa2_recipes.attention.delta import Heads
from fa2_recipes.execution.delta_nets import DeltaNets

if TYPE_CHECKING:
    from fa2_recipes.fused.fused_model import FusedModel

Entries = dict[Hashable, tuple[tuple[int, ...], torch.dtype]]
"""For each of the cache's tensors, the shape and the dtype of one entry."""


@dataclass(frozen=True)
class CacheShape:
    per_token: Entries
    """The keys and values of each attention layer that has its own."""
    per_request: Entries
    """The state of each delta net, and the last inputs of its convolution."""

    @classmethod
    def of(cls, base: Any, fused: "FusedModel", dtype: torch.dtype) -> "CacheShape":
        text, states = base.config.get_text_config(), dict[Hashable, Any]()
        for module in DeltaNets(base).modules:
            heads = Heads.of(text)
            states["tail", module.layer_idx] = (text.linear_conv_kernel_dim - 1, sum(heads.widths)), dtype
            states["state", module.layer_idx] = (heads.values, heads.value_size, heads.key_size), torch.float32
        return cls({block.cache_name: (block.cache_entry, dtype) for block in fused.attention_blocks()}, states)

    def nbytes(self, tokens: int, requests: int) -> int:
        kinds = ((tokens, self.per_token), (requests, self.per_request))
        return sum(n * math.prod(shape) * dtype.itemsize for n, entries in kinds for shape, dtype in entries.values())

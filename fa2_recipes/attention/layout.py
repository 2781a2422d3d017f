"""Which tokens of a packed micro-batch attend to which."""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import embedding_bag


class Layout:
    """The queries are cut into segments. Each sees its keys: the tokens of its whole sequence, in order.

    A sequence that begins like an earlier one borrows that one's keys, so its segment has more keys than queries.
    The causal mask aligns at the end: the last query sees every key.
    """

    def __init__(
        self, query_lengths: list[int], keys: list[np.ndarray], device: torch.device, in_cache: bool = False
    ) -> None:
        """`keys` index the micro-batch's own tokens, or with `in_cache` the slots of a cache."""
        self.query_lengths, self.device = query_lengths, device
        self.continued = [int(k[-q - 1]) if len(k) > q else -1 for q, k in zip(query_lengths, keys, strict=True)]
        """For each segment, the last token that it borrows, or -1."""
        self.key_lengths = [len(sequence) for sequence in keys]
        self.query_offsets = upload(np.cumsum([0, *self.query_lengths], dtype=np.int32), device)
        self.key_offsets = upload(np.cumsum([0, *self.key_lengths], dtype=np.int32), device)
        self.longest_query, self.longest_key = max(self.query_lengths), max(self.key_lengths)
        self.shares_keys = in_cache or self.key_lengths != self.query_lengths
        if self.shares_keys:
            index = np.concatenate(keys)
            self.index = upload(index, device)
        if self.shares_keys and not in_cache:
            self.uses = upload(np.argsort(index, kind="stable"), device)
            self.use_offsets = upload(np.pad(np.bincount(index).cumsum(), (1, 0)), device)

    def gather(self, states: torch.Tensor) -> torch.Tensor:
        """Keys or values by token, laid out by segment."""
        if not self.shares_keys:
            return states
        # An autograd function costs the host as much as a launch.
        return _Gather.apply(states, self) if states.requires_grad else states.index_select(0, self.index)


class _Gather(torch.autograd.Function):
    """Indexing would add a shared token's gradients in half precision and in any order. A bag adds them in fp32.

    `ops.row_sums` is faster, but the packed path must run where there is no Triton.
    """

    @staticmethod
    def forward(ctx: Any, states: torch.Tensor, layout: Layout) -> torch.Tensor:
        ctx.layout = layout
        return states.index_select(0, layout.index)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        summed = embedding_bag(ctx.layout.uses, gradient.flatten(1), ctx.layout.use_offsets[:-1], mode="sum")
        return summed.view(-1, *gradient.shape[1:]), None


def upload(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copies to the device without waiting for the work that is queued there."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor

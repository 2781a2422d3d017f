"""Which tokens of a packed micro-batch attend to which."""

from collections.abc import Collection
from functools import cached_property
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
        self._both_ways: dict[str, BothWays] = {}
        if self.shares_keys:
            index = np.concatenate(keys)
            self.index = upload(index, device)
        if self.shares_keys and not in_cache:
            self.uses = upload(np.argsort(index, kind="stable"), device)
            self.use_offsets = upload(np.pad(np.bincount(index).cumsum(), (1, 0)), device)

    def see_both_ways(self, places: np.ndarray, layer_types: Collection[str]) -> None:
        """In layers of these types, each run of neighbours among the queries at `places` also sees its later tokens."""
        self._both_ways = dict.fromkeys(layer_types, BothWays(self, places))

    def both_ways(self, window: int | None) -> "BothWays | None":
        """The runs that see both ways in a layer with this window, if there are any."""
        return self._both_ways.get("sliding_attention" if window else "full_attention")

    def gather(self, states: torch.Tensor) -> torch.Tensor:
        """Keys or values by token, laid out by segment."""
        if not self.shares_keys:
            return states
        # An autograd function costs the host as much as a launch.
        return _Gather.apply(states, self) if states.requires_grad else states.index_select(0, self.index)


class BothWays:
    """Runs of queries, such as an image's tokens, that see each other in both directions.

    A window still hides the keys that lie too far back, and none that lie ahead.
    """

    def __init__(self, layout: Layout, places: np.ndarray) -> None:
        self._places, self._device = places, layout.device
        self._query_offsets, self._key_offsets = (
            np.cumsum([0, *one]) for one in (layout.query_lengths, layout.key_lengths)
        )
        begins = (np.diff(places, prepend=-2) > 1) | np.isin(places, self._query_offsets)
        self._starts, self._lengths = places[begins], np.diff(np.flatnonzero(begins), append=len(places))

    @cached_property
    def reach(self) -> tuple[torch.Tensor, torch.Tensor]:
        """For each query: how many tokens of its run lie after it, and how many before. Our kernels read these."""
        ahead, behind = np.zeros((2, self._query_offsets[-1]), np.int32)
        behind[self._places] = self._places - np.repeat(self._starts, self._lengths)
        ahead[self._places] = np.repeat(self._lengths - 1, self._lengths) - behind[self._places]
        return upload(ahead, self._device), upload(behind, self._device)

    @cached_property
    def apart(self) -> tuple[torch.Tensor, Layout]:
        """The runs' queries, and a segment for each run. Its `index` picks the gathered keys up to the run's end."""
        segments = np.searchsorted(self._query_offsets, self._starts, side="right") - 1
        ends = self._key_offsets[segments + 1] - self._query_offsets[segments + 1] + self._starts + self._lengths
        keys = [np.arange(first, end) for first, end in zip(self._key_offsets[segments], ends, strict=True)]
        return upload(self._places, self._device), Layout(self._lengths.tolist(), keys, self._device, in_cache=True)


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

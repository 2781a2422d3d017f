"""Keeps the frozen tower's features in the host's memory, so that an image is encoded once."""

from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

# This share of the room goes to the images that came last.
_RECENT = 0.25


class FeatureCache:
    """Holds `limit` bytes at most.

    The first images stay for good: in a shuffled epoch over more images than fit, evicting would lose each before its
    next turn. The later ones take turns in the rest of the room, which serves a step's reference, policy and answers.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._pool = limit, ThreadPoolExecutor(1, "features")
        self._values: dict[str, Future[Tensor]] = {}
        self._recent: OrderedDict[str, int] = OrderedDict()
        self._kept_bytes = self._recent_bytes = 0

    def __contains__(self, digest: str) -> bool:
        return digest in self._values

    def get(self, digest: str, device: torch.device) -> Tensor:
        if digest in self._recent:
            self._recent.move_to_end(digest)
        values = self._values[digest].result()
        return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values

    def put(self, digest: str, features: Tensor) -> None:
        """Does not wait for the device: a thread takes the copy once it has arrived."""
        self._values[digest] = self._on_host(features)
        if self._kept_bytes + features.nbytes <= (1 - _RECENT) * self._limit:
            self._kept_bytes += features.nbytes
            return
        self._recent[digest] = features.nbytes
        self._recent_bytes += features.nbytes
        while self._kept_bytes + self._recent_bytes > self._limit:
            oldest, size = self._recent.popitem(last=False)
            self._recent_bytes -= size
            del self._values[oldest]

    def _on_host(self, features: Tensor) -> Future[Tensor]:
        if not features.is_cuda:
            done: Future[Tensor] = Future()
            # A view would keep the features of its whole batch.
            done.set_result(features.clone())
            return done
        pinned, arrived = features.to("cpu", non_blocking=True), torch.cuda.Event(blocking=True)
        arrived.record()
        return self._pool.submit(_unpinned, pinned, arrived)


def _unpinned(pinned: Tensor, arrived: torch.cuda.Event) -> Tensor:
    """Pinned memory is scarce, and comes in powers of two."""
    arrived.synchronize()
    return torch.empty(pinned.shape, dtype=pinned.dtype).copy_(pinned)

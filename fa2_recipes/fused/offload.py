"""Keeps the inputs of recomputed layers in the host's memory. The copies run beside the layers' own work."""

import functools

import torch
from torch import Tensor


class Offloader:
    """A stack: the backward pass takes the tensors back in the opposite order. One copy is under way at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stack: list[Tensor] = []
        self._source: Tensor | None = None
        if device.type == "cuda":
            # Made once: finding the stream and making an event take the host longer than starting a copy.
            self._main, self._side = torch.cuda.current_stream(device), _side_stream(device)
            self._written, self._copied = torch.cuda.Event(), torch.cuda.Event()

    def push(self, tensor: Tensor) -> int:
        """Starts the copy to the host. Returns the number by which `pop` gives the tensor back."""
        self._stack.append(self._copy(tensor, torch.device("cpu")))
        return len(self._stack) - 1

    def pop(self, number: int) -> Tensor:
        del self._stack[number + 1 :]
        self.prefetch()
        self.wait()
        tensor = self._stack.pop()
        self.prefetch()
        return tensor

    def prefetch(self) -> None:
        """Starts to bring back the tensor that is needed next."""
        if self._stack and self._stack[-1].device != self._device:
            self._stack[-1] = self._copy(self._stack[-1], self._device)

    def wait(self) -> None:
        """Makes later kernels wait for the copy. Until then its source is held, so that nothing overwrites it."""
        if self._source is not None:
            self._copied.wait(self._main)
            self._source = None

    def _copy(self, source: Tensor, device: torch.device) -> Tensor:
        if source.device == device:
            return source
        self.wait()
        target = torch.empty(source.shape, dtype=source.dtype, device=device, pin_memory=device.type == "cpu")
        self._written.record(self._main)
        self._written.wait(self._side)
        torch.cuda.set_stream(self._side)
        try:
            target.copy_(source, non_blocking=True)
        finally:
            torch.cuda.set_stream(self._main)
        self._copied.record(self._side)
        self._source = source
        return target


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)

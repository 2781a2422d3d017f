"""Reads and decodes images in threads, before the GPU needs them."""

import itertools
import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from fa2_recipes.batching.sequences import Media
from fa2_recipes.system import hardware

Pixels = dict[str, Tensor]
"""The processor's tensors for one image."""

_MOST_THREADS = 8
# Decoded images that wait take about so many bytes at most, whatever the size of a step.
_MOST_BYTES = 2**31


class ImageReader:
    def __init__(self) -> None:
        self._device = device = hardware.device()
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._threads = min(max(cores - 1, 1), _MOST_THREADS)
        self._pool = ThreadPoolExecutor(self._threads, "images", _begin_thread, (device,))
        self._waiting: dict[str, Media] = {}
        self._begun: dict[str, Future[Pixels]] = {}
        self._largest = 0

    def expect(self, media: Iterable[Media]) -> None:
        """Starts on these images, in this order, and forgets any others."""
        wanted = {image.digest: image for image in media}
        for digest in self._begun.keys() - wanted.keys():
            self._begun.pop(digest).cancel()
        self._waiting = {digest: image for digest, image in wanted.items() if digest not in self._begun}
        self._fill()

    def take(self, media: list[Media]) -> list[Pixels]:
        """The tensors of distinct images, on the host. An image that was not expected is read now."""
        futures = [self._begun.pop(one.digest) if one.digest in self._begun else self._begin(one) for one in media]
        found = [future.result() for future in futures]
        self._largest = max(self._largest, *(sum(values.nbytes for values in one.values()) for one in found))
        self._fill()
        return found

    def _fill(self) -> None:
        most = _MOST_BYTES // self._largest if self._largest else self._threads
        for image in list(itertools.islice(self._waiting.values(), max(most - len(self._begun), 0))):
            self._begun[image.digest] = self._begin(image)

    def _begin(self, image: Media) -> Future[Pixels]:
        self._waiting.pop(image.digest, None)
        return self._pool.submit(_read, image, self._device.type == "cuda")


def _begin_thread(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # Otherwise each of these threads would start as many more as there are cores.
        torch.set_num_threads(1)


def _read(image: Media, pins: bool) -> Pixels:
    tensors = {name: torch.as_tensor(values) for name, values in image.content.inputs().items()}
    return {name: values.pin_memory() if pins else values for name, values in tensors.items()}

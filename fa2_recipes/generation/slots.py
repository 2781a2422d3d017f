"""Keeps count of who uses each block of the cache. A block holds one token, so a shared prompt is never copied."""

import numpy as np


class Slots:
    def __init__(self, count: int) -> None:
        self.users = np.zeros(count, np.int32)
        self._free, self.free = np.arange(count, dtype=np.int32)[::-1].copy(), count

    def take(self, count: int) -> np.ndarray:
        """`count` free slots, each with one user from now on."""
        assert 0 <= count <= self.free
        self.free -= count
        return self.share(self._free[self.free : self.free + count][::-1])

    def share(self, slots: np.ndarray) -> np.ndarray:
        """Adds a user to each."""
        self.users[slots] += 1
        return slots.copy()

    def release(self, slots: np.ndarray) -> None:
        self.users[slots] -= 1
        unused = slots[self.users[slots] == 0]
        self._free[self.free : self.free + len(unused)] = unused[::-1]
        self.free += len(unused)

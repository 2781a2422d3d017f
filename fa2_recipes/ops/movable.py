"""A tensor that a recorded CUDA graph still finds after it was freed and allocated elsewhere."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Movable(NamedTuple):
    """A kernel gets only `address`, one int64 on the device that stays in place and holds `tensor.data_ptr()`."""

    tensor: Tensor
    address: Tensor


@triton.jit
def pointer(address, dtype: tl.constexpr):  # type: ignore[no-untyped-def]
    """The start of a `Movable`'s tensor. PyTorch aligns its allocations, and the hint lets loads be wide."""
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(dtype)), 16)

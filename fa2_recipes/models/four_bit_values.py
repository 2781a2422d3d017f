"""Dequantizes a weight that is stored in bitsandbytes' 4 bits, with the same result on every device."""

import copy

import torch
from bitsandbytes.functional import QuantState, dequantize_4bit
from torch import Tensor


def values(packed: Tensor, state: QuantState, dtype: torch.dtype) -> Tensor:
    """The dense weight in `dtype`.

    A block of weights may run over the end of a row, but bitsandbytes' kernel for CPUs with AVX-512 counts the blocks
    row by row, and then takes wrong scales. So it is given the weight as one row.
    """
    one_row = copy.copy(state)
    one_row.shape, one_row.dtype = torch.Size([1, state.shape.numel()]), dtype
    return dequantize_4bit(packed, one_row).view(state.shape)

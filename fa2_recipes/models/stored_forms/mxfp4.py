"""MXFP4, in which gpt-oss's experts are published: 4-bit floats, and a power of two for each 32 of them."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

NAME = "MXFP4"
# By the low three bits of a value. The fourth is its sign.
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_EXPONENT_BIAS = 127


def parts(keys: Collection[str]) -> dict[str, tuple[str, str]]:
    names = (key.removesuffix("_blocks") for key in keys if key.endswith("_blocks"))
    return {name: (f"{name}_blocks", f"{name}_scales") for name in names if f"{name}_scales" in keys}


def dequantize(values: Tensor, scales: Tensor, settings: dict[str, Any], dtype: torch.dtype) -> Tensor:
    """From bytes shaped (experts, out, in / 32, 16) to the model's stack, which is (experts, in, out)."""
    if values.dim() != 4 or values.shape[:3] != scales.shape or {values.dtype, scales.dtype} != {torch.uint8}:
        raise ValueError(f"its {tuple(values.shape)} blocks and {tuple(scales.shape)} scales are not gpt-oss's layout")
    magnitudes = torch.tensor(_MAGNITUDES, device=values.device)
    table, byte = torch.cat([magnitudes, -magnitudes]), torch.arange(256, device=values.device)
    # In each byte the low half comes first.
    pairs = torch.stack([table[byte & 15], table[byte >> 4]], dim=1)
    count, outputs, blocks, size = values.shape
    dense = values.new_empty((count, 2 * blocks * size, outputs), dtype=dtype)
    for out, expert, exponents in zip(dense, values, scales, strict=True):
        factors = (exponents.float() - _EXPONENT_BIAS).exp2()
        out.copy_(pairs[expert.int()].mul_(factors[..., None, None]).flatten(1).T)
    return dense

"""FP8 with a scale for each block of weights, as Qwen and DeepSeek publish it, or with one for each matrix."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

NAME = "FP8"
_SCALES = "_scale_inv"


def parts(keys: Collection[str]) -> dict[str, tuple[str, str]]:
    return {key: (key, key + _SCALES) for key in keys if key + _SCALES in keys}


def dequantize(values: Tensor, scales: Tensor, settings: dict[str, Any], dtype: torch.dtype) -> Tensor:
    """`values` is a matrix or a stack of them. The blocks at its edges may be cut short."""
    rows, columns = values.shape[-2:]
    height, width = settings.get("weight_block_size", (128, 128)) or (rows, columns)
    matrices, grid = values.view(-1, rows, columns), (-(-rows // height), -(-columns // width))
    if not (values.is_floating_point() and scales.is_floating_point()):
        raise ValueError(f"it has {values.dtype} values and {scales.dtype} scales, and both should be floats")
    if scales.numel() != len(matrices) * grid[0] * grid[1]:
        raise ValueError(f"its {tuple(scales.shape)} scales do not fit blocks of {height} by {width}")
    dense = torch.empty_like(matrices, dtype=dtype)
    for out, matrix, scale in zip(dense, matrices, scales.float().view(-1, *grid), strict=True):
        spread = scale.repeat_interleave(height, 0)[:rows].repeat_interleave(width, 1)[:, :columns]
        out.copy_(matrix.float().mul_(spread))
    return dense.view(values.shape)

"""Runs LoRA layers as three matrix products while a model generates.

A decoding step is bound by the host, which spends most of it in PEFT's wrapper and in dequantizing each weight again.
The adapter is not merged, as most of it would round away in a half-precision weight.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn.functional import linear

from fa2_recipes.architecture import replaced_forwards
from fa2_recipes.fused.linear import Linear, uncovered


def in_place_of_lora(model: nn.Module, dtype: torch.dtype, room: int) -> AbstractContextManager[None]:
    """For passes without a gradient or dropout, on whole weights. DoRA and other variants stay as they are.

    Args:
        model: Its weights are read now, and are not changed.
        dtype: That of the arithmetic.
        room: The bytes that dequantized weights may take. The layers that do not fit stay as they are.
    """
    forwards: dict[nn.Module, Any] = {}
    for layer in (Linear(module) for module in model.modules() if isinstance(module, LoraLayer)):
        is_plain = type(base := layer.base) in (nn.Linear, Linear4bit) and layer.rank and layer.magnitude is None
        if not is_plain or any(uncovered([layer])) or layer.module.disable_adapters or layer.module.merged:
            continue
        weight = base.weight
        if isinstance(base, Linear4bit):
            if (room := room - base.in_features * base.out_features * dtype.itemsize) < 0:
                continue
            weight = dequantize_4bit(weight.data, weight.quant_state)
        down, up = (half.weight.detach().to(dtype) for half in layer.halves)
        bias = None if base.bias is None else base.bias.detach().to(dtype)
        forwards[layer.module] = partial(_product, weight.detach().to(dtype), bias, down, up.T, layer.scale)
    return replaced_forwards(forwards)


def _product(weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float, x: Tensor) -> Tensor:
    rows = x.flatten(0, -2)
    return linear(rows, weight, bias).addmm_(linear(rows, down), up, alpha=scale).view(*x.shape[:-1], -1)

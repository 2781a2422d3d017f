"""Runs LoRA layers as three matrix products while a model generates or scores.

A decoding step is bound by the host, which spends most of it in PEFT's wrapper and in dequantizing each weight again.
The adapter is not merged, as most of it would round away in a half-precision weight.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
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
from fa2_recipes.models.eight_bit import EightBitLinear

_QUANTIZED = (Linear4bit, EightBitLinear)


def adding_before_rounding(model: nn.Module, dtype: torch.dtype | None) -> AbstractContextManager[None]:
    """In half precision, keeps a small adapter from rounding away. Takes no memory, and needs whole weights."""
    return in_place_of_lora(model, dtype, 0, fused=True) if dtype and dtype.itemsize == 2 else nullcontext()


def in_place_of_lora(model: nn.Module, dtype: torch.dtype, room: int, *, fused: bool) -> AbstractContextManager[None]:
    """For passes without a gradient or dropout, on whole weights. Variants other than DoRA stay as they are.

    Args:
        model: Its weights are read now, and are not changed.
        dtype: That of the arithmetic.
        room: The bytes that dequantized weights may take. Those that do not fit are dequantized at each call.
        fused: Add LoRA's term inside the base's product, as the fused blocks do. PEFT adds it to the rounded output,
            where most of a small term is lost. A sampler must do as its trainer does, or it samples another model.
    """
    forwards: dict[nn.Module, Any] = {}
    for layer in (Linear(module) for module in model.modules() if isinstance(module, LoraLayer)):
        is_plain = type(base := layer.base) in (nn.Linear, *_QUANTIZED) and layer.rank
        if not is_plain or any(uncovered([layer])) or layer.module.disable_adapters or layer.module.merged:
            continue
        is_kept = True
        if isinstance(base, _QUANTIZED):
            is_kept = (room := room - base.in_features * base.out_features * dtype.itemsize) >= 0
        down, up = (half.weight.detach() for half in layer.halves)
        bias = None if base.bias is None else base.bias.detach().to(dtype)
        kept = _dense(base, dtype) if is_kept else None
        halves = (layer.scale * down).to(dtype), up.to(dtype)
        if layer.magnitude is None:
            forwards[layer.module] = partial(_product, fused, base, kept, bias, *halves)
        elif fused:
            with torch.autocast(down.device.type, enabled=False):
                norm = torch.addmm(_dense(base, torch.float32), up.float(), down.float(), alpha=layer.scale).norm(dim=1)
            gain = layer.magnitude.weight.detach() / norm
            forwards[layer.module] = partial(_scaled, partial(_product, True, base, kept, None, *halves), gain, bias)
    return replaced_forwards(forwards)


def _dense(base: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(base, Linear4bit):
        return dequantize_4bit(base.weight.data, base.weight.quant_state).to(dtype)
    return (base.dense() if isinstance(base, EightBitLinear) else base.weight).to(dtype)


def _scaled(product: Callable[[Tensor], Tensor], gain: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    """DoRA scales each output to its trained magnitude."""
    out = product(x)
    return (out * gain if bias is None else torch.addcmul(bias, out, gain)).to(out.dtype)


def _product(
    fused: bool, base: Any, kept: Tensor | None, bias: Tensor | None, down: Tensor, up: Tensor, x: Tensor
) -> Tensor:
    rows, weight = x.flatten(0, -2).to(down.dtype), _dense(base, down.dtype) if kept is None else kept
    if fused:
        out = linear(linear(rows, down), up).addmm_(rows, weight.T)
        out = out if bias is None else out.add_(bias)
    else:
        out = linear(rows, weight, bias).addmm_(linear(rows, down), up.T)
    return out.view(*x.shape[:-1], -1)

"""Computes experts that have an adapter or 4-bit weights, in plain PyTorch, for every path and for generation.

PEFT would add the adapter to a copy of the half-precision weights. That rounds a small adapter away, and the backward
pass keeps the copy of every layer. Here the adapter has products of its own, and no dense copy is kept.
"""

from functools import partial
from typing import Any

import torch
from bitsandbytes.functional import dequantize_4bit
from torch import Tensor, nn
from torch.nn.functional import grouped_mm, pad

from fa2_recipes.inspection import internals
from fa2_recipes.models import experts

Lora = tuple[str, Tensor, Tensor, float]
"""The name of a stack, and one adapter's A, B and scale."""


def install(model: nn.Module) -> None:
    """From here on the model's experts are computed by this module. Its weights and their names do not change."""
    for _, module in experts.modules(model):
        stacks = experts.stacks(module)
        adapters: list[Any] = [stack.adapter for stack in stacks if stack.adapter]
        for adapter in adapters:
            adapter.forward = partial(_hand_down, adapter)
        if adapters or any(stack.quant_state for stack in stacks):
            stacks[0].owner.forward = partial(_forward, stacks[0].owner)


def sort_by_expert(chosen: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts the flattened `[tokens, active experts]` choices of a router, without waiting for the device.

    Returns their order, the place of each choice in that order, and where the choices of each expert end.
    """
    ids, order = chosen.flatten().sort(stable=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return order, places, torch.searchsorted(ids, torch.arange(1, count + 1, device=ids.device), out_int32=True)


def idle_experts(ends: Tensor) -> Tensor:
    """A `[experts, 1, 1]` mask of those that no token chose.

    Their weights' gradients must be zeroed: on Blackwell GPUs, `grouped_mm` gives stale values for a sum over no rows.
    """
    return (ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None]


def _hand_down(wrapper: Any, *inputs: Tensor, loras: tuple[Lora, ...] = ()) -> Tensor:
    """The wrappers of one module are nested. Each adds its adapters, and calls the next."""
    if wrapper.disable_adapters and wrapper.merged:
        wrapper.unmerge()
    for name in () if wrapper.disable_adapters or wrapper.merged else wrapper.active_adapters:
        if name in wrapper.lora_A:
            a, b = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight
            loras += ((wrapper.parameter_name, a, b, wrapper.scaling[name]),)
    return wrapper.base_layer(*inputs, loras=loras)


def _forward(owner: Any, x: Tensor, chosen: Tensor, weights: Tensor, loras: tuple[Lora, ...] = ()) -> Tensor:
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    first, last = experts.stacks(owner)
    order, places, ends = sort_by_expert(chosen, first.shape[0])
    ids = chosen.flatten()[order]

    def project(rows: Tensor, stack: experts.Stack) -> Tensor:
        rows = rows.to(dtype)
        if stack.quant_state:
            y = _FourBitProduct.apply(rows, stack, ends)
        else:
            y = _product(rows, _by_input(stack, stack.weight.to(dtype)), ends)
        if owner.has_bias:
            y = y + getattr(owner, f"{stack.name}_bias").to(dtype)[ids]
        for name, a, b, scale in loras:
            y = y.add(_adapter_product(rows, a, b, ends), alpha=scale) if name == stack.name else y
        return y

    # Each choice gets a row of its own, so that the backward pass adds a token's gradients in a fixed order.
    rows = x[:, None].expand(-1, chosen.size(1), -1).flatten(0, 1).index_select(0, order)
    y = internals.finish_experts(owner, project(internals.activate_experts(owner, project(rows, first)), last), ids)
    return (y.index_select(0, places).view(*chosen.shape, -1) * weights[..., None].to(dtype)).sum(1).to(x.dtype)


def _product(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    if weights.requires_grad and torch.is_grad_enabled():
        # The hook goes on a view, as on a parameter it would stay.
        weights = weights.view_as(weights)
        weights.register_hook(lambda grad: grad.masked_fill(idle_experts(ends), 0))
    return grouped_mm(rows, weights, offs=ends)


def _by_input(stack: experts.Stack, dense: Tensor) -> Tensor:
    """As `[experts, in, out]`."""
    return dense if stack.is_transposed else dense.mT


def _adapter_product(rows: Tensor, a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    count = len(ends)
    # The kernel wants rows of a multiple of 16 bytes.
    missing = -(len(a) // count) % 8
    a = pad(a.to(rows.dtype).view(count, -1, a.size(1)), (0, 0, 0, missing))
    b = pad(b.to(rows.dtype).view(len(b), -1, count).permute(2, 0, 1), (0, missing)).contiguous()
    return _product(_product(rows, a.mT, ends), b.mT, ends)


def _dequantized(stack: experts.Stack, dtype: torch.dtype) -> Tensor:
    return _by_input(stack, dequantize_4bit(stack.weight.data, stack.quant_state).to(dtype).view(stack.shape))


class _FourBitProduct(torch.autograd.Function):
    """The backward pass dequantizes the stack again."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, stack: experts.Stack, ends: Tensor) -> Tensor:
        ctx.stack, ctx.ends = stack, ends
        return grouped_mm(rows, _dequantized(stack, rows.dtype), offs=ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grouped_mm(grad.contiguous(), _dequantized(ctx.stack, grad.dtype).mT, offs=ctx.ends), None, None

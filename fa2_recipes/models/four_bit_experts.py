"""Stacks of experts in NF4. transformers and bitsandbytes quantize linear layers only.

A stack becomes one NF4 matrix with double quantization. Its bytes stay under the parameter's own name, and its
`QuantState` is also in the module's `quant_states`, since FSDP replaces the parameter.
"""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from bitsandbytes.nn import Params4bit
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from fa2_recipes.inspection.architecture import overridden
from fa2_recipes.models import experts
from fa2_recipes.models.experts import Stack
from fa2_recipes.system import hardware

_BLOCK = 64


def obstacle(stack: Stack) -> str | None:
    """Why a stack cannot be held in 4 bits, or None if it can."""
    if stack.shape[-1] % _BLOCK:
        return f"their width is no multiple of {_BLOCK}"
    return "one layer's are more than bitsandbytes' kernels can count" if stack.shape.numel() >= 2**31 else None


@contextmanager
def quantizing(stored_as: str | None = None) -> Iterator[None]:
    """Inside, `from_pretrained` quantizes each stack as it arrives, so that only one is dense at a time.

    `stored_as` is the 4-bit type that the experts were published in. They get the same codes again, and their scales
    are not quantized a second time.
    """
    kind = stored_as or "nf4"

    def on_weight(module: Any, name: str, weight: Any) -> Params4bit | None:
        if not getattr(weight, "_is_hf_initialized", False) or weight.dim() != 3:
            return None
        if not any(stack.name == name and not obstacle(stack) for stack in experts.stacks(module)):
            return None
        values, state = quantize_4bit(
            weight.data.flatten(0, 1), blocksize=_BLOCK, compress_statistics=not stored_as, quant_type=kind
        )
        vars(module).setdefault("quant_states", {})[name] = state
        packed = Params4bit(values, quant_state=state, quant_type=kind, bnb_quantized=True)
        vars(packed)["_is_hf_initialized"] = True
        hardware.trim_heap()
        return packed

    with register_module_parameter_registration_hook(on_weight) as handle:
        # Ahead of a strategy's hook, which cuts the result down to a shard.
        hooks: Any = handle.hooks_dict_ref()
        hooks.move_to_end(handle.id, last=False)
        yield


def dequantized(stack: Stack, dtype: torch.dtype, device: torch.device | str | None = None) -> Tensor:
    """A new tensor with the values that `stack` computes with, whether it is 4-bit or dense."""
    if stack.quant_state is None:
        return stack.weight.detach().to(device, dtype, copy=True)
    state = copy.copy(stack.quant_state)
    state.dtype, state.state2 = dtype, copy.copy(state.state2)
    if device is not None:
        state.to(device)
    return dequantize_4bit(stack.weight.data.to(device), state).view(stack.shape)


def placeholders(model: nn.Module) -> AbstractContextManager[None]:
    """Inside, each 4-bit stack shows its dense shape, from which PEFT sizes an adapter. It takes no memory."""
    packed = (stack for _, stack in experts.all_stacks(model) if stack.quant_state)
    empty = ((stack, torch.zeros((), device=stack.weight.device).expand(stack.shape)) for stack in packed)
    return overridden(*((stack.owner, stack.name, nn.Parameter(one, requires_grad=False)) for stack, one in empty))

"""Finds the experts and the routers of a mixture of experts, whether or not they are adapted or quantized.

transformers keeps one projection of all of a layer's experts in one 3-D parameter, called a stack here.

    for name, module in experts.modules(model):
        gate_up, down = experts.stacks(module)
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from bitsandbytes.functional import QuantState
from peft.tuners.lora.layer import ParamWrapper
from torch import nn

from fa2_recipes.inspection.architecture import largest

_STACKS = ("gate_up_proj", "up_proj", "down_proj")
_ROUTERS = ("gate", "router", "shared_expert_gate")


@dataclass(frozen=True)
class Stack:
    """A view of one stack. It holds no tensor itself, so it stays right when FSDP replaces the parameter."""

    owner: Any
    """transformers' module of experts, inside any wrappers."""
    name: str
    """The parameter's name in `owner`."""
    adapter: ParamWrapper | None
    """PEFT's layer for this stack. Its A reads as (experts, rank, in), and its B as (out, rank, experts)."""

    @property
    def weight(self) -> nn.Parameter:
        """The dense values, or the packed bytes if there is a `quant_state`."""
        return getattr(self.owner, self.name)

    @property
    def quant_state(self) -> QuantState | None:
        """Of a 4-bit stack: NF4 in blocks of 64, shaped as a matrix of `shape[0] * shape[1]` rows."""
        return getattr(self.owner, "quant_states", {}).get(self.name)

    @property
    def shape(self) -> torch.Size:
        """(experts, out, in), or (experts, in, out) if `is_transposed`."""
        if state := self.quant_state:
            count = self.owner.num_experts
            return torch.Size((count, state.shape[0] // count, state.shape[1]))
        return getattr(self.weight, "ds_shape", self.weight.shape)

    @property
    def is_transposed(self) -> bool:
        return self.owner.is_transposed


def stacks(module: Any) -> list[Stack]:
    """The stacks of a module of experts or of PEFT's wrapper around one, with `down_proj` last. Else none."""
    adapters = {}
    while isinstance(module, ParamWrapper):
        adapters[module.parameter_name], module = module, module.base_layer
    # transformers gives this attribute to the modules that its registry of expert kernels can run.
    if "is_transposed" not in vars(module) or not hasattr(module, "num_experts"):
        return []
    names = (name for name in _STACKS if isinstance(getattr(module, name, None), torch.Tensor))
    return [Stack(module, name, adapters.get(name)) for name in names]


def modules(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each layer's module of experts as the layer calls it, which is PEFT's outermost wrapper if it has an adapter."""
    for name, module in model.named_modules():
        if not name.endswith(".base_layer") and stacks(module):
            yield name, module


def all_stacks(model: nn.Module) -> Iterator[tuple[str, Stack]]:
    """Each stack, under the name that its parameter has without an adapter."""
    return ((f"{name}.{stack.name}", stack) for name, module in modules(model) for stack in stacks(module))


def by_expert(count: int, a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of PEFT's A as (experts, rank, in), and of its B as (experts, out, rank)."""
    return a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)


def router_layers(model: nn.Module) -> list[str]:
    """The names of the linear layers that choose or weigh experts. Many routers are bare parameters, and have none."""
    routers = (
        (f"{parent}.{name}", child)
        for parent, block in model.named_modules()
        if hasattr(block, "experts")
        for name, child in block.named_children()
        if name in _ROUTERS
    )
    layers = (layer for name, router in routers for layer in router.named_modules(prefix=name))
    return [name for name, layer in layers if isinstance(layer, nn.Linear)]


def active(config: Any) -> int | None:
    """The number of experts that each token uses, by the config of a text model. None for a dense model."""
    if not getattr(config, "enable_moe_block", True):
        return None
    return next(filter(None, (largest(config, name) for name in ("num_experts_per_tok", "top_k_experts"))), None)

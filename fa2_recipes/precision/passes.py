"""Sees which dtypes the first forward pass of each kind really computes in."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode


@dataclass
class Pass:
    autocast: torch.dtype | None = None
    kernels: set[torch.dtype] = field(default_factory=set)
    """The dtypes of q, k and v at the attention kernels."""
    products: set[torch.dtype] = field(default_factory=set)
    """The dtypes of the batched products that eager attention is made of."""
    fp8: set[tuple[int, ...]] = field(default_factory=set)
    """The inputs and outputs of each weight that was multiplied by in FP8."""


class _Calls(TorchFunctionMode):
    """Looks at the arguments of PyTorch's functions, so it needs to know neither the model nor its attention code."""

    def __init__(self, seen: Pass) -> None:
        super().__init__()
        self.seen = seen

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "_scaled_mm":
            self.seen.fp8.add(tuple(args[1].shape))
        is_kernel = "attention" in name or "attn" in name
        if is_kernel or name in ("embedding", "matmul"):
            tensors = [value for value in (*args, *(kwargs or {}).values()) if isinstance(value, torch.Tensor)][:3]
            device = tensors[0].device.type if tensors else "cpu"
            autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
            # Autocast casts for PyTorch's own functions after this point. Other kernels get what they are given.
            cast = autocast if name in ("scaled_dot_product_attention", "matmul") else None
            dtypes = {cast or tensor.dtype for tensor in tensors}
            if name == "embedding":
                self.seen.autocast = autocast
            elif is_kernel:
                self.seen.kernels |= dtypes
            elif tensors[0].dim() == 4:
                self.seen.products |= dtypes
        return func(*args, **(kwargs or {}))


def frozen_shapes(model: Any) -> set[tuple[int, ...]]:
    """The inputs and outputs of each frozen linear layer but the head, and of those siblings that can be merged."""
    shapes: set[tuple[int, ...]] = set()
    head = model.get_output_embeddings()
    of_head = set(head.modules()) if head is not None else set()
    for parent in model.modules():
        merged: set[tuple[int, ...]] = set()
        for layer in (getattr(child, "base_layer", child) for child in parent.children()):
            if isinstance(layer, nn.Linear) and not layer.weight.requires_grad and layer not in of_head:
                inputs, outputs = layer.in_features, layer.out_features
                merged |= {(inputs, outputs), *((i, o + outputs) for i, o in merged if i == inputs)}
        shapes |= merged
    return shapes


class PassWatcher:
    """Records the first policy, reference and evaluation pass, until it is closed."""

    def __init__(self, model: nn.Module, reference: nn.Module | None) -> None:
        self.passes: dict[str, Pass] = {}
        self._reference = reference
        self._calls: _Calls | None = None
        self._hooks = ExitStack()
        for module in filter(None, (model, reference)):
            self._hooks.enter_context(module.register_forward_pre_hook(self._enter))
            self._hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))

    def close(self) -> None:
        self._hooks.close()

    def _enter(self, module: nn.Module, _args: Any) -> None:
        if module is self._reference or (module.training and not torch.is_grad_enabled()):
            kind = "reference"
        else:
            kind = "policy" if module.training else "evaluation"
        if kind not in self.passes:
            self.passes[kind] = Pass()
            self._calls = _Calls(self.passes[kind]).__enter__()

    def _leave(self, *_: Any) -> None:
        if self._calls is not None:
            self._calls.__exit__(None, None, None)
            self._calls = None

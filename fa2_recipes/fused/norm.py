"""A stock RMS norm module, computed by the fused kernels."""

from typing import Any

import torch
from torch import Tensor

from fa2_recipes.fused.context import Context
from fa2_recipes.fused.linear import in_use
from fa2_recipes.fused.projection import Grads
from fa2_recipes.ops import norm_weight, rms_norm


class FusedNorm:
    def __init__(self, module: Any, offset: float) -> None:
        self._module = module = in_use(module)
        self._eps, self._offset = getattr(module, "variance_epsilon", None) or module.eps, offset
        self._has_weight = hasattr(module, "weight")
        self.trainable = [(module, "weight")] if self._has_weight and module.weight.requires_grad else []

    @property
    def now(self) -> rms_norm.Norm:
        """What the kernels take. The weight is looked up each time, because FSDP replaces it."""
        return rms_norm.Norm(self._module.weight if self._has_weight else None, self._eps, self._offset)

    def __call__(self, x: Tensor, context: Context, is_final: bool = False) -> Tensor:
        """The norm on its own, outside a block. The result has the compute dtype."""
        weights = (getattr(owner, name) for owner, name in self.trainable)
        return _Function.apply(self, context, is_final, x.flatten(0, -2), *weights).view(x.shape)

    def backward(self, dy: Tensor, x: Tensor, residual: Tensor | None, out: Tensor, grads: Grads) -> None:
        if self.trainable:
            self.add_grad(grads, dy[:, None], x[:, None])
        rms_norm.backward(dy, x, self.now, residual, out)

    def add_grad(self, grads: Grads, dy: Tensor, x: Tensor) -> None:
        """`dy` and the norm's input `x` are `[tokens, heads, size]`."""
        grads[self._module.weight] = norm_weight.grad(dy, x, self._eps)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: FusedNorm, context: Context, is_final: bool, x: Tensor, *weights: Tensor) -> Tensor:
        y = x.new_empty(x.shape, dtype=context.dtype)
        rms_norm.forward(x, norm.now, y)
        ctx.norm, ctx.context, ctx.weights = norm, context if is_final else None, weights
        ctx.save_for_backward(x)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        (x,), context, ctx.context = ctx.saved_tensors, ctx.context, None
        # The final norm starts the backward pass, and hands its gradient straight to a block.
        if context and context.offloader:
            context.offloader.prefetch()
        dx = context.new_grad(x) if context else x.new_empty(x.shape)
        grads: Grads = {}
        ctx.norm.backward(dy.contiguous(), x, None, dx, grads)
        return None, None, None, dx, *(grads[weight] for weight in ctx.weights)

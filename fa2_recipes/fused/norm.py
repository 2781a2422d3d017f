"""A stock RMS norm module, computed by the fused kernels."""

from typing import Any

from torch import Tensor

from fa2_recipes.fused.linear import in_use
from fa2_recipes.fused.projection import Grads
from fa2_recipes.ops import norm_weight, rms_norm


class Norm:
    def __init__(self, module: Any, offset: float) -> None:
        self._module = module = in_use(module)
        self._eps, self._offset = getattr(module, "variance_epsilon", None) or module.eps, offset
        self._has_weight = hasattr(module, "weight")
        self.trainable = [(module, "weight")] if self._has_weight and module.weight.requires_grad else []

    @property
    def now(self) -> rms_norm.Norm:
        """What the kernels take. The weight is looked up each time, because FSDP replaces it."""
        return rms_norm.Norm(self._module.weight if self._has_weight else None, self._eps, self._offset)

    def backward(self, dy: Tensor, x: Tensor, residual: Tensor | None, out: Tensor, grads: Grads) -> None:
        if self.trainable:
            self.add_grad(grads, dy[:, None], x[:, None])
        rms_norm.backward(dy, x, self.now, residual, out)

    def add_grad(self, grads: Grads, dy: Tensor, x: Tensor) -> None:
        """`dy` and the norm's input `x` are `[tokens, heads, size]`."""
        grads[self._module.weight] = norm_weight.grad(dy, x, self._eps)

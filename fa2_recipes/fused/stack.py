"""One projection of all of a layer's experts, with its LoRA and its bias, as one grouped matrix product each way.

Each expert has a matrix in the buffer, laid out as in `projection.py`. The bias is one more column of B, which meets a
column of factors in the input. The rows of an input are sorted by expert, and `ends` says where each expert's rows end.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from fa2_recipes.fused import frozen
from fa2_recipes.fused.linear import ADAPTER
from fa2_recipes.fused.projection import ALIGNMENT, Grads, Wide
from fa2_recipes.models.expert_products import idle_experts
from fa2_recipes.models.experts import Stack
from fa2_recipes.ops import row_copies


class _Stored:
    """A stack under the names that the loader reads of a linear layer."""

    def __init__(self, stack: Stack) -> None:
        self.stack, self.base = stack, self

    @property
    def weight(self) -> Tensor:
        return self.stack.weight

    @property
    def bias(self) -> Any:
        return getattr(self.stack.owner, f"{self.stack.name}_bias") if self.stack.owner.has_bias else None

    @property
    def quant_state(self) -> Any:
        return self.stack.quant_state


class StackProjection:
    loader: Any
    writer_of = staticmethod(frozen.writer_of)

    def __init__(self, stack: Stack, dtype: torch.dtype) -> None:
        self._stored, self.dtype = _Stored(stack), dtype
        self.members = [self._stored]
        self._is_transposed, self._has_bias = stack.is_transposed, stack.owner.has_bias
        self.count, *sides = stack.shape
        self.inputs, self.outputs = sides if stack.is_transposed else reversed(sides)
        lora: Any = None if getattr(stack.adapter, "disable_adapters", True) else stack.adapter
        self.rank: int = lora.r[ADAPTER] if lora else 0
        self._scale: float = lora.scaling[ADAPTER] if lora else 1.0
        self.halves = [lora.lora_A[ADAPTER], lora.lora_B[ADAPTER]] if lora else []
        self.ranks, self.widths = [self.rank], [self.outputs]
        self.spare = -(-(self.rank + self._has_bias) // ALIGNMENT) * ALIGNMENT
        self.buffer_shape = (self.count, *(side + self.spare for side in sides))
        self._trained = [
            name for name in ("weight", "bias") if getattr(getattr(self._stored, name), "requires_grad", False)
        ]
        self.trainable = [(half, "weight") for half in self.halves] + [(self._stored, name) for name in self._trained]

    def use(self, buffer: Tensor) -> None:
        """The caller fills the cells. Each is shaped so that its source can be viewed as it."""
        whole, rank = buffer.mT if self._is_transposed else buffer, self.rank
        top, bottom = whole.split([self.outputs, self.spare], dim=1)
        self._forward_weight, self._backward_weight = top.mT, whole[..., : self.inputs]
        self._a, self._b = bottom[..., : self.inputs], top[..., self.inputs :]
        base = top[..., : self.inputs]
        self.base_cells = [base.mT if self._is_transposed else base]
        self.adapter_cells = [self._a[:, :rank], self._b[..., :rank].permute(1, 2, 0)] if rank else []
        self.bias_cells = [self._b[..., rank]] if self._has_bias else []

    def clear_adapter(self) -> None:
        self._a.zero_()
        self._b.zero_()

    def loaded(self) -> None:
        """Nothing is derived from the frozen weights."""

    def refresh(self) -> None:
        """Nothing is derived from the trained weights."""

    def wide(self, like: Tensor, rows: int, width: int) -> Wide:
        return Wide.empty(like, rows, width, self.spare, self.dtype)

    def spread(self, values: Tensor, places: Tensor) -> Wide:
        """Each token's `values` at the `places` of its choices, with spare columns."""
        rows = self.wide(values, len(places), values.size(1))
        row_copies.spread(values, places.view(len(values), -1), rows.values)
        return rows

    def forward(self, x: Wide, ends: Tensor, adapted: bool | Tensor, bias_factors: Tensor | float) -> Tensor:
        """Fills `x.low`, and returns the product. `adapted` may be a column with 1 or 0 for each row."""
        self.loader.load(refresh=True)
        if self.rank and adapted is not False:
            torch.mul(grouped_mm(x.values, self._a.mT, offs=ends), self._scale * adapted, out=x.low)
        elif self.spare:
            x.low.zero_()
        if self._has_bias:
            x.low[:, self.rank] = bias_factors
        return grouped_mm(x.whole, self._forward_weight, offs=ends)

    def backward(self, dy: Wide, ends: Tensor, needed: bool = True) -> Any:
        """Fills `dy.low`, and returns the input's gradient if that is `needed`."""
        self.loader.load(refresh=False)
        if self.spare:
            dy.low.copy_(grouped_mm(dy.values, self._b, offs=ends))
            dy.low[:, : self.rank].mul_(self._scale)
        return grouped_mm(dy.whole, self._backward_weight, offs=ends) if needed else None

    def bias_factors_grad(self, dy: Wide) -> Tensor | float:
        """After `backward`."""
        return dy.low[:, self.rank] if self._has_bias else 0.0

    def add_grads(self, grads: Grads, dy: Wide, x: Tensor, x_low: Any, ends: Tensor) -> None:
        """After `backward`. `x` and `x_low` are the two parts of the forward pass's input."""
        if not self.trainable:
            return
        found, rank, is_idle = {}, self.rank, idle_experts(ends)

        def summed(left: Tensor, right: Tensor, columns: int | None = None) -> Tensor:
            return grouped_mm(left.T, right, offs=ends)[..., :columns].masked_fill_(is_idle, 0)

        if rank or "bias" in self._trained:
            d_b = summed(dy.values, x_low, rank + self._has_bias)
            if "bias" in self._trained:
                found[self._stored.bias] = d_b[..., rank]
            if rank:
                found[self.halves[0].weight] = summed(x, dy.low, rank).mT
                found[self.halves[1].weight] = d_b[..., :rank].permute(1, 2, 0)
        if "weight" in self._trained:
            left, right = (x, dy.values) if self._is_transposed else (dy.values, x)
            found[self._stored.weight] = summed(left, right)
        for weight, grad in found.items():
            grads[weight] = weight.new_empty(grad.shape).copy_(grad).view_as(weight)

"""Linear layers that share an input, with their LoRA, as one matrix product each way.

The weights W and the adapter lie in one buffer, and activations carry spare columns for their low-rank images:

    buffer = [[W, B],      y  = [x  | s x A'] [W, B]'
              [A, 0]]      dx = [dy | s dy B] [W; A]

So the adapter is added inside the product's fp32 accumulator. It is never added to a half-precision weight, which
would round a small adapter away, and it costs no pass over the output.
"""

from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from fa2_recipes.ops import lora_input, swiglu, swiglu_lora, tiles


class Wide(NamedTuple):
    """Activations with spare columns, and views of the two parts."""

    whole: Tensor
    values: Tensor
    low: Tensor


def rank_of(modules: list[nn.Module]) -> int:
    return sum(module.r["default"] for module in modules if isinstance(module, LoraLayer))


class Projection:
    def __init__(self, modules: list[Any], spare: int, dtype: torch.dtype) -> None:
        self.bases = [getattr(module, "base_layer", module) for module in modules]
        self.widths = [module.out_features for module in modules]
        self.ranks = [rank_of([module]) for module in modules]
        self.inputs, self.outputs, self.spare = modules[0].in_features, sum(self.widths), spare
        adapted = [module for module in modules if isinstance(module, LoraLayer)]
        self.weights = [half["default"].weight for module in adapted for half in (module.lora_A, module.lora_B)]
        self.scale = adapted[0].scaling["default"] if adapted else 1.0
        self.dtype, self.device = dtype, self.bases[0].weight.device
        self.bias = None if self.bases[0].bias is None else torch.cat([base.bias for base in self.bases]).to(dtype)
        # Whether the kernels that compute LoRA's products in passing can take this adapter.
        self.is_tiled = tiles.suits(self.device, dtype) and all(0 < rank <= tiles.RANK for rank in self.ranks)

    @property
    def shape(self) -> tuple[int, ...]:
        """Projections of one shape can share a buffer."""
        return self.inputs, *self.widths

    def new_buffer(self, device: torch.device) -> Tensor:
        return torch.zeros(self.outputs + self.spare, self.inputs + self.spare, dtype=self.dtype, device=device)

    def use(self, buffer: Tensor) -> None:
        """The caller fills `frozen_cells` and `adapter_cells`. Views are made once, as each costs the host its time."""
        top, bottom = buffer.split([self.outputs, self.spare])
        self._forward_weight, self._backward_weight = top.T, buffer[:, : self.inputs]
        self._frozen_weight = self._forward_weight[: self.inputs]
        self._a, self._b = bottom[:, : self.inputs].T, top[:, self.inputs :]
        self.frozen_cells = top[:, : self.inputs].split(self.widths)
        self.adapter_cells = self._cells(self._a.T, self._b)

    def clear_adapter(self) -> None:
        self._a.zero_()
        self._b.zero_()

    def wide(self, tokens: int, width: int) -> Wide:
        whole = torch.empty(tokens, width + self.spare, dtype=self.dtype, device=self.device)
        return Wide(whole, *whole.split_with_sizes([width, self.spare], dim=1))

    def prepare(self, x: Wide) -> None:
        """Before `forward`: fills `x.low`."""
        x.low.addmm_(x.values, self._a, beta=0, alpha=self.scale)

    def prepared(self, source: Tensor) -> Wide:
        """An input for `forward` that holds `source`, or its SwiGLU if `source` is twice as wide."""
        x = self.wide(len(source), self.inputs)
        if self.is_tiled:
            lora_input.fill(source, self._a, self.scale, x.values, x.low)
            return x
        if source.size(1) == self.inputs:
            x.values.copy_(source)
        else:
            swiglu.forward(source, x.values)
        self.prepare(x)
        return x

    def forward(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """`x` is the whole of a prepared input. Given one without spare columns, this leaves the adapter out."""
        if self.bias is None:
            return torch.mm(x, self._weight_for(x), out=out)
        return torch.addmm(self.bias, x, self._weight_for(x), out=out)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        """Adds the result of `forward` in place."""
        return (residual if self.bias is None else residual.add_(self.bias)).addmm_(x, self._weight_for(x))

    def backward(self, dy: Wide, *, needed: bool = True) -> Tensor:
        """The input's gradient, if `needed`. Also fills `dy.low`."""
        dy.low.addmm_(dy.values, self._b, beta=0, alpha=self.scale)
        return torch.mm(dy.whole, self._backward_weight) if needed else dy.low

    def add_gradients(self, gradients: dict[Tensor, Tensor], dy: Wide, x: Tensor, x_low: Tensor) -> None:
        """After `backward`. `x` and `x_low` are the two parts of the forward pass's input."""
        if self.weights:
            rank = -(-sum(self.ranks) // 8) * 8
            da, db = _product(dy.low[:, :rank].T, x), _product(dy.values.T, x_low[:, :rank])
            # A block of `db` is copied out, so that the blocks between projections are freed.
            gradients.update(zip(self.weights, (cell.contiguous() for cell in self._cells(da, db)), strict=True))

    def backward_gated(
        self, down: "Projection", dy: Wide, active_low: Tensor, y: Wide, x: Wide, gradients: dict[Tensor, Tensor]
    ) -> Tensor:
        """The backward pass of `down` after SwiGLU after this projection, which made `y` of `x`. Overwrites `y`."""
        slope = down.backward(dy)
        rank = down.ranks[0]
        if not (self.is_tiled and self.ranks == [rank, rank]):
            swiglu.backward(y.values, slope)
            down.add_gradients(gradients, dy, slope, active_low)
            del slope
            dx = self.backward(y)
            self.add_gradients(gradients, y, x.values, x.low)
            return dx
        a_down, b_gate, b_up = swiglu_lora.backward(y.values, slope, dy.low, x.low, self._b, rank, self.scale, y.low)
        del slope
        a_gate, a_up = _product(y.low[:, : 2 * tiles.RANK].T, x.values)[: 2 * rank].chunk(2)
        b_down = _product(dy.values.T, active_low[:, : tiles.RANK])[:, :rank].contiguous()
        gradients.update(zip(self.weights + down.weights, (a_gate, b_gate, a_up, b_up, a_down, b_down), strict=True))
        return torch.mm(y.whole, self._backward_weight)

    def _weight_for(self, x: Tensor) -> Tensor:
        return self._frozen_weight if x.size(1) == self.inputs else self._forward_weight

    def _cells(self, a: Tensor, b: Tensor) -> list[Tensor]:
        """Where each of `weights` lies in the stacked A and in the block-diagonal B."""
        found, row, first = [], 0, 0
        for width, rank in zip(self.widths, self.ranks, strict=True):
            if rank:
                found += [a[first : first + rank], b[row : row + width, first : first + rank]]
            row, first = row + width, first + rank
        return found


def _product(left: Tensor, right: Tensor) -> Tensor:
    """A matrix product that stays in fp32 after its sum."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()

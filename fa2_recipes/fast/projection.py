"""Linear layers that share an input, with their LoRA, as one matrix product each way.

The weights W and the adapter lie in one buffer, and activations carry spare columns for their low-rank images:

    buffer = [[W, sB],      y  = [x  | x A'  ] [W, sB]'
              [A,  0]]      dx = [dy | dy sB] [W; A]

So the adapter is added inside the product's fp32 accumulator. It is never added to a half-precision weight, which
would round a small adapter away, and it costs no pass over the output.
"""

from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from fa2_recipes.ops import nf4


@dataclass
class Slot:
    """A buffer, and the projection whose frozen weights it holds now."""

    buffer: Tensor
    owner: "Projection | None" = None


@dataclass
class _Adapter:
    a: nn.Parameter
    b: nn.Parameter
    scale: float
    rows: slice
    ranks: slice


def rank_of(modules: list[nn.Module]) -> int:
    return sum(module.r["default"] for module in modules if isinstance(module, LoraLayer))


class Projection:
    def __init__(self, modules: list[Any], spare: int, dtype: torch.dtype) -> None:
        self.bases: list[tuple[nn.Linear, slice]] = []
        self.adapters: list[_Adapter] = []
        self.inputs, self.outputs, self.rank, self.spare = modules[0].in_features, 0, 0, spare
        for module in modules:
            rows = slice(self.outputs, self.outputs + module.out_features)
            self.outputs = rows.stop
            self.bases.append((getattr(module, "base_layer", module), rows))
            if rank := rank_of([module]):
                a, b = module.lora_A["default"].weight, module.lora_B["default"].weight
                self.adapters.append(
                    _Adapter(a, b, module.scaling["default"], rows, slice(self.rank, self.rank + rank))
                )
                self.rank += rank
        self.dtype, self.device = dtype, self.bases[0][0].weight.device
        self.bias = None
        if any(base.bias is not None for base, _ in self.bases):
            self.bias = torch.cat([base.bias for base, _ in self.bases]).to(dtype)
        self.slot: Slot

    @property
    def shape(self) -> tuple[int, ...]:
        """Projections of one shape can share a slot: they write the same cells, and the others stay zero."""
        cells = (n for one in self.adapters for n in (one.rows.start, one.rows.stop, one.ranks.stop))
        return self.outputs, self.inputs, *cells

    def new_slot(self) -> Slot:
        size = (self.outputs + self.spare, self.inputs + self.spare)
        return Slot(torch.zeros(size, dtype=self.dtype, device=self.device))

    def new_input(self, tokens: int) -> Tensor:
        return torch.empty(tokens, self.inputs + self.spare, dtype=self.dtype, device=self.device)

    def new_output(self, tokens: int) -> Tensor:
        return torch.empty(tokens, self.outputs + self.spare, dtype=self.dtype, device=self.device)

    def forward(self, x: Tensor, *, residual: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """`x` comes from `new_input`, and gets its low-rank image in the spare columns."""
        buffer = self._load(adapter_changed=True)
        torch.mm(x[:, : self.inputs], buffer[self.outputs :, : self.inputs].T, out=x[:, self.inputs :])
        weight = buffer[: self.outputs].T
        added = self.bias if residual is None else residual if self.bias is None else residual + self.bias
        return torch.mm(x, weight, out=out) if added is None else torch.addmm(added, x, weight, out=out)

    def backward(self, dy: Tensor, *, needed: bool = True) -> Tensor:
        """The input's gradient, if `needed`. `dy` comes from `new_output`, and gets its low-rank image too."""
        buffer = self._load(adapter_changed=False)
        torch.mm(dy[:, : self.outputs], buffer[: self.outputs, self.inputs :], out=dy[:, self.outputs :])
        return dy @ buffer[:, : self.inputs] if needed else dy[:, :0]

    def add_gradients(self, gradients: dict[Tensor, Tensor], dy: Tensor, x: Tensor, x_low: Tensor) -> None:
        """After `backward`. `x` is the input without spare columns, and `x_low` is those columns."""
        if not self.adapters:
            return
        rank = -(-self.rank // 8) * 8
        da = _product(dy[:, self.outputs : self.outputs + rank].T, x)
        db = _product(dy[:, : self.outputs].T, x_low[:, :rank])
        for adapter in self.adapters:
            gradients[adapter.a] = da[adapter.ranks]
            gradients[adapter.b] = db[adapter.rows, adapter.ranks] * adapter.scale

    def _load(self, adapter_changed: bool) -> Tensor:
        buffer, is_held = self.slot.buffer, self.slot.owner is self
        if not is_held:
            for base, rows in self.bases:
                if (state := getattr(base.weight, "quant_state", None)) is None:
                    buffer[rows, : self.inputs].copy_(base.weight)
                else:
                    nf4.dequantize(base.weight.data, state, buffer[rows, : self.inputs])
            self.slot.owner = self
        if adapter_changed or not is_held:
            a, b = buffer[self.outputs :, : self.inputs], buffer[: self.outputs, self.inputs :]
            for adapter in self.adapters:
                a[adapter.ranks].copy_(adapter.a)
                torch.mul(adapter.b, adapter.scale, out=b[adapter.rows, adapter.ranks])
        return buffer


def _product(left: Tensor, right: Tensor) -> Tensor:
    """A matrix product that stays in fp32 after its sum."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()

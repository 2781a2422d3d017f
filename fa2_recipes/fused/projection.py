"""Linear layers that share an input, with their LoRA, as one matrix product each way.

The weights W and the adapter lie in one buffer, and activations carry spare columns for their low-rank images:

    buffer = [[W, B],      y  = [x  | s x A'] [W, B]'
              [A, 0]]      dx = [dy | s dy B] [W; A]

So the adapter is added inside the product's fp32 accumulator. It is never added to a half-precision weight, which
would round a small adapter away, and it costs no pass over the output.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa2_recipes.fused import frozen
from fa2_recipes.fused.linear import Linear
from fa2_recipes.ops import glu, lora_dropout, lora_input, rms_norm, tiles
from fa2_recipes.ops.fp8 import Rounded
from fa2_recipes.ops.lora_dropout import Masks
from fa2_recipes.ops.tiles import product
from fa2_recipes.system import hardware

Grads = dict[Tensor, Tensor]
"""The gradient of each trainable weight."""

# Rows of a buffer stay aligned to 128 bytes, and the products' inner dimension to a whole tile.
ALIGNMENT = 64


class Wide(NamedTuple):
    """Activations with spare columns, and views of the two parts. Without such columns, `low` is None."""

    whole: Tensor
    values: Tensor
    low: Any

    @staticmethod
    def empty(like: Tensor, tokens: int, width: int, spare: int, dtype: torch.dtype) -> "Wide":
        return Wide.of(like.new_empty(tokens, width + spare, dtype=dtype), spare)

    @staticmethod
    def of(whole: Tensor, spare: int) -> "Wide":
        if not spare:
            return Wide(whole, whole, None)
        return Wide(whole, *whole.split_with_sizes([whole.size(1) - spare, spare], dim=1))


@dataclass(slots=True)
class Memo:
    """What a projection notes about one micro-batch."""

    masks: Masks | None
    keep: bool = False
    """Whether the backward pass will read the results of this forward pass."""
    unscaled: Any = None
    d_unscaled: Any = None
    """DoRA's output before its gain, and that output's gradient."""
    rounded: Rounded | None = None
    """The input in FP8, from the kernel that wrote it to the forward product."""
    low: Any = None
    """The input's low-rank image, until a later kernel has added LoRA's term to the FP8 product."""


class Projection:
    keeps_output = False
    """Whether the backward pass needs the forward product's result."""
    adds_in_place = True
    """Whether `add_to` needs the residual to be in `out` already."""
    writer_of = staticmethod(frozen.writer_of)

    def __init__(self, members: list[Linear], spare: int, dtype: torch.dtype, number: int) -> None:
        """`number` tells it from the model's other projections, so that it gets dropout masks of its own."""
        self.members, self.spare, self.dtype, self._number = members, spare, dtype, number
        self.adapted = [member for member in members if member.rank]
        self.widths, self.ranks = [member.base.out_features for member in members], [member.rank for member in members]
        self.inputs, self.outputs, self.rank = members[0].base.in_features, sum(self.widths), sum(self.ranks)
        self.columns = [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(self.widths)])]
        self.scale, self.rate = (self.adapted[0].scale, self.adapted[0].rate) if self.adapted else (1.0, 0.0)
        self.halves = [half for member in members for half in member.halves]
        bases = ((member.base, name) for member in members for name in ("weight", "bias"))
        self._trained = [(base, name) for base, name in bases if getattr(getattr(base, name), "requires_grad", False)]
        self.trainable: list[tuple[Any, str]] = [(half, "weight") for half in self.halves] + self._trained
        # Whether the kernels that compute LoRA's products in passing can take this adapter.
        self.is_tiled = tiles.suits(hardware.device(), dtype) and all(0 < rank <= tiles.RANK for rank in self.ranks)
        self.is_tiled &= not self._trained

    @property
    def buffer_shape(self) -> tuple[int, ...]:
        return self.outputs + self.spare, self.inputs + self.spare

    @property
    def working(self) -> int:
        """The bytes for each token that live only during one of its products."""
        return 0

    def use(self, buffer: Tensor) -> None:
        """The caller fills the cells. Views are made once, because each costs the host time."""
        top, bottom = buffer.split([self.outputs, self.spare])
        self._forward_weight, self._backward_weight = top.T, buffer[:, : self.inputs]
        self._base, self._base_t = top[:, : self.inputs], top[:, : self.inputs].T
        self.base_cells: Sequence[Any] = self._base.split(self.widths)
        self._use_adapter(bottom[:, : self.inputs], top[:, self.inputs :])

    def _use_adapter(self, a: Tensor, b: Tensor) -> None:
        self.a, self._a_t, self.b = a[: self.rank], a.T, b
        self.adapter_cells = self._cells(self.a, b)
        self.bias = None if all(member.base.bias is None for member in self.members) else b.new_zeros(self.outputs)
        self.bias_cells = [] if self.bias is None else list(self.bias[None].split(self.widths, dim=1))

    def clear_adapter(self) -> None:
        self._a_t.zero_()
        self.b.zero_()

    def loaded(self) -> None:
        """Runs whenever the frozen weights have been written to the buffer."""

    def refresh(self) -> None:
        """Runs once the buffer holds the weights of a new forward pass."""

    def masks(self, seed: int | None, more: Tensor | None = None) -> Masks | None:
        if seed is None or not self.rate:
            return None
        return Masks((seed + self._number * 1_000_003) % 2**31, self.rate, len(self.adapted), more)

    def room_to_round(self, x: Tensor, memo: Memo) -> Rounded | None:
        """Where the kernel that writes the input `x` must also write it in FP8, if the product takes that."""
        return None

    def fill(self, x: Wide, rows: Tensor, norm: rms_norm.Norm | None, copy: Tensor | None, memo: Memo) -> None:
        """Makes `x` an input for `forward` that holds `rows`, or their `norm`. That also writes `rows` to `copy`."""
        if norm:
            rms_norm.forward(rows, norm, x.values, copy, None, self.room_to_round(x.values, memo))
        else:
            x.values.copy_(rows)
        self.lower(x, memo)

    def lower(self, x: Wide, memo: Memo) -> None:
        """Before `forward`: fills `x.low`."""
        if x.low is None or not self.rank:
            return
        if memo.masks:
            lora_dropout.project(x.values, self.a, memo.masks, self.scale, x.low.zero_()[:, : self.rank])
        else:
            x.low.addmm_(x.values, self._a_t, beta=0, alpha=self.scale)

    def input_from(self, source: Tensor, memo: Memo, adapted: bool, gelu: bool) -> Wide:
        """An input for `forward` that holds `source`, or its gated activation if `source` is twice as wide."""
        spare, is_gated = self.spare if adapted and self.rank else 0, source.size(1) != self.inputs
        if not (spare or is_gated):
            return Wide(source, source, None)
        x = Wide.empty(source, len(source), self.inputs, spare, self.dtype)
        if spare and self.is_tiled and not memo.masks:
            lora_input.fill(source, self._a_t, self.scale, x.values, x.low, gelu, self.room_to_round(x.values, memo))
            return x
        if is_gated:
            glu.forward(source, x.values, gelu)
        else:
            x.values.copy_(source)
        self.lower(x, memo)
        return x

    def forward(self, x: Wide, memo: Memo, out: Tensor | None = None) -> Tensor:
        """Given an input without spare columns, this leaves the adapter out."""
        if self.bias is None:
            return torch.mm(*self._factors(x), out=out)
        return torch.addmm(self.bias, *self._factors(x), out=out)

    def add_to(self, residual: Tensor, x: Wide, memo: Memo, out: Tensor) -> None:
        """Writes the sum of `residual` and the result of `forward` to `out`."""
        (out if self.bias is None else out.add_(self.bias)).addmm_(*self._factors(x))

    def backward(self, dy: Wide, memo: Memo, needed: bool = True) -> Any:
        """Fills `dy.low`, and returns the input's gradient if that is `needed`."""
        if self.rank:
            dy.low.addmm_(dy.values, self.b, beta=0, alpha=self.scale)
        return self.input_grad(dy, memo) if needed else None

    def input_grad(self, dy: Wide, memo: Memo) -> Tensor:
        if self.rank and not memo.masks:
            return torch.mm(dy.whole, self._backward_weight)
        dx = torch.mm(dy.values, self._base)
        if memo.masks:
            lora_dropout.add_input_grad(dy.low[:, : self.rank], self.a, memo.masks, dx)
        return dx

    def add_grads(self, grads: Grads, dy: Wide, x: Tensor, x_low: Any, memo: Memo) -> None:
        """After `backward`. `x` and `x_low` are the two parts of the forward pass's input."""
        if self.rank:
            cells = self._cells(self.a_grad(dy, x, memo), self.b_grad(dy, x_low))
            # A block of B's gradient is copied out, so that the blocks between projections are freed.
            grads.update((half.weight, cell.contiguous()) for half, cell in zip(self.halves, cells, strict=True))
        if self._trained:
            names = {name for _, name in self._trained}
            for name in names:
                whole = product(dy.values.T, x) if name == "weight" else dy.values.sum(0, dtype=torch.float32)
                parts = zip(self.members, whole.split(self.widths), strict=True)
                grads.update((getattr(member.base, name), part) for member, part in parts)

    def a_grad(self, dy: Wide, x: Tensor, memo: Memo) -> Tensor:
        if memo.masks:
            return lora_dropout.a_grad(dy.low[:, : self.rank], x, memo.masks)
        return product(dy.low[:, : -(-self.rank // 8) * 8].T, x)

    def b_grad(self, dy: Wide, x_low: Tensor) -> Tensor:
        return product(dy.values.T, x_low[:, : -(-self.rank // 8) * 8])

    def _factors(self, x: Wide) -> tuple[Tensor, Tensor]:
        return (x.whole, self._forward_weight) if self.rank and x.low is not None else (x.values, self._base_t)

    def _cells(self, a: Tensor, b: Tensor) -> list[Tensor]:
        """Where each of `halves` lies in the stacked A and in the block-diagonal B."""
        found, first = [], 0
        for columns, rank in zip(self.columns, self.ranks, strict=True):
            if rank:
                found += [a[first : first + rank], b[columns, first : first + rank]]
            first += rank
        return found

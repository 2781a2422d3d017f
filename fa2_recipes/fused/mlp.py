"""The gated MLP as a block."""

from typing import Any

from torch import Tensor

from fa2_recipes.fused.block import Block, Call, Forwards
from fa2_recipes.fused.context import Context
from fa2_recipes.fused.coverage import ACTIVATIONS
from fa2_recipes.fused.projection import Grads, Projection, Wide
from fa2_recipes.fused.sizes import Sizes, Units
from fa2_recipes.models.families.description import Family, Part, config_of
from fa2_recipes.ops import glu, glu_lora


class MlpBlock(Block):
    def __init__(self, layer: Any, index: int, family: Family, part: Part, first: Projection, last: Projection) -> None:
        super().__init__(layer, index, family, part, first, last)
        self.gelu = ACTIVATIONS[family.activation(config_of(layer))]
        self.is_tiled = first.is_tiled and last.is_tiled and first.ranks == 2 * last.ranks and not first.keeps_output
        """Whether one kernel can do the activation's backward pass together with LoRA's products."""

    def forwards(self, context: Context) -> Forwards:
        return super().forwards(context) | {self.module: lambda x: self(context, x)[0]}

    def mix(self, normed: Wide, call: Call, keep: bool) -> Tensor:
        gate_up = call.context.wide(normed.values, len(normed.values), self.first.outputs)
        call.inner = gate_up if keep else None
        return self.first.forward(normed, call.first, gate_up.values)

    def mix_backward(self, dy: Wide, d_second: Any, call: Call, grads: Grads, needed: bool) -> tuple[Any, Any]:
        first, last, normed = self.first, self.last, call.normed
        gate_up, call.inner = call.inner, None
        d_active = last.backward(dy, call.last)
        # Both kernels turn `gate_up` into its own gradient.
        if self.is_tiled and not call.last.masks:
            self.tiled_backward(gate_up.values, d_active, dy, gate_up, call, grads)
            del d_active
            return first.input_grad(gate_up, call.first) if needed else None, None
        glu.backward(gate_up.values, d_active, self.gelu)
        last.add_grads(grads, dy, d_active, call.last_low, call.last)
        del d_active
        d_normed = first.backward(gate_up, call.first, needed)
        first.add_grads(grads, gate_up, normed.values, normed.low, call.first)
        return d_normed, None

    def tiled_backward(
        self, gate_up: Tensor, d_active: Tensor, dy: Wide, d_gate_up: Wide, call: Call, grads: Grads,
        fp8: glu_lora.Fp8 | None = None,
    ) -> None:  # fmt: skip
        """The activation's backward pass. It also fills `d_gate_up.low`, and gives the gradients of the adapter."""
        first, last, normed, rank = self.first, self.last, call.normed, self.last.rank
        a_down, b_gate, b_up = glu_lora.backward(
            gate_up, d_active, dy.low, normed.low, first.b, rank, first.scale, d_gate_up.low, self.gelu, fp8
        )
        a_gate, a_up = first.a_grad(d_gate_up, normed.values, call.first)[: 2 * rank].chunk(2)
        found = (a_gate, b_gate, a_up, b_up, a_down, last.b_grad(dy, call.last_low)[:, :rank].contiguous())
        grads.update(zip((half.weight for half in first.halves + last.halves), found, strict=True))

    def mix_sizes(self, units: Units) -> Sizes:
        inner = self.last.inputs
        # The kernel with LoRA's products has 1.4 bytes of partial sums for each value.
        sums = 1.4 * inner if self.is_tiled and not self.last.rate else 0
        return Sizes(kept=units.value * (2 * inner + self.first.spare), boundary=0, working=units.value * inner + sums)

"""The gated MLP with FP8 products, whose two widest results are each read once.

An FP8 product cannot add LoRA's term, and takes its operand rounded. Here the activation's kernels do both in passing.
"""

from typing import Any

from torch import Tensor

from fa2_recipes.attention.cached import CachedLayout
from fa2_recipes.fused.block import Call
from fa2_recipes.fused.fp8_projection import Fp8Projection
from fa2_recipes.fused.projection import Grads, Wide
from fa2_recipes.fused.tiling import TilingMlpBlock
from fa2_recipes.ops import glu_fp8, glu_lora
from fa2_recipes.ops.fp8 import Rounded


class Fp8MlpBlock(TilingMlpBlock):
    first: Fp8Projection
    last: Fp8Projection

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        # In a trained model, fast accumulation moves this product's sums as far as the operands' rounding does.
        self.last.sums_fast = False
        has_bias = any(member.base.bias is not None for member in self.first.members)
        self._can_fuse = self.is_tiled and not (has_bias or self.first.rate or self.last.rate)
        # The reference pass and a decoding step must round as the kernel does.
        self.last.scales_by_power = self._can_fuse

    def mix(self, normed: Wide, call: Call, keep: bool) -> Tensor:
        if not self._fuses(call):
            return super().mix(normed, call, keep)
        gate_up, call.first.low = self.first.frozen_forward(normed, call.first), normed.low
        call.inner = gate_up if keep else None
        return gate_up

    def last_input(self, source: Tensor, call: Call) -> Wide:
        if not self._fuses(call):
            return super().last_input(source, call)
        first, last = self.first, self.last
        x_low, call.first.low = call.first.low, None
        # The product reads the rounded values alone.
        x, rounded = call.context.wide(source, len(source), 0), last.room_to_round(source[:, : last.inputs], call.last)
        glu_fp8.forward(source, x_low, first.b, last.a, last.scale, self.gelu, rounded, x.low)
        return x

    def mix_backward(self, dy: Wide, d_second: Any, call: Call, grads: Grads, needed: bool) -> tuple[Any, Any]:
        if not self._fuses(call):
            return super().mix_backward(dy, d_second, call, grads, needed)
        first, last = self.first, self.last
        gate_up, call.inner, call.first.low = call.inner, None, None
        last.backward(dy, call.last, needed=False)
        d_active, d_gate_up = last.frozen_backward(last.rounded_grad(dy)), call.context.wide(gate_up, len(gate_up), 0)
        rounded = Rounded.empty_like(gate_up)
        self.tiled_backward(gate_up, d_active, dy, d_gate_up, call, grads, glu_lora.Fp8(last.a, first.scales, rounded))
        del gate_up, d_active
        return first.with_adapter_grad(first.frozen_backward(rounded), d_gate_up, call.first) if needed else None, None

    def _fuses(self, call: Call) -> bool:
        layout = call.context.packed.layout
        is_decoding = isinstance(layout, CachedLayout) and layout.is_decoding
        return self._can_fuse and call.context.adapted and not is_decoding

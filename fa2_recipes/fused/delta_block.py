"""A gated delta net as a block: the merged projection, the convolution and the scan, the gated norm, and the output.

One buffer holds `[queries, keys, values | b | a | gate | the scan's normalized output]`. Its last two parts are then
what the gated MLP's kernels take, and in the backward pass the projection's output turns into its own gradient.
"""

from typing import Any

import torch
from torch import Tensor

from fa2_recipes.attention import delta
from fa2_recipes.attention.cached import CachedLayout
from fa2_recipes.fused import sizes
from fa2_recipes.fused.block import Block, Call, Forwards
from fa2_recipes.fused.context import Context
from fa2_recipes.fused.linear import in_use
from fa2_recipes.fused.norm import FusedNorm
from fa2_recipes.fused.projection import Grads, Projection, Wide
from fa2_recipes.models.families.description import DeltaNet, Family, config_of
from fa2_recipes.ops import glu, rotary


class DeltaNetBlock(Block):
    def __init__(
        self, layer: Any, index: int, family: Family, part: DeltaNet, first: Projection, last: Projection
    ) -> None:
        super().__init__(layer, index, family, part, first, last)
        module, self._heads = in_use(self.module), delta.Heads.of(config_of(layer))
        # Unlike the model's other norms, this one has no offset.
        self._norm = FusedNorm(module.norm, 0.0)
        self._weights = [(in_use(module.conv1d), "weight"), (module, "A_log"), (module, "dt_bias")]
        self.trainable += [one for one in self._weights if getattr(*one).requires_grad] + self._norm.trainable
        self._width = first.outputs + max(last.inputs, first.spare)
        self._gated = slice(first.outputs - last.inputs, first.outputs + last.inputs)

    def forwards(self, context: Context) -> Forwards:
        return super().forwards(context) | {self.module: lambda hidden_states, **_: self(context, hidden_states)[0]}

    def mix(self, normed: Wide, call: Call, keep: bool) -> Tensor:
        context = call.context
        buffer = normed.values.new_empty(len(normed.values), self._width)
        self.first.forward(normed, call.first, buffer[:, : self.first.outputs])
        # Autograd would take a write to another part of the buffer for a change to these. `data` hides it.
        inputs = [buffer[:, columns].data.requires_grad_(keep) for columns in self.first.columns[:3]]
        weights = [getattr(*one) for one in self._weights]
        inputs += [weight.detach().requires_grad_(keep and weight.requires_grad) for weight in weights]
        qkv, b, a, filters, a_log, dt_bias = inputs
        if isinstance(layout := context.packed.layout, CachedLayout):
            out = layout.scan(self.index, inputs)
        else:
            with torch.set_grad_enabled(keep):
                out = context.scan(qkv, filters, *delta.gates(b, a, a_log, dt_bias), self._heads, layout, True)
        gate_up = buffer[:, self._gated]
        rotary.forward(out.detach(), None, self._norm.now, self._up(gate_up))
        if self.narrows:
            gate_up = gate_up.index_select(0, context.packed.scored)
        call.inner = (buffer, gate_up, inputs, out) if keep else None
        return gate_up

    def mix_backward(self, dy: Wide, d_second: Any, call: Call, grads: Grads, needed: bool) -> tuple[Any, Any]:
        (buffer, gate_up, inputs, out), call.inner = call.inner, None
        first, normed = self.first, call.normed
        d_active = self.last.backward(dy, call.last)
        glu.backward(gate_up, d_active, False)
        self.last.add_grads(grads, dy, d_active, call.last_low, call.last)
        if self.narrows:
            gate_up = buffer[:, self._gated].zero_().index_copy_(0, call.context.packed.scored, gate_up)
        if self._norm.trainable:
            self._norm.add_grad(grads, self._up(gate_up), out.detach())
        d_out = d_active.new_empty(out.shape)
        del d_active
        rotary.backward(self._up(gate_up), out.detach(), None, self._norm.now, d_out)
        found = list(torch.autograd.grad(out, [one for one in inputs if one.requires_grad], d_out))
        del out, d_out
        for columns in first.columns[:3]:
            buffer[:, columns] = found.pop(0)
        weights = (getattr(*one) for one in self._weights)
        grads.update(zip((weight for weight in weights if weight.requires_grad), found, strict=True))
        whole = buffer[:, : first.outputs + first.spare]
        d_raw = Wide(whole, whole[:, : first.outputs], whole[:, first.outputs :] if first.spare else None)
        d_normed = first.backward(d_raw, call.first, needed)
        first.add_grads(grads, d_raw, normed.values, normed.low, call.first)
        return d_normed, None

    def mix_sizes(self, units: sizes.Units) -> sizes.Sizes:
        kept, working = sizes.delta_scan(self._heads, units)
        return sizes.Sizes(kept=units.value * self._width + kept, boundary=0, working=working)

    def _up(self, gate_up: Tensor) -> Tensor:
        return gate_up[:, self.last.inputs :].unflatten(1, (self._heads.values, -1))

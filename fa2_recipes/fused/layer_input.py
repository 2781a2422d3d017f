"""Gemma 4's per-layer input as a block: a gated MLP whose `up` values are an embedding of the layer's own."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fa2_recipes.fused.block import Call, Forwards, unchanged
from fa2_recipes.fused.context import Context
from fa2_recipes.fused.mlp import MlpBlock
from fa2_recipes.fused.projection import Grads, Projection, Wide
from fa2_recipes.fused.sizes import Sizes, Units
from fa2_recipes.models.families.description import Family, LayerInput
from fa2_recipes.ops import glu


class _Gate:
    """Stands for the gate's output. The block runs when the stock layer multiplies that by the embedding."""

    def __init__(self, run: Callable[[Tensor], Any]) -> None:
        self._run = run

    def __mul__(self, embedding: Tensor) -> Any:
        return self._run(embedding)


class LayerInputBlock(MlpBlock):
    def __init__(
        self, layer: Any, index: int, family: Family, part: LayerInput, first: Projection, last: Projection
    ) -> None:
        super().__init__(layer, index, family, part, first, last)
        self._gate = layer.get_submodule(part.inputs[0])
        self._passing |= {layer.get_submodule(name): unchanged for name in (part.activation, part.output)}

    def forwards(self, context: Context) -> Forwards:
        return self._passing | {self._gate: lambda x: _Gate(lambda embedding: self(context, x, embedding)[0])}

    def mix(self, normed: Wide, call: Call, keep: bool) -> Tensor:
        gate_up = normed.values.new_empty(len(normed.values), 2 * self.first.outputs)
        gate, up = gate_up.chunk(2, dim=1)
        self.first.forward(normed, call.first, gate)
        up.copy_(call.extra[0])
        call.inner = gate_up if keep else None
        return gate_up

    def mix_backward(self, dy: Wide, d_second: Any, call: Call, grads: Grads, needed: bool) -> tuple[Any, Any]:
        gate_up, call.inner = call.inner, None
        d_active = self.last.backward(dy, call.last)
        glu.backward(gate_up, d_active, self.gelu)
        self.last.add_grads(grads, dy, d_active, call.last_low, call.last)
        d_gate = call.context.wide(gate_up, len(gate_up), self.first.outputs)
        d_gate.values.copy_(gate_up[:, : self.first.outputs])
        d_normed = self.first.backward(d_gate, call.first, needed)
        self.first.add_grads(grads, d_gate, call.normed.values, call.normed.low, call.first)
        return d_normed, gate_up[None, :, self.first.outputs :]

    def mix_sizes(self, units: Units) -> Sizes:
        # The stock model holds the embeddings of all layers, their norm's input in fp32, and twice their gradient.
        width = self.first.outputs
        embedding = (4 + 3 * units.stream) * width
        return Sizes(kept=2 * units.value * width + embedding, boundary=embedding, working=2 * units.value * width)

"""One decoder layer of the Llama shape with a hand-written backward pass, on the standard modules' own weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fa2_recipes.attention.backends import Options
from fa2_recipes.attention.layout import Layout
from fa2_recipes.fused.attending import Attention
from fa2_recipes.fused.buffers import Loader, Slot
from fa2_recipes.fused.coverage import projections
from fa2_recipes.fused.projection import Projection, Wide
from fa2_recipes.ops import rms_norm, rotary, swiglu


@dataclass
class Context:
    """What all layers share in one micro-batch."""

    layout: Layout
    cos: Tensor
    sin: Tensor
    scored: Tensor
    training: bool


@dataclass
class Saved:
    """What one layer keeps for its backward pass. A recomputed layer keeps only `x` and `down_low`."""

    x: Tensor
    down_low: Tensor | None = None
    attention: tuple[Any, ...] = ()
    mlp: tuple[Any, ...] = ()


class Layer:
    def __init__(self, module: Any, spare: int, dtype: torch.dtype, attend: Attention, first: bool, last: bool) -> None:
        self.projections = [Projection(group, spare, dtype) for group in projections(module).values()]
        self.qkv, self.out, self.gate_up, self.down = self.projections
        attention = module.self_attn
        self.norms = [norm_of(module.input_layernorm), norm_of(module.post_attention_layernorm)]
        # Qwen sets the window for each layer, and Mistral for the model.
        window = getattr(attention, "sliding_window", None)
        window = attention.config.sliding_window if attention.config.model_type == "mistral" else window
        self.attend, self.options = attend, Options(attention.scaling, window)
        self.head_size, self.first, self.last = attention.head_dim, first, last
        queries, keys, values = (width // self.head_size for width in self.qkv.widths)
        self.head_counts = [queries, keys + values]
        # The heads that one launch rotates, and their norm.
        self.rotated: list[tuple[slice, rotary.Norm]] = [(slice(queries + keys), None)]
        if hasattr(attention, "q_norm"):
            q_norm, k_norm = norm_of(attention.q_norm), norm_of(attention.k_norm)
            self.rotated = [(slice(queries), q_norm), (slice(queries, queries + keys), k_norm)]
        self.width, self.wide = self.qkv.inputs, self.qkv.wide

    def new_slot(self, device: torch.device) -> Slot:
        return Slot([one.new_buffer(device) for one in self.projections], [one.ranks for one in self.projections])

    def use(self, slot: Slot) -> None:
        self.loader = Loader(self.projections, slot)

    def forward(self, x: Tensor, context: Context, keep: bool, finish: bool = True) -> tuple[Tensor, Saved]:
        """A recomputation does not `finish`: the backward pass needs nothing of the down projection.

        Outside training, `x` is overwritten.
        """
        self.loader.load(adapter_changed=finish)
        saved = Saved(x)
        middle = self._attention(x, context, saved if keep else None)
        normed, gate_up = self.wide(len(middle), self.width), self.wide(len(middle), self.gate_up.outputs)
        copy = torch.empty_like(middle) if keep and finish else None
        rms_norm.forward(middle, *self.norms[1], normed.values, copy)
        self.gate_up.prepare(normed)
        self.gate_up.forward(normed.whole, out=gate_up.values)
        saved.mlp = (middle, normed, gate_up) if keep else ()
        if not finish:
            return middle, saved
        active = self.down.prepared(gate_up.values)
        del normed, gate_up
        y = self.down.add_to(middle if copy is None else copy, active.whole)
        saved.down_low = active.low.clone() if context.training else None
        return y, saved

    def forward_frozen(self, x: Tensor, context: Context) -> Tensor:
        """Without the adapter, and so without spare columns or a backward pass. Overwrites `x`."""
        self.loader.load_frozen()
        normed = torch.empty_like(x)
        rms_norm.forward(x, *self.norms[0], normed)
        query, key_value = self._positioned(self._heads(self.qkv.forward(normed)), context)
        attended = self.attend.forward(query, key_value, context.layout, self.options).flatten(1)
        x = self.out.add_to(self._needed(x, context), self._needed(attended, context))
        del query, key_value, attended
        normed, active = normed[: len(x)], x.new_empty(len(x), self.down.inputs)
        rms_norm.forward(x, *self.norms[1], normed)
        swiglu.forward(self.gate_up.forward(normed), active)
        return self.down.add_to(x, active)

    def backward(self, dy: Wide, saved: Saved, context: Context, gradients: dict[Tensor, Tensor]) -> Wide:
        """Turns `dy` into the gradient of the layer's input, in place where it can."""
        down_low = saved.down_low
        assert down_low is not None
        self.loader.load(adapter_changed=False)
        if not saved.mlp:
            saved = self.forward(saved.x, context, keep=True, finish=False)[1]
        (middle, normed, gate_up), saved.mlp = saved.mlp, ()
        d_normed = self.gate_up.backward_gated(self.down, dy, down_low, gate_up, normed, gradients)
        rms_norm.backward(d_normed, middle, *self.norms[1], dy.values, dy.values)
        del middle, normed, gate_up, d_normed
        return self._attention_backward(dy, saved, context, gradients)

    def _attention(self, x: Tensor, context: Context, saved: Saved | None) -> Tensor:
        normed = self.wide(len(x), self.width)
        copy = torch.empty_like(x) if context.training and not self.last else None
        rms_norm.forward(x, *self.norms[0], normed.values, copy)
        self.qkv.prepare(normed)
        heads = self._heads(self.qkv.forward(normed.whole))
        if saved is None:
            attended = self.attend.forward(*self._positioned(heads, context), context.layout, self.options)
        else:
            # A head's norm needs its input for the backward pass, and the rotation overwrites it.
            raw = [heads[:, part].clone() if norm else heads for part, norm in self.rotated]
            query, key_value = self._positioned(heads, context)
            attended, backward = self.attend.with_backward(query, key_value, context.layout, self.options)
        attended = self._needed(attended.flatten(1), context)
        mixed = self.out.prepared(attended)
        middle = self.out.add_to(self._needed(x, context) if copy is None else copy, mixed.whole)
        if saved is not None:
            saved.attention = (normed, raw, backward, attended, mixed.low.clone())
        return middle

    def _attention_backward(self, dy: Wide, saved: Saved, context: Context, gradients: dict[Tensor, Tensor]) -> Wide:
        (normed, raw, backward, attended, mixed_low), saved.attention = saved.attention, ()
        tokens = len(saved.x)
        d_mixed = self.out.backward(dy)
        self.out.add_gradients(gradients, dy, attended, mixed_low)
        if self.last:
            d_mixed = d_mixed.new_zeros(tokens, self.out.inputs).index_copy_(0, context.scored, d_mixed)
            dy, scored = self.wide(tokens, self.width), dy.whole
            dy.whole.zero_().index_copy_(0, context.scored, scored)
        d_qkv = self.wide(tokens, self.qkv.outputs)
        d_heads = self._heads(d_qkv.values)
        backward(self._heads(d_mixed), *d_heads.split_with_sizes(self.head_counts, dim=1))
        del backward, attended, d_mixed
        for (part, norm), x in zip(self.rotated, raw, strict=True):
            slope = d_heads[:, part]
            rotary.backward(slope, x, context.cos, context.sin, norm, slope)
        # The embeddings are frozen, so nothing reads the first layer's result.
        d_normed = self.qkv.backward(d_qkv, needed=not self.first)
        self.qkv.add_gradients(gradients, d_qkv, normed.values, normed.low)
        if not self.first:
            rms_norm.backward(d_normed, saved.x, *self.norms[0], dy.values, dy.values)
        return dy

    def _positioned(self, heads: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """Rotates in place. Returns the queries, and the keys with the values."""
        for part, norm in self.rotated:
            states = heads[:, part]
            rotary.forward(states, context.cos, context.sin, norm, states)
        query, key_value = heads.split_with_sizes(self.head_counts, dim=1)
        return query, key_value

    def _heads(self, states: Tensor) -> Tensor:
        return states.view(states.size(0), -1, self.head_size)

    def _needed(self, values: Tensor, context: Context) -> Tensor:
        """After the last attention, only the positions under the loss matter."""
        return values.index_select(0, context.scored) if self.last else values


def norm_of(module: Any) -> tuple[Tensor, float]:
    return module.weight, module.variance_epsilon

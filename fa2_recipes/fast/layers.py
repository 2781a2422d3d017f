"""One decoder layer of the Llama shape with a hand-written backward pass, on the standard modules' own weights."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fa2_recipes.attention.backends import Options, attend_gathered
from fa2_recipes.attention.layout import Layout
from fa2_recipes.fast.coverage import projections
from fa2_recipes.fast.projection import Projection, Wide
from fa2_recipes.ops import rms_norm, rotary, row_sums, swiglu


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
    def __init__(self, module: Any, spare: int, dtype: torch.dtype, backend: str, first: bool, last: bool) -> None:
        self.projections = [Projection(group, spare, dtype) for group in projections(module).values()]
        self.qkv, self.out, self.gate_up, self.down = self.projections
        attention = module.self_attn
        self.norms = [norm_of(module.input_layernorm), norm_of(module.post_attention_layernorm)]
        self.head_norms = [
            norm_of(getattr(attention, n)) if hasattr(attention, n) else None for n in ("q_norm", "k_norm")
        ]
        # Qwen sets the window for each layer, and Mistral for the model.
        window = getattr(attention, "sliding_window", None)
        window = attention.config.sliding_window if attention.config.model_type == "mistral" else window
        self.attend = functools.partial(attend_gathered, backend, options=Options(attention.scaling, window))
        self.head_size, self.first, self.last = attention.head_dim, first, last
        self.head_counts = [width // self.head_size for width in self.qkv.widths]
        self.width, self.wide = self.qkv.inputs, self.qkv.wide

    def forward(self, x: Tensor, context: Context, keep: bool, finish: bool = True) -> tuple[Tensor, Saved]:
        """A recomputation does not `finish`: the backward pass needs nothing of the down projection.

        Outside training, `x` is overwritten.
        """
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
        normed = torch.empty_like(x)
        rms_norm.forward(x, *self.norms[0], normed)
        query, key, value = self._positioned(self._heads(self.qkv.forward(normed)), context)
        attended = self.attend(query, key, value, context.layout).flatten(1)
        x = self.out.add_to(self._needed(x, context), self._needed(attended, context))
        del query, key, value, attended
        normed, active = normed[: len(x)], x.new_empty(len(x), self.down.inputs)
        rms_norm.forward(x, *self.norms[1], normed)
        swiglu.forward(self.gate_up.forward(normed), active)
        return self.down.add_to(x, active)

    def backward(self, dy: Wide, saved: Saved, context: Context, gradients: dict[Tensor, Tensor]) -> Wide:
        """Turns `dy` into the gradient of the layer's input, in place where it can."""
        down_low = saved.down_low
        assert down_low is not None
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
        raw = self._heads(self.qkv.forward(normed.whole))
        heads = self._positioned(raw, context)
        if saved is not None:
            heads = [states.detach().requires_grad_() for states in heads]
        # The kernels' own backward passes are used, through a small graph of their own.
        with torch.set_grad_enabled(saved is not None):
            attended = self.attend(heads[0], heads[1], heads[2], context.layout)
        mixed = self.out.prepared(self._needed(attended.flatten(1), context))
        middle = self.out.add_to(self._needed(x, context) if copy is None else copy, mixed.whole)
        if saved is not None:
            saved.attention = (normed, raw, heads, attended, mixed.low.clone())
        return middle

    def _attention_backward(self, dy: Wide, saved: Saved, context: Context, gradients: dict[Tensor, Tensor]) -> Wide:
        (normed, raw, heads, attended, mixed_low), saved.attention = saved.attention, ()
        tokens = len(saved.x)
        d_mixed = self.out.backward(dy)
        self.out.add_gradients(gradients, dy, self._needed(attended.flatten(1), context), mixed_low)
        if self.last:
            d_mixed = d_mixed.new_zeros(tokens, self.out.inputs).index_copy_(0, context.scored, d_mixed)
            dy, scored = self.wide(tokens, self.width), dy.whole
            dy.whole.zero_().index_copy_(0, context.scored, scored)
        slopes = list(torch.autograd.grad(attended, heads, d_mixed.view_as(attended)))
        del attended, d_mixed
        d_qkv = self.wide(tokens, self.qkv.outputs)
        targets = self._heads(d_qkv.values)
        if (layout := context.layout).shares_keys:
            for index in (1, 2):
                by_segment = slopes[index].contiguous().flatten(1)
                row_sums.add_up(by_segment, layout.uses, layout.use_offsets, targets[index].flatten(1))
            slopes[1] = targets[1]
        else:
            targets[2].copy_(slopes[2])
        for index, norm in enumerate(self.head_norms):
            rotary.backward(slopes[index], raw[index], context.cos, context.sin, norm, targets[index])
        # The embeddings are frozen, so nothing reads the first layer's result.
        d_normed = self.qkv.backward(d_qkv, needed=not self.first)
        self.qkv.add_gradients(gradients, d_qkv, normed.values, normed.low)
        if not self.first:
            rms_norm.backward(d_normed, saved.x, *self.norms[0], dy.values, dy.values)
        return dy

    def _positioned(self, raw: tuple[Tensor, ...], context: Context) -> list[Tensor]:
        """Queries, keys and values as attention takes them: rotated, and the last two by segment."""
        heads = list(raw)
        for index, norm in enumerate(self.head_norms):
            # The norm's backward pass needs its input, so then the rotation is not done in place.
            heads[index] = torch.empty_like(raw[index]) if norm else raw[index]
            rotary.forward(raw[index], context.cos, context.sin, norm, heads[index])
        return [heads[0], *map(context.layout.gather, heads[1:])]

    def _heads(self, qkv: Tensor) -> tuple[Tensor, ...]:
        return qkv.view(len(qkv), -1, self.head_size).split_with_sizes(self.head_counts, dim=1)

    def _needed(self, values: Tensor, context: Context) -> Tensor:
        """After the last attention, only the positions under the loss matter."""
        return values.index_select(0, context.scored) if self.last else values


def norm_of(module: Any) -> tuple[Tensor, float]:
    return module.weight, module.variance_epsilon

"""The Llama shape of decoder with a hand-written backward pass, reading the standard modules' own weights."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fa2_recipes.attention.backends import Options, attend
from fa2_recipes.attention.layout import Layout
from fa2_recipes.fast.coverage import projections
from fa2_recipes.fast.head import score_tokens
from fa2_recipes.fast.packing import Packed
from fa2_recipes.fast.projection import Projection, Slot, rank_of
from fa2_recipes.ops import rms_norm, rotary, swiglu

# Rows of a buffer stay aligned to 128 bytes, and the products' inner dimension to a whole tile.
_ALIGNMENT = 64


@dataclass
class _Context:
    """What all layers share in one micro-batch."""

    layout: Layout
    cos: Tensor
    sin: Tensor
    scored: Tensor


@dataclass
class _Saved:
    """What one layer keeps for its backward pass. A recomputed layer keeps only `x` and `down_low`."""

    x: Tensor
    down_low: Tensor | None = None
    attention: tuple[Tensor, ...] = ()
    mlp: tuple[Tensor, ...] = ()


class _Layer:
    def __init__(self, module: Any, spare: int, dtype: torch.dtype, backend: str, first: bool, last: bool) -> None:
        self.projections = [Projection(group, spare, dtype) for group in projections(module).values()]
        self.qkv, self.out, self.gate_up, self.down = self.projections
        attention = module.self_attn
        self.norms = [_norm(module.input_layernorm), _norm(module.post_attention_layernorm)]
        self.head_norms = [
            _norm(getattr(attention, n)) if hasattr(attention, n) else None for n in ("q_norm", "k_norm")
        ]
        # Qwen sets the window for each layer, and Mistral for the model.
        window = getattr(attention, "sliding_window", None)
        window = attention.config.sliding_window if attention.config.model_type == "mistral" else window
        self.attend = functools.partial(attend, backend, options=Options(attention.scaling, window))
        self.head_size, self.first, self.last = attention.head_dim, first, last

    def forward(self, x: Tensor, context: _Context, keep: bool, finish: bool = True) -> tuple[Tensor, _Saved]:
        """A recomputation does not `finish`: the backward pass needs nothing of the down projection."""
        saved = _Saved(x)
        middle = self._attention(x, context, saved if keep else None)
        normed = self.gate_up.new_input(len(middle))
        rms_norm.forward(middle, *self.norms[1], normed[:, : self.gate_up.inputs])
        gate_up = self.gate_up.new_output(len(middle))
        self.gate_up.forward(normed, out=gate_up[:, : self.gate_up.outputs])
        saved.mlp = (middle, normed, gate_up) if keep else ()
        if not finish:
            return middle, saved
        active = self.down.new_input(len(middle))
        swiglu.forward(gate_up[:, : self.gate_up.outputs], active[:, : self.down.inputs])
        del normed, gate_up
        y = self.down.forward(active, residual=middle)
        saved.down_low = active[:, self.down.inputs :].clone()
        return y, saved

    def backward(self, dy: Tensor, saved: _Saved, context: _Context, gradients: dict[Tensor, Tensor]) -> Tensor:
        """`dy` and the result have spare columns."""
        down_low, width = saved.down_low, self.down.outputs
        assert down_low is not None
        if not saved.mlp:
            saved = self.forward(saved.x.to(dy.device, non_blocking=True), context, keep=True, finish=False)[1]
        (middle, normed, gate_up), saved.mlp = saved.mlp, ()
        active = self.down.backward(dy)
        swiglu.backward(gate_up[:, : self.gate_up.outputs], active)
        self.down.add_gradients(gradients, dy, active, down_low)
        del active
        d_normed = self.gate_up.backward(gate_up)
        self.gate_up.add_gradients(gradients, gate_up, normed[:, :width], normed[:, width:])
        rms_norm.backward(d_normed, middle, *self.norms[1], dy[:, :width], dy[:, :width])
        del middle, normed, gate_up, d_normed
        return self._attention_backward(dy, saved, context, gradients)

    def _attention(self, x: Tensor, context: _Context, saved: _Saved | None) -> Tensor:
        normed = self.qkv.new_input(len(x))
        rms_norm.forward(x, *self.norms[0], normed[:, : self.qkv.inputs])
        qkv = self.qkv.forward(normed)
        heads = self._heads(qkv)
        for index, norm in enumerate(self.head_norms):
            # The norm's backward pass needs its input, so then the rotation is not done in place.
            raw, heads[index] = heads[index], torch.empty_like(heads[index]) if norm else heads[index]
            rotary.forward(raw, context.cos, context.sin, norm, heads[index])
        # The kernels' own backward passes are used, through a small graph of their own.
        with torch.set_grad_enabled(saved is not None):
            q, k, v = (states.detach().requires_grad_(saved is not None) for states in heads)
            attended = self.attend(q, k, v, context.layout)
        mixed = self._needed(attended.detach().flatten(1), context)
        wide = self.out.new_input(len(mixed))
        wide[:, : self.out.inputs].copy_(mixed)
        if saved is None:
            del normed, qkv, heads, q, k, v, attended, mixed
            return self.out.forward(wide, residual=self._needed(x, context))
        middle = self.out.forward(wide, residual=self._needed(x, context))
        saved.attention = (normed, qkv, q, k, v, attended, wide[:, self.out.inputs :].clone())
        return middle

    def _attention_backward(
        self, dy: Tensor, saved: _Saved, context: _Context, gradients: dict[Tensor, Tensor]
    ) -> Tensor:
        (normed, qkv, q, k, v, attended, out_low), saved.attention = saved.attention, ()
        tokens, width = len(saved.x), self.qkv.inputs
        d_mixed = self.out.backward(dy)
        self.out.add_gradients(gradients, dy, self._needed(attended.detach().flatten(1), context), out_low)
        if self.last:
            d_mixed, dy = (d.new_zeros(tokens, d.size(1)).index_copy_(0, context.scored, d) for d in (d_mixed, dy))
        dq, dk, dv = torch.autograd.grad(attended, (q, k, v), d_mixed.view_as(attended))
        del attended, d_mixed
        d_qkv = self.qkv.new_output(tokens)
        *targets, v_target = self._heads(d_qkv)
        for slope, raw, norm, target in zip((dq, dk), self._heads(qkv), self.head_norms, targets, strict=False):
            rotary.backward(slope, raw, context.cos, context.sin, norm, target)
        v_target.copy_(dv)
        # The embeddings are frozen, so nothing reads the first layer's result.
        d_normed = self.qkv.backward(d_qkv, needed=not self.first)
        self.qkv.add_gradients(gradients, d_qkv, normed[:, :width], normed[:, width:])
        if not self.first:
            rms_norm.backward(d_normed, saved.x, *self.norms[0], dy[:, :width], dy[:, :width])
        return dy

    def _heads(self, qkv: Tensor) -> list[Tensor]:
        return [qkv[:, rows].unflatten(1, (-1, self.head_size)) for _, rows in self.qkv.bases]

    def _needed(self, values: Tensor, context: _Context) -> Tensor:
        """After the last attention, only the positions under the loss matter."""
        return values.index_select(0, context.scored) if self.last else values


def _norm(module: Any) -> tuple[Tensor, float]:
    return module.weight, module.variance_epsilon


class FusedModel:
    """Answers `base(fused_batch=packed)` with TRL's per-token fields. Any other call goes to the plain modules."""

    def __init__(self, base: PreTrainedModel, dtype: torch.dtype, backend: str) -> None:
        self.base, self.dtype = base, dtype
        modules = list(base.model.layers)
        rank = max(rank_of(group) for module in modules for group in projections(module).values())
        spare = -(-rank // _ALIGNMENT) * _ALIGNMENT
        self.layers = [_Layer(m, spare, dtype, backend, m is modules[0], m is modules[-1]) for m in modules]
        adapters = [one for layer in self.layers for projection in layer.projections for one in projection.adapters]
        self.weights = [weight for adapter in adapters for weight in (adapter.a, adapter.b)]
        self.recomputed, self.offload = 0, False
        self.cache(0)
        self._plain = base.forward

        @functools.wraps(self._plain)
        def forward(*args: Any, fused_batch: Packed | None = None, **kwargs: Any) -> Any:
            return self._plain(*args, **kwargs) if fused_batch is None else self._forward(fused_batch)

        base.forward = forward

    def remove(self) -> None:
        self.base.forward = self._plain

    def cache(self, count: int) -> None:
        """Gives `count` layers buffers of their own, so that they dequantize once. The others take turns in one set."""
        everything = [(index, one) for index, layer in enumerate(self.layers) for one in layer.projections]
        for _, projection in everything:
            projection.slot = Slot(torch.empty(0))
        shared: dict[tuple[int, ...], Slot] = {}
        for index, projection in everything:
            key = (index if index < count else -1, self.layers[index].projections.index(projection), *projection.shape)
            projection.slot = shared[key] = shared.get(key) or projection.new_slot()

    def _forward(self, packed: Packed) -> dict[str, Tensor]:
        decoder = self.base.model
        x = decoder.embed_tokens(packed.input_ids)[0].to(self.dtype)
        # The rotary module answers in the dtype of what it is given.
        angles = decoder.rotary_emb(x.new_empty(0, dtype=torch.float32), packed.position_ids)
        cos, sin = (table[0].chunk(2, dim=1)[0] for table in angles)
        context = _Context(packed.layout, cos, sin, packed.scored)
        with torch.autocast(x.device.type, enabled=False):
            hidden = _Decoder.apply(self, context, torch.is_grad_enabled(), x, *self.weights)
            return score_tokens(hidden, self.base.lm_head.weight, packed.shift_labels[0, packed.scored], len(x))


class _Decoder(torch.autograd.Function):
    """From the embeddings to the normed hidden states of the scored positions."""

    @staticmethod
    def forward(ctx: Any, model: FusedModel, context: _Context, training: bool, x: Tensor, *_: Tensor) -> Tensor:
        ctx.model, ctx.context, ctx.layers = model, context, []
        for index, layer in enumerate(model.layers):
            keep = training and index >= model.recomputed
            x, saved = layer.forward(x, context, keep)
            if training:
                if model.offload and not keep:
                    saved.x = saved.x.to("cpu", non_blocking=True)
                ctx.layers.append(saved)
        ctx.last = x
        hidden = torch.empty_like(x)
        rms_norm.forward(x, *_norm(model.base.model.norm), hidden)
        return hidden

    @staticmethod
    def backward(ctx: Any, d_hidden: Tensor) -> tuple[Tensor | None, ...]:
        model: FusedModel = ctx.model
        gradients: dict[Tensor, Tensor] = {}
        dy = model.layers[-1].down.new_output(len(d_hidden))
        rms_norm.backward(
            d_hidden.contiguous(), ctx.last, *_norm(model.base.model.norm), None, dy[:, : ctx.last.size(1)]
        )
        ctx.last = None
        with torch.autocast(dy.device.type, enabled=False):
            for layer in reversed(model.layers):
                dy = layer.backward(dy, ctx.layers.pop(), ctx.context, gradients)
        return None, None, None, None, *(gradients[weight] for weight in model.weights)

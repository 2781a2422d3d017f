"""Attention as a block: the merged projection, the heads' norms and rotary embedding, and the output projection."""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from fa2_recipes.attention.backends import Options
from fa2_recipes.attention.cached import CachedLayout
from fa2_recipes.fused.block import Block, Call, Forwards
from fa2_recipes.fused.context import Context
from fa2_recipes.fused.norm import FusedNorm
from fa2_recipes.fused.projection import Grads, Projection, Wide
from fa2_recipes.fused.sizes import Sizes, Units, attention_grads
from fa2_recipes.models.families.description import Attention, Family
from fa2_recipes.ops import head_gate, rms_norm, rotary


@dataclass
class _Heads:
    """Heads that one launch normalizes and rotates, on their way from the projection's output to attention's input."""

    source: slice
    target: slice
    norm: FusedNorm | None
    over_all: bool
    """Whether the norm is over all these heads together."""
    table: int | None
    """Which of the call's angles they take: 0 for the queries', 1 for the keys'."""

    def forward(self, raw: Tensor, states: Tensor, angles: Any) -> None:
        x, out, norm = raw[:, self.source], states[:, self.target], self.norm.now if self.norm else None
        if norm and self.over_all:
            rms_norm.forward(x.flatten(1), norm, out.flatten(1))
            x, norm = out, None
        rotary.forward(x, self._angles(angles), norm, out)

    def backward(self, d_states: Tensor, raw: Any, angles: Any, grads: Grads, out: Tensor) -> None:
        """From these heads of `d_states`, which it may change, writes the gradient of their source to `out`."""
        grad, norm, angles = d_states[:, self.target], self.norm, self._angles(angles)
        x = raw[:, self.source] if norm else grad
        if norm and (norm.trainable or self.over_all):
            rotary.backward(grad, grad, angles, None, grad)
            if self.over_all:
                norm.backward(grad.flatten(1), x.flatten(1), None, grad.flatten(1), grads)
                norm = None
            else:
                # That kernel takes heads that lie side by side.
                norm.add_grad(grads, grad, x.contiguous() if self.source.step else x)
            angles = None
        if norm or angles:
            rotary.backward(grad, x, angles, norm.now if norm else None, out)
        else:
            out.copy_(grad)

    def _angles(self, angles: Any) -> rotary.Angles | None:
        return None if self.table is None else angles[self.table]


class AttentionBlock(Block):
    def __init__(
        self, layer: Any, index: int, family: Family, part: Attention, first: Projection, last: Projection
    ) -> None:
        super().__init__(layer, index, family, part, first, last)
        module, self._part = self.module, part
        self.options = Options(float(module.scaling), part.window(module), part.softcap(module))
        self._stores, self._reuses = part.stores_keys(module), part.reuses_keys(module)
        self._values_from_keys = part.values_from_keys(module) and not self._reuses
        self.head_size = module.head_dim
        q = self._queries = last.inputs // self.head_size
        self._gates = slice(1, 2 * q, 2) if part.gates_output else None
        k = (first.outputs // self.head_size - (2 * q if self._gates else q)) // (1 if self._values_from_keys else 2)
        self._head_count = q + 2 * k
        self._key_heads = q // module.num_key_value_groups
        targets = [slice(q), slice(q, q + k), slice(q + k, q + 2 * k)]
        sources = [*targets[:2], targets[1 if self._values_from_keys else 2]]
        if self._gates:
            sources = [slice(0, 2 * q, 2), *(slice(one.start + q, one.stop + q) for one in sources[1:])]
        self._moves_heads = sources != targets
        tables = (0, 1, None) if part.rotates(module) else (None, None, None)
        norms = [getattr(module, name, None) if name else None for name in part.norms]
        self._groups = [
            _Heads(source, target, FusedNorm(norm, family.norm_offset) if norm else None, over_all, table)
            for source, target, norm, table in zip(sources[: 3 if k else 1], targets, norms, tables, strict=False)
            for over_all in [part.norms_over == "all heads"]
        ]
        # A norm needs its input for the backward pass. Without norms the heads are rotated where they lie.
        self._in_place = not (self._moves_heads or any(group.norm for group in self._groups))
        if self._in_place:
            self._groups = [group for group in self._groups if group.table is not None]
            if self._groups and part.query_scale is None:
                self._groups = [_Heads(slice(q + k), slice(q + k), None, False, 1)]
        self.trainable += [weight for group in self._groups if group.norm for weight in group.norm.trainable]
        self.needs = self.head_size, self.options.softcap, part.sinks is not None
        """What decides its kernels."""
        self.cache_name, self.cache_entry = self._reuses or self._stores or index, (2 * self._key_heads, self.head_size)
        """Where a cache keeps its keys and values while the model generates, and their shape for one token."""
        if part.sinks and getattr(module, part.sinks).requires_grad:
            self.trainable.append((module, part.sinks))

    def forwards(self, context: Context) -> Forwards:
        def forward(hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any) -> tuple[Any, None]:
            shared = context.forward_only[self._reuses] if self._reuses else None
            result, key_value = self(context, hidden_states, shared, self._angles(context, *position_embeddings))
            if self._stores:
                context.forward_only[self._stores] = key_value
            return result, None

        return super().forwards(context) | {self.module: forward}

    def mix(self, normed: Wide, call: Call, keep: bool) -> Tensor:
        context = call.context
        raw = self._by_head(self.first.forward(normed, call.first))
        states = raw if self._in_place else raw.new_empty(len(raw), self._head_count, self.head_size)
        for group in self._groups:
            group.forward(raw, states, call.angles)
        query, key_value = self._split(states)
        if self._stores:
            call.second_output = key_value.clone()
        options = replace(self.options, sinks=self._sinks) if self._part.sinks else self.options
        key_value, layout = call.extra if self._reuses else key_value, context.packed.layout
        kernels, backward = context.kernels(*self.needs), None
        if keep:
            attended, backward = kernels.with_backward(query, key_value, layout, options, self._parts(context.tiles))
        elif isinstance(layout, CachedLayout):
            attended = layout.attend(self.cache_name, query, key_value, options, kernels.forward)
        else:
            attended = kernels.forward(query, key_value, layout, options)
        attended = attended.detach()
        if self._gates:
            ungated, attended = attended.contiguous(), attended.new_empty(attended.shape)
            head_gate.forward(ungated, raw[:, self._gates], attended)
        attended = attended.flatten(1)
        if self.narrows:
            attended = attended.index_select(0, context.packed.scored)
        call.inner = (None if self._in_place else raw, backward, attended) if keep else None
        return attended

    def mix_backward(self, dy: Wide, d_second: Any, call: Call, grads: Grads, needed: bool) -> tuple[Any, Any]:
        (raw, backward, attended), call.inner = call.inner, None
        context, normed = call.context, call.normed
        tokens = len(normed.values)
        d_attended = self.last.backward(dy, call.last)
        self.last.add_grads(grads, dy, attended, call.last_low, call.last)
        d_attended = self._for_all_tokens(d_attended, context)
        d_qkv = context.wide(d_attended, tokens, self.first.outputs)
        d_raw = d_states = self._by_head(d_qkv.values)
        if self._moves_heads:
            d_states = d_raw.new_empty(tokens, self._head_count, self.head_size)
        if self._gates:
            gated = self._by_head(self._for_all_tokens(attended, context))
            head_gate.backward(self._by_head(d_attended), raw[:, self._gates], gated, d_raw[:, self._gates])
            del gated
        d_query, d_key_value = self._split(d_states)
        d_extra = call.extra.new_empty(call.extra.shape) if self._reuses else None
        d_sinks = backward(self._by_head(d_attended), d_query, d_key_value if d_extra is None else d_extra)
        if d_sinks is not None:
            grads[self._sinks] = d_sinks
        del backward, attended, d_attended
        if self._stores:
            d_key_value += d_second
        for at, group in enumerate(self._groups):
            if self._values_from_keys and at == 2:
                group.backward(d_states, raw, call.angles, grads, d_states[:, group.target])
                d_raw[:, group.source] += d_states[:, group.target]
            else:
                group.backward(d_states, raw, call.angles, grads, d_raw[:, group.source])
        d_normed = self.first.backward(d_qkv, call.first, needed)
        self.first.add_grads(grads, d_qkv, normed.values, normed.low, call.first)
        return d_normed, d_extra

    def mix_sizes(self, units: Units) -> Sizes:
        queries, keys = self.last.inputs, self._key_heads * self.head_size
        states, raw = self._head_count * self.head_size, 0 if self._in_place else self.first.outputs
        gathered = 2 * keys * units.keys_per_token if units.keys_per_token > 1 else 0
        gated = queries if self._gates else 0
        # Stored keys stay beside their gradient until this block's backward pass.
        stored = 4 * keys * units.value if self._stores else 0
        # The parts' outputs stay beside the whole one.
        parts = self._parts(units.tiles)
        outputs = queries * min(parts, 2)
        return Sizes(
            kept=units.value * (states + raw + gathered + outputs + gated) + 4 * self._queries + stored,
            boundary=stored,
            working=attention_grads(queries, keys, units) / parts + units.value * (states + gathered + 2 * gated),
        )

    def _parts(self, tiles: int) -> int:
        """Where the MLP takes the tokens in `tiles`, attention takes the heads in so many parts. Sinks stay whole."""
        return 1 if self._part.sinks else math.gcd(tiles, self._key_heads)

    @property
    def _sinks(self) -> Tensor:
        return getattr(self.module, str(self._part.sinks))

    def _angles(self, context: Context, cos: Tensor, sin: Tensor) -> tuple[rotary.Angles, rotary.Angles]:
        """Those of the queries and of the keys. Layers with the same rotary table share them."""
        if cos not in context.forward_only:
            interleaved, pairs = self._part.rotary_pairs == "neighbours", cos.size(2) // self._part.rotary_copies
            queries = keys = rotary.Angles(cos[0, :, :pairs], sin[0, :, :pairs], interleaved)
            if self._part.query_scale:
                scale = self._part.query_scale(self.module, context.packed.position_ids[0])[:, None]
                queries = rotary.Angles(keys.cos * scale, keys.sin * scale, interleaved)
            context.forward_only[cos] = queries, keys
        return context.forward_only[cos]

    def _for_all_tokens(self, values: Tensor, context: Context) -> Tensor:
        """Undoes the narrowing, with zeros for the tokens that are not scored."""
        if not self.narrows:
            return values
        tokens = context.packed.input_ids.size(1)
        return values.new_zeros(tokens, values.size(1)).index_copy_(0, context.packed.scored, values)

    def _by_head(self, values: Tensor) -> Tensor:
        return values.view(values.size(0), -1, self.head_size)

    def _split(self, states: Tensor) -> tuple[Tensor, Tensor]:
        query, key_value = states.split_with_sizes([self._queries, self._head_count - self._queries], dim=1)
        return query, key_value

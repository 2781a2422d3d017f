"""A mixture of experts. One autograd function sorts the tokens by expert and computes both grouped products with LoRA.

The norms around it are fused too. The router and any shared expert are small and differ by family: they stay stock.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fa2_recipes.fused import sizes
from fa2_recipes.fused.block import Forwards
from fa2_recipes.fused.context import Context
from fa2_recipes.fused.coverage import ACTIVATIONS
from fa2_recipes.fused.norm import FusedNorm
from fa2_recipes.fused.projection import Grads
from fa2_recipes.fused.stack import StackProjection
from fa2_recipes.fused.stock import recomputed
from fa2_recipes.inspection.architecture import largest
from fa2_recipes.models import experts
from fa2_recipes.models.expert_products import sort_by_expert
from fa2_recipes.models.families.description import Experts, Family, config_of
from fa2_recipes.ops import routed_glu, row_sums


class ExpertsBlock:
    def __init__(self, layer: Any, index: int, family: Family, part: Experts, dtype: torch.dtype) -> None:
        self._index, self._config, self._is_beside = index, config_of(layer), part.beside is not None
        self._module, self._experts = layer.get_submodule(part.module), layer.get_submodule(part.stacks)
        self._norm_before, *others = map(layer.get_submodule, (part.norm_before, *part.other_norms))
        self._norms = {module: FusedNorm(module, family.norm_offset) for module in (self._norm_before, *others)}
        stacks = experts.stacks(self._experts)
        self.first, self.last = (StackProjection(stack, dtype) for stack in stacks)
        clamp = part.clamp(stacks[0].owner)
        self.gate = routed_glu.Gate(not clamp and ACTIVATIONS[family.activation(self._config)], clamp)

    def forwards(self, context: Context) -> Forwards:
        adapted = getattr(context.packed.layout, "adapted", context.adapted)

        def compute(x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
            trainable = (getattr(owner, name) for owner, name in self.first.trainable + self.last.trainable)
            with torch.autocast(x.device.type, enabled=False):
                return _Function.apply(self, adapted, x, chosen, weights, *trainable)

        forwards: Forwards = {module: partial(norm, context=context) for module, norm in self._norms.items()}
        forwards[self._experts] = compute
        if self._index < context.recomputed:
            forwards |= recomputed(
                self._module, self._norm_before, dict(forwards), context.offloader is not None and not self._is_beside
            )
        return forwards

    def sizes(self, units: sizes.Units) -> sizes.Sizes:
        first, last, active = self.first, self.last, experts.active(self._config) or 1
        hidden, inner = first.inputs, last.inputs
        # Each choice has its weight, and its place, in the router's order and in the experts'.
        own = active * (units.value * (2 * inner + first.spare + last.spare) + 20)
        shared = largest(self._config, "shared_expert_intermediate_size") or 0
        shared += (largest(self._config, "n_shared_experts") or 0) * inner
        # The router's logits, and its softmax in fp32. The balancing loss has another.
        stock: float = 12 * first.count + units.value * (4 * shared + hidden * bool(shared))
        stock += sizes.adapters(self._module.modules(), units)
        # An MLP beside the experts keeps the same input, which the router's norm reads too. Other norms keep theirs.
        x, normed = units.stream * hidden, units.value * hidden * max(len(self._norms) - 2, 0)
        # The gradients of the two products' outputs, and that of the activation.
        working = units.value * (active * (hidden + 3 * inner + 2 * last.spare + first.spare) + 2 * hidden)
        kept = (0 if self._is_beside else x) + normed + units.value * hidden + own + stock
        return sizes.Sizes(kept, x + normed + 4 * first.count, working, offloadable=0 if self._is_beside else x)


def _add_choices(rows: Tensor, places: Tensor, tokens: int) -> Tensor:
    """Adds the rows of each token, in fp32 and in a fixed order."""
    total, starts = rows.new_empty(tokens, rows.size(1)), torch.arange(tokens + 1, device=rows.device)
    row_sums.add_up(rows, places, starts * (len(rows) // tokens), total)
    return total


class _Function(torch.autograd.Function):
    """The router's weight multiplies the activation, so the experts' outputs need not be kept for its gradient."""

    @staticmethod
    def forward(
        ctx: Any, block: ExpertsBlock, adapted: Any, x: Tensor, chosen: Tensor, weights: Tensor, *trainable: Tensor
    ) -> Tensor:
        first, last = block.first, block.last
        order, places, ends = sort_by_expert(chosen, first.count)
        rows, factors = first.spread(x, places), weights.flatten().float()[order]
        adapted = adapted[order // chosen.size(1)] if isinstance(adapted, Tensor) else adapted
        gate_up = first.forward(rows, ends, adapted, 1.0)
        first_low = None if rows.low is None else rows.low.clone()
        del rows
        active = last.wide(x, len(order), last.inputs)
        routed_glu.forward(gate_up, factors, block.gate, active.values)
        y = _add_choices(last.forward(active, ends, adapted, factors), places, len(x))
        last_low = None if active.low is None else active.low.clone()
        ctx.block, ctx.trainable, ctx.choices = block, trainable, chosen.shape
        ctx.save_for_backward(x, places, ends, factors, gate_up, first_low, last_low)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        x, places, ends, factors, gate_up, first_low, last_low = ctx.saved_tensors
        block, needs_dx = ctx.block, ctx.needs_input_grad[2]
        first, last = block.first, block.last
        grads: Grads = {}
        d_rows = last.spread(dy, places)
        d_active, d_gate_up = last.backward(d_rows, ends), first.wide(x, *gate_up.shape)
        # This also turns `d_active` into the activation.
        d_factors = routed_glu.backward(gate_up, factors, block.gate, d_active, d_gate_up.values)
        d_factors += last.bias_factors_grad(d_rows)
        last.add_grads(grads, d_rows, d_active, last_low, ends)
        del d_rows, d_active
        dx = first.backward(d_gate_up, ends, needs_dx)
        dx = _add_choices(dx, places, len(x)) if needs_dx else None
        if first.trainable:
            first.add_grads(grads, d_gate_up, first.spread(x, places).values, first_low, ends)
        return None, None, dx, None, d_factors[places].view(ctx.choices), *(grads[weight] for weight in ctx.trainable)

"""What all blocks have in common: a norm, a first projection, a last projection, another norm and the residual.

A block takes the place of about half a stock decoder layer, as one autograd function with a hand-written backward pass.
The layer's own `forward` still runs. The norms that a block has taken over pass their input on, and the block's result
is an `Added`, so that the layer's `residual + result` gives the sum that the block has already made.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fa2_recipes.fused.buffers import Loader
from fa2_recipes.fused.context import Context
from fa2_recipes.fused.norm import FusedNorm
from fa2_recipes.fused.projection import Grads, Memo, Projection, Wide
from fa2_recipes.fused.sizes import Sizes, Units
from fa2_recipes.models.families.description import Family, Part
from fa2_recipes.ops import rms_norm

Forwards = dict[nn.Module, Callable[..., Any]]
"""What some stock modules compute in place of their own `forward`."""


class Added:
    """A part's result, to which the residual has been added."""

    def __init__(self, total: Tensor) -> None:
        self._total = total

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, operands: tuple[Any, ...], _options: Any = None) -> Tensor:
        # `__radd__` would do, but a tensor gets there by a C++ exception, which costs more than the block's launches.
        if function is not Tensor.add:
            raise TypeError(f"the layer does more with a part's result than add it: {function.__name__}")
        return operands[1]._total


def unchanged(value: Any) -> Any:
    return value


@dataclass(slots=True)
class Call:
    """One block on one micro-batch, from the forward pass to the backward pass."""

    block: "Block"
    context: Context
    first: Memo
    last: Memo
    extra: Any
    """A second input that takes a gradient, such as another layer's keys."""
    angles: Any
    x: Any = None
    """The input. If it is not kept: its number in the offloader, or the earlier call that computes it again."""
    last_low: Any = None
    normed: Any = None
    inner: Any = None
    branch: Any = None
    """The last projection's output, if a norm follows."""
    second_output: Any = None

    def input(self) -> Tensor:
        """Brings the input back, if it was not kept."""
        if isinstance(self.x, Call):
            self.x = self.x.recompute(finish=True)
        elif isinstance(self.x, int):
            assert self.context.offloader is not None
            self.x = self.context.offloader.pop(self.x)
        return self.x

    def recompute(self, finish: bool) -> Any:
        """Brings back what the backward pass needs. With `finish`, also returns the block's output."""
        output = self.block.forward(self.input(), self, keep=True, finish=finish)
        self.second_output = None
        return output


class Block:
    """A subclass gives what lies between the two projections: `mix`, `mix_backward`, `mix_sizes` and `forwards`."""

    gelu = False
    loader: Loader

    def __init__(self, layer: Any, index: int, family: Family, part: Part, first: Projection, last: Projection) -> None:
        self.index, self.first, self.last = index, first, last
        self.module = layer.get_submodule(part.module)
        before, after, dropout = (
            layer.get_submodule(name) if name else None
            for name in (part.norm_before, part.norm_after, part.dropout_after)
        )
        self.adds_residual = part.adds_residual and not getattr(dropout, "p", 0)
        self.norm_before, self.norm_after = (
            FusedNorm(norm, family.norm_offset) if norm else None for norm in (before, after)
        )
        taken_over = (before, after, dropout if self.adds_residual else None)
        self._passing: Forwards = {module: unchanged for module in taken_over if module}
        owners = (first, last, self.norm_before, self.norm_after)
        self.trainable = [weight for owner in owners if owner for weight in owner.trainable]
        self.leads = False
        """Whether it is its layer's first block, which loads the layer's weights."""
        self.follows = False
        """Whether its input is the output of the block before, and so need not be kept for recomputing."""
        self.narrows = False
        """Whether it drops the tokens that are not scored. After the last attention, nothing reads them."""
        self.offloads = True

    def forwards(self, context: Context) -> Forwards:
        return dict(self._passing)

    def mix(self, normed: Wide, call: Call, keep: bool) -> Tensor:
        """From the first projection's input to the source of the last one's. With `keep`, fills `call.inner`."""
        raise NotImplementedError

    def last_input(self, source: Tensor, call: Call) -> Wide:
        """The last projection's input, from the result of `mix`."""
        return self.last.input_from(source, call.last, call.context.adapted, self.gelu)

    def mix_backward(self, dy: Wide, d_second: Any, call: Call, grads: Grads, needed: bool) -> tuple[Any, Any]:
        """From the last projection's output back to the first one's input. Also gives `call.extra`'s gradient."""
        raise NotImplementedError

    def mix_sizes(self, units: Units) -> Sizes:
        raise NotImplementedError

    def sizes(self, units: Units) -> Sizes:
        mix, hidden, spare = self.mix_sizes(units), self.first.inputs, self.first.spare
        x, low = units.stream * hidden, units.value * spare
        values = hidden + spare + hidden * (self.norm_after is not None)
        outputs = [projection.outputs for projection in (self.first, self.last) if projection.keeps_output]
        # The output's gradient is there throughout, beside a copy unless it has the compute dtype and no norm follows.
        dy = x + (units.value * hidden if self.norm_after or units.stream != units.value else 0)
        products = max(self.first.working, self.last.working)
        products += units.value * (hidden + max(outputs, default=0) * (3 if self.first.rate else 1))
        return Sizes(
            kept=x + low + units.value * (values + sum(outputs)) + mix.kept,
            boundary=x * (not self.follows) + low + mix.boundary,
            working=dy + products + mix.working,
            offloadable=x * (not self.follows),
        )

    def new_call(self, context: Context, extra: Any = None, angles: Any = None) -> Call:
        seeds = context.seed, context.taping.seed if context.taping else None
        first, last = Memo(self.first.masks(*seeds)), Memo(self.last.masks(*seeds))
        return Call(self, context, first, last, extra, angles)

    def __call__(self, context: Context, x: Tensor, extra: Any = None, angles: Any = None) -> tuple[Any, Any]:
        """`x` is `[1, tokens, hidden]`. Returns what the stock module would, and the block's second output."""
        call = self.new_call(context, extra, angles)
        # As `torch.autocast(enabled=False)`, in a tenth of the time.
        device = x.device.type
        has_autocast = torch.is_autocast_enabled(device)
        torch.set_autocast_enabled(device, False)
        try:
            if torch.is_grad_enabled():
                weights = [context.taping.anchor] if context.taping else [getattr(*one) for one in self.trainable]
                y, second = _Function.apply(call, x, extra, *weights)
            else:
                self.loader.load(refresh=self.leads and context.adapted)
                y, second = self.forward(x, call, keep=False, overwrite=True), call.second_output
        finally:
            torch.set_autocast_enabled(device, has_autocast)
        return Added(y) if self.adds_residual else y, second

    def forward(self, x: Tensor, call: Call, keep: bool, finish: bool = True, overwrite: bool = False) -> Any:
        """A recomputation need not `finish`: the backward pass seldom needs the last projection's output."""
        context, rows = call.context, x[0]
        call.first.keep = call.last.keep = keep
        product_adds = self.adds_residual and self.norm_after is None and x.dtype == context.dtype
        # A last product that adds in place needs a copy of the input, which the norm writes in passing.
        copies = product_adds and finish and self.last.adds_in_place and not (overwrite or self.narrows)
        y = torch.empty_like(x) if copies and self.norm_before else None
        normed = context.wide(rows, *rows.shape)
        norm = self.norm_before.now if self.norm_before else None
        self.first.fill(normed, rows, norm, None if y is None else y[0], call.first)
        source = self.mix(normed, call, keep)
        call.normed = normed if keep else None
        del normed
        if not (finish or self.norm_after or self.last.keeps_output):
            return None
        mixed = self.last_input(source, call)
        del source
        if not overwrite and call.last_low is None and mixed.low is not None:
            call.last_low = mixed.low.clone()
        if self.narrows:
            x, overwrite = x.index_select(1, context.packed.scored), True
        if product_adds and finish:
            if y is None:
                y = x if overwrite else x.clone() if copies else torch.empty_like(x)
            self.last.add_to(x[0], mixed, call.last, y[0])
            return y
        branch = x.new_empty(x.shape, dtype=context.dtype)
        self.last.forward(mixed, call.last, branch[0])
        del mixed
        call.branch = branch[0] if keep and self.norm_after else None
        return self._finish(x, branch) if finish else None

    def backward(self, dy: Tensor, d_second: Any, call: Call, needs_dx: bool, grads: Grads) -> tuple[Any, Any]:
        """Returns the gradients of the input and of `call.extra`, and puts those of the weights in `grads`."""
        context, dy = call.context, dy[0] if dy.stride(2) == 1 else dy[0].contiguous()
        self.loader.load(refresh=False)
        if call.normed is None:
            call.recompute(finish=False)
        if self.norm_after:
            d_branch = context.wide(dy, *dy.shape)
            self.norm_after.backward(dy, call.branch, None, d_branch.values, grads)
            call.branch = None
        else:
            d_branch = context.widened(dy)
        needed = needs_dx or bool(self.norm_before and self.norm_before.trainable)
        d_normed, d_extra = self.mix_backward(d_branch, d_second, call, grads, needed)
        x, call.x, call.normed = call.x[0], None, None
        del d_branch
        if not needed:
            return None, d_extra
        if self.narrows:
            dy = dy.new_zeros(x.shape).index_copy_(0, context.packed.scored, dy)
        dx = context.new_grad(x)
        if self.norm_before:
            self.norm_before.backward(d_normed, x, dy if self.adds_residual else None, dx, grads)
        else:
            torch.add(d_normed, dy, alpha=int(self.adds_residual), out=dx)
        return dx[None], d_extra

    def _finish(self, x: Tensor, branch: Tensor) -> Tensor:
        if self.norm_after is None:
            return x + branch if self.adds_residual else branch
        y = torch.empty_like(x)
        rms_norm.forward(branch[0], self.norm_after.now, y[0], None, x[0] if self.adds_residual else None)
        return y


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, x: Tensor, extra: Any, *weights: Tensor) -> tuple[Tensor, Any]:
        block, context = call.block, call.context
        # With nothing to train here or below, no backward pass will come.
        has_backward = any(ctx.needs_input_grad)
        keep = has_backward and block.index >= context.recomputed
        before = context.forward_only.pop(Call, None)
        if has_backward:
            if block.follows and before and not keep:
                call.x = before
            elif context.offloader and block.offloads and not keep:
                call.x = context.offloader.push(x)
            else:
                call.x = x
            ctx.call, ctx.weights, context.forward_only[Call] = call, weights, call
        block.loader.load(refresh=block.leads)
        y = block.forward(x, call, keep)
        second, call.second_output = call.second_output, None
        return y, second

    @staticmethod
    def backward(ctx: Any, dy: Tensor, d_second: Any) -> tuple[Any, ...]:
        call, ctx.call = ctx.call, None
        taping = call.context.taping
        grads: Grads = taping.grads if taping else {}
        dx, d_extra = call.block.backward(dy, d_second, call, ctx.needs_input_grad[1], grads)
        return None, dx, d_extra, *(None if taping else grads[weight] for weight in ctx.weights)

"""Attention's kernels for the fused blocks, with a backward pass that writes into the blocks' buffers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from fa2_recipes.attention.backends import FLASH, Options, attend_gathered, attend_with_logsumexp
from fa2_recipes.attention.choice import kernel_obstacle
from fa2_recipes.attention.layout import Layout
from fa2_recipes.ops import attention_backward, attention_forward, row_sums, segments
from fa2_recipes.system import hardware

TRITON = "triton"

Backward = Callable[[Tensor, Tensor, Tensor], Tensor | None]
"""Takes the output's gradient, and fills those of `query` and of `key_value`. Returns that of sinks that train."""


@dataclass(frozen=True)
class Kernels:
    """`key_value` is `[tokens, heads, head size]`, with the keys' heads and then the values'."""

    backend: str
    """The forward pass: one of the back ends, or `TRITON`."""
    own_backward: bool = False
    """Whether the backward pass is `ops.attention_backward`, and not the back end's."""
    yields_images: bool = field(default=False, compare=False)
    """Whether our kernels take over where an image's tokens see both ways. A back end needs two calls for that."""

    def __str__(self) -> str:
        mixed = self.own_backward and self.backend != TRITON
        return f"{self.backend} with its backward pass in Triton" if mixed else self.backend

    def forward(self, query: Tensor, key_value: Tensor, layout: Layout, options: Options) -> Tensor:
        if self.yields_images and layout.both_ways(options.window):
            return _OURS.forward(query, key_value, layout, options)
        key_value = layout.gather(key_value)
        if self.backend == TRITON or (self.own_backward and options.sinks is not None):
            return self._with_logsumexp(query, key_value, layout, options)[0]
        key, value = key_value.chunk(2, dim=1)
        return attend_gathered(self.backend, query, key, value, layout, options)

    def with_backward(
        self, query: Tensor, key_value: Tensor, layout: Layout, options: Options, parts: int = 1
    ) -> tuple[Tensor, Backward]:
        """A back end takes the heads in so many `parts`, as its backward pass makes several copies of its input."""
        if self.yields_images and layout.both_ways(options.window):
            return _OURS.with_backward(query, key_value, layout, options)
        key_value = layout.gather(key_value)
        backward: Backward
        if self.own_backward:
            out, logsumexp = self._with_logsumexp(query, key_value, layout, options)
            backward = partial(_by_kernel, (query, key_value, out, logsumexp, layout), options)
        else:
            inputs = [[one.detach().requires_grad_() for one in part] for part in _by_heads(query, key_value, parts)]
            with torch.enable_grad():
                outs = [attend_gathered(self.backend, q, k, v, layout, options) for q, k, v in inputs]
            out = torch.cat([one.detach() for one in outs], dim=1) if parts > 1 else outs[0]
            sinks = [options.sinks] if options.sinks is not None and options.sinks.requires_grad else []
            backward = partial(_by_autograd, outs, [(*part, *sinks) for part in inputs])
        return out, partial(_by_token, backward, layout) if layout.shares_keys else backward

    def _with_logsumexp(
        self, query: Tensor, key_value: Tensor, layout: Layout, options: Options
    ) -> tuple[Tensor, Tensor]:
        if options.sinks is not None:
            # With the sink in both results, the usual backward pass is right for the queries, keys and values.
            out, logsumexp = self._with_logsumexp(query, key_value, layout, replace(options, sinks=None))
            with_sinks = torch.logaddexp(logsumexp, options.sinks.float()[:, None])
            return out.mul_((logsumexp - with_sinks).exp_().T[..., None]), with_sinks
        if self.backend == TRITON:
            return _triton_attention(query, key_value, layout, options)
        key, value = key_value.chunk(2, dim=1)
        return attend_with_logsumexp(self.backend, query, key, value, layout, options)


_OURS = Kernels(TRITON, own_backward=True)


def choose(
    is_free: bool, backend: str, dtype: torch.dtype, head_size: int, softcap: float | None, has_sinks: bool
) -> Kernels:
    """The kernels for one layer. `backend` serves every layer, and does both passes unless the choice `is_free`."""
    device = hardware.device()
    ours_suit = segments.suits(device, dtype, head_size)
    # The backward pass of FlashAttention's libraries cannot be told of sinks.
    if not is_free or (has_sinks and not ours_suit):
        return Kernels(backend)
    if segments.is_faster(device, dtype, head_size):
        return _OURS
    for flash in [backend] if backend in FLASH else FLASH:
        if kernel_obstacle(flash, dtype, head_size, Options(softcap=softcap)) is None:
            return Kernels(flash, own_backward=has_sinks, yields_images=ours_suit)
    return _OURS if ours_suit else Kernels(backend)


@wrap_torch_function(lambda query, key_value, *_: (query, key_value))
def _triton_attention(query: Tensor, key_value: Tensor, layout: Layout, options: Options) -> tuple[Tensor, Tensor]:
    """Wrapped so that the audit sees its inputs, as it sees those of PyTorch's own functions."""
    return attention_forward.kernel(query, key_value, layout, *_numbers(options))


def _numbers(options: Options) -> tuple[float, int | None, float | None]:
    assert options.scale is not None
    return options.scale, options.window, options.softcap


def _by_token(backward: Backward, layout: Layout, d_out: Tensor, d_query: Tensor, d_key_value: Tensor) -> Any:
    by_segment = d_key_value.new_empty(len(layout.index), *d_key_value.shape[1:])
    d_sinks = backward(d_out, d_query, by_segment)
    row_sums.add_up(by_segment.flatten(1), layout.uses, layout.use_offsets, d_key_value.flatten(1))
    return d_sinks


def _by_kernel(forward: tuple[Any, ...], options: Options, d_out: Tensor, d_query: Tensor, d_key_value: Tensor) -> Any:
    query, key_value, out, logsumexp, layout = forward
    attention_backward.kernel(query, key_value, out, logsumexp, layout, *_numbers(options), d_out, d_query, d_key_value)
    if options.sinks is None or not options.sinks.requires_grad:
        return None
    shares = (options.sinks.float()[:, None] - logsumexp).exp()
    return -(shares.T * (out * d_out).sum(2, dtype=torch.float32)).sum(0)


def _by_autograd(outs: list[Tensor], inputs: list[Any], d_out: Tensor, d_query: Tensor, d_key_value: Tensor) -> Any:
    d_sinks: list[Tensor] = []
    pieces = zip(outs, inputs, d_out.chunk(len(outs), dim=1), _by_heads(d_query, d_key_value, len(outs)), strict=True)
    for out, sources, d_part, targets in pieces:
        grads = list(torch.autograd.grad(out, sources, d_part))
        for target in targets:
            target.copy_(grads.pop(0))
        d_sinks += grads
    return next(iter(d_sinks), None)


def _by_heads(query: Tensor, key_value: Tensor, parts: int) -> Iterator[tuple[Tensor, ...]]:
    """The queries, keys and values of each part of the heads."""
    by_kind = key_value.chunk(2 * parts, dim=1)
    return zip(query.chunk(parts, dim=1), by_kind[:parts], by_kind[parts:], strict=True)

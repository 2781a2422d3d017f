"""Attention for the fused layers, with a backward pass that writes into their buffers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fa2_recipes import architecture, hardware
from fa2_recipes.attention.backends import FLASH, Options, attend_gathered, attend_with_sums
from fa2_recipes.attention.layout import Layout
from fa2_recipes.ops import attention_backward, row_sums

Backward = Callable[[Tensor, Tensor, Tensor], None]
"""Takes the output's gradient, and then fills those of `query` and of `key_value`."""


@dataclass(frozen=True)
class Attention:
    """`key_value` is `[tokens, heads, head size]`, with the keys' heads and then the values'."""

    backend: str
    own_backward: bool
    """Whether the backward pass is `ops.attention_backward`, and not the back end's."""

    def forward(self, query: Tensor, key_value: Tensor, layout: Layout, options: Options) -> Tensor:
        key, value = layout.gather(key_value).chunk(2, dim=1)
        return attend_gathered(self.backend, query, key, value, layout, options)

    def with_backward(
        self, query: Tensor, key_value: Tensor, layout: Layout, options: Options
    ) -> tuple[Tensor, Backward]:
        key_value = layout.gather(key_value)
        key, value = key_value.chunk(2, dim=1)
        backward: Backward
        if self.own_backward:
            assert options.scale is not None
            out, sums = attend_with_sums(self.backend, query, key, value, layout, options)
            backward = partial(
                attention_backward.kernel, query, key_value, out, sums, layout, options.scale, options.window
            )
        else:
            q, k, v = (states.detach().requires_grad_() for states in (query, key, value))
            with torch.enable_grad():
                out = attend_gathered(self.backend, q, k, v, layout, options)
            backward = partial(_by_autograd, out, (q, k, v))
        return out, partial(_by_token, backward, layout) if layout.shares_keys else backward


def choose(requested: str, backend: str, model: PreTrainedModel) -> Attention:
    """A back end that was asked for by name does both passes."""
    suits = attention_backward.suits(hardware.device(), architecture.head_size(model.config))
    return Attention(backend, own_backward=suits and backend in FLASH and requested == "auto")


def _by_token(backward: Backward, layout: Layout, d_out: Tensor, d_query: Tensor, d_key_value: Tensor) -> None:
    by_segment = d_key_value.new_empty(len(layout.index), *d_key_value.shape[1:])
    backward(d_out, d_query, by_segment)
    row_sums.add_up(by_segment.flatten(1), layout.uses, layout.use_offsets, d_key_value.flatten(1))


def _by_autograd(out: Tensor, inputs: tuple[Tensor, ...], d_out: Tensor, d_query: Tensor, d_key_value: Tensor) -> None:
    slopes = torch.autograd.grad(out, inputs, d_out)
    for target, slope in zip((d_query, *d_key_value.chunk(2, dim=1)), slopes, strict=True):
        target.copy_(slope)

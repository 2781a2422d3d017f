"""The output head with its log-softmax. The logits never exist all at once."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fa2_recipes.ops import log_softmax

Transform = tuple[float, float | None]
"""The logits' scale and soft cap."""


def score_tokens(
    hidden: Tensor, weight: Tensor, targets: Tensor, transform: Transform, tokens: int
) -> dict[str, Tensor]:
    """TRL's per-token fields. The logits of about a quarter of the micro-batch's `tokens` exist at a time."""
    chunk = min(max(tokens // 1024, 1) * 256, 4096) if hidden.is_cuda else 128
    # Even chunks, as a small last one would still read all the weights. Unaligned ones would compile a new kernel.
    count = math.ceil(len(hidden) / chunk)
    chunk = 16 * math.ceil(len(hidden) / count / 16)
    with torch.autocast(hidden.device.type, enabled=False):
        trains_head = weight.requires_grad and torch.is_grad_enabled()
        log_probs, entropy, rest = _Head.apply(hidden, weight, trains_head, targets, transform, chunk)
    fields = dict(zip(log_softmax.FIELDS, (log_probs, entropy, *rest.unbind(1)), strict=True))
    return fields | {"is_top1": fields["is_top1"].bool(), "label_mask": torch.ones_like(targets, dtype=torch.bool)}


def _chunks(
    hidden: Tensor,
    weight: Tensor,
    fields: Tensor,
    gradient: bool,
    targets: Tensor,
    transform: Transform,
    chunk: int,
    shares: Tensor | None = None,
) -> Iterator[tuple[slice, Tensor]]:
    """Fills `fields`. Yields each chunk's rows and, with `gradient`, that of their log-probabilities by the logits."""
    buffer = hidden.new_empty(min(chunk, len(hidden)), len(weight))
    for start in range(0, len(hidden), chunk):
        rows = slice(start, start + chunk)
        logits = torch.mm(hidden[rows], weight.T, out=buffer[: len(targets[rows])])
        log_softmax.score(
            logits, targets[rows], fields[rows], gradient, *transform, shares if shares is None else shares[rows]
        )
        yield rows, logits


def _new_fields(hidden: Tensor) -> Tensor:
    return hidden.new_empty(len(hidden), len(log_softmax.FIELDS), dtype=torch.float32)


def _scaled(rows: Tensor, grad: Tensor) -> Tensor:
    return torch.mul(rows, grad[:, None] / log_softmax.GRADIENT_SCALE, out=torch.empty_like(rows))


class _Head(torch.autograd.Function):
    """Gives each token's log-probability and entropy, which have gradients, and the other fields.

    For most losses a token's gradient is a number times the gradient of its log-probability. That direction is known as
    soon as the logits are, so they are computed only once. The backward pass computes them again if the head trains,
    or the loss holds the entropy: both need each token's share of the loss.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, trains_head: bool, *settings: Any) -> tuple[Tensor, ...]:
        weight, fields, ctx.settings = weight.to(hidden.dtype), _new_fields(hidden), settings
        directions = torch.empty_like(hidden) if ctx.needs_input_grad[0] and not trains_head else None
        for rows, d_logits in _chunks(hidden, weight, fields, directions is not None, *settings):
            if directions is not None:
                torch.mm(d_logits, weight, out=directions[rows])
        ctx.save_for_backward(hidden, weight, directions)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(rest := fields[:, 2:].clone())
        return fields[:, 0].clone(), fields[:, 1].clone(), rest

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, d_entropy: Tensor | None, _: None) -> tuple[Any, ...]:
        hidden, weight, directions = ctx.saved_tensors
        grad, shares = hidden.new_zeros(len(hidden), dtype=torch.float32) if grad is None else grad, None
        if d_entropy is not None:
            # The larger share becomes 1, so that the logits' gradient keeps to the range of fp16.
            both = torch.stack([grad, d_entropy], 1)
            grad = both.abs().amax(1).clamp(min=torch.finfo(both.dtype).tiny)
            shares = both / grad[:, None]
        elif directions is not None:
            return _scaled(directions, grad), *[None] * 5
        directions = torch.empty_like(hidden)
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        targets, transform, chunk = ctx.settings
        for rows, d_logits in _chunks(hidden, weight, _new_fields(hidden), True, targets, transform, chunk, shares):
            torch.mm(d_logits, weight, out=directions[rows])
            if d_weight is None:
                continue
            scaled = _scaled(hidden[rows], grad[rows])
            if hidden.is_cuda and hidden.dtype != torch.float32:
                torch.addmm(d_weight, d_logits.T, scaled, out_dtype=torch.float32, out=d_weight)
            else:
                d_weight.addmm_(d_logits.T.float(), scaled.float())
        return _scaled(directions, grad), d_weight, *[None] * 4

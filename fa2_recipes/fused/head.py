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
    function = _TrainedHead if weight.requires_grad and torch.is_grad_enabled() else _FrozenHead
    with torch.autocast(hidden.device.type, enabled=False):
        log_probs, rest = function.apply(hidden, weight, targets, transform, chunk)
    fields = dict(zip(log_softmax.FIELDS, (log_probs, *rest.unbind(1)), strict=True))
    return fields | {"is_top1": fields["is_top1"].bool(), "label_mask": torch.ones_like(targets, dtype=torch.bool)}


def _chunks(
    hidden: Tensor, weight: Tensor, fields: Tensor, gradient: bool, targets: Tensor, transform: Transform, chunk: int
) -> Iterator[tuple[slice, Tensor]]:
    """Fills `fields`. Yields each chunk's rows and, with `gradient`, that of their log-probabilities by the logits."""
    buffer = hidden.new_empty(min(chunk, len(hidden)), len(weight))
    for start in range(0, len(hidden), chunk):
        rows = slice(start, start + chunk)
        logits = torch.mm(hidden[rows], weight.T, out=buffer[: len(targets[rows])])
        log_softmax.score(logits, targets[rows], fields[rows], gradient, *transform)
        yield rows, logits


def _new_fields(hidden: Tensor) -> Tensor:
    return hidden.new_empty(len(hidden), len(log_softmax.FIELDS), dtype=torch.float32)


def _outputs(ctx: Any, fields: Tensor) -> tuple[Tensor, Tensor]:
    rest = fields[:, 1:].clone()
    ctx.mark_non_differentiable(rest)
    return fields[:, 0].clone(), rest


def _scaled(rows: Tensor, grad: Tensor) -> Tensor:
    return torch.mul(rows, grad[:, None] / log_softmax.GRADIENT_SCALE, out=torch.empty_like(rows))


class _FrozenHead(torch.autograd.Function):
    """Whatever the loss, a token's gradient is a number times the gradient of its log-probability.

    That direction is known as soon as the logits are, so they are never computed a second time.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
        training, weight, fields = ctx.needs_input_grad[0], weight.to(hidden.dtype), _new_fields(hidden)
        directions = torch.empty_like(hidden) if training else hidden
        for rows, d_logits in _chunks(hidden, weight, fields, training, *settings):
            if training:
                torch.mm(d_logits, weight, out=directions[rows])
        ctx.save_for_backward(directions)
        return _outputs(ctx, fields)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Any, ...]:
        return _scaled(ctx.saved_tensors[0], grad), None, None, None, None


class _TrainedHead(torch.autograd.Function):
    """The weight's gradient needs each token's share of the loss, so the backward pass computes the logits again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
        weight, fields, ctx.settings = weight.to(hidden.dtype), _new_fields(hidden), settings
        for _ in _chunks(hidden, weight, fields, False, *settings):
            pass
        ctx.save_for_backward(hidden, weight)
        return _outputs(ctx, fields)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Any, ...]:
        hidden, weight = ctx.saved_tensors
        directions, scaled = torch.empty_like(hidden), _scaled(hidden, grad)
        d_weight = torch.zeros_like(weight, dtype=torch.float32)
        for rows, d_logits in _chunks(hidden, weight, _new_fields(hidden), True, *ctx.settings):
            torch.mm(d_logits, weight, out=directions[rows])
            if hidden.is_cuda and hidden.dtype != torch.float32:
                torch.addmm(d_weight, d_logits.T, scaled[rows], out_dtype=torch.float32, out=d_weight)
            else:
                d_weight.addmm_(d_logits.T.float(), scaled[rows].float())
        return _scaled(directions, grad), d_weight, None, None, None

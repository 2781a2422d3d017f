"""The frozen output head and its log-softmax, in two matrix products and without ever holding all the logits."""

import math
from typing import Any

import torch
from torch import Tensor

from fa2_recipes.ops import log_softmax


def score_tokens(hidden: Tensor, weight: Tensor, targets: Tensor, tokens: int) -> dict[str, Tensor]:
    """TRL's per-token fields. The logits of about a quarter of the micro-batch's `tokens` exist at a time."""
    chunk = min(max(tokens // 1024, 1) * 256, 4096) if hidden.is_cuda else 128
    # Even chunks, as a small last one would still read all the weights. Unaligned ones would compile a new kernel.
    count = math.ceil(len(hidden) / chunk)
    chunk = 16 * math.ceil(len(hidden) / count / 16)
    log_probs, rest = _Head.apply(hidden, weight, targets, chunk)
    fields = dict(zip(log_softmax.FIELDS, (log_probs, *rest.unbind(1)), strict=True))
    return fields | {"is_top1": fields["is_top1"].bool(), "label_mask": torch.ones_like(targets, dtype=torch.bool)}


class _Head(torch.autograd.Function):
    """Whatever the loss, a token's gradient is a number times the gradient of its log-probability.

    That direction is known as soon as the logits are, so they are never computed a second time.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, chunk: int) -> tuple[Tensor, Tensor]:
        training = ctx.needs_input_grad[0]
        weight = weight.to(hidden.dtype)
        fields = hidden.new_empty(len(hidden), len(log_softmax.FIELDS), dtype=torch.float32)
        directions = torch.empty_like(hidden) if training else hidden
        buffer = hidden.new_empty(min(chunk, len(hidden)), len(weight))
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            logits = torch.mm(hidden[rows], weight.T, out=buffer[: len(targets[rows])])
            log_softmax.score(logits, targets[rows], fields[rows], training)
            if training:
                torch.mm(logits, weight, out=directions[rows])
        ctx.save_for_backward(directions)
        rest = fields[:, 1:].clone()
        ctx.mark_non_differentiable(rest)
        return fields[:, 0].clone(), rest

    @staticmethod
    def backward(ctx: Any, slope: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:
        (directions,) = ctx.saved_tensors
        scale = slope[:, None] / log_softmax.GRADIENT_SCALE
        return torch.mul(directions, scale, out=torch.empty_like(directions)), None, None, None

"""Filters the logits and draws a token for each request, without a wait for the host."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from fa2_recipes.attention.layout import upload
from fa2_recipes.batching.image_tokens import placeholders
from fa2_recipes.errors import DivergedError
from fa2_recipes.generation.requests import Sampling
from fa2_recipes.system import hardware


def barred_tokens(base: Any) -> Tensor:
    """Those that are never drawn. In an answer, an image token would be read as part of an image that is not there."""
    vocabulary = base.config.get_text_config().vocab_size
    return upload(np.array([one for one in placeholders(base.config) if one < vocabulary], np.int64), hardware.device())


def without(logits: Tensor, barred: Tensor) -> Tensor:
    """Gives the `barred` tokens a probability of 0, in place."""
    return logits.index_fill_(1, barred, -torch.inf) if len(barred) else logits


def draw(logits: Tensor, uniform: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """For each row: the token at which the summed probabilities pass its random number, and its log-probability.

    With a temperature of 0 it is the likeliest token, with its log-probability at temperature 1.
    """
    log_probs = (logits.float() / (temperature or 1)).log_softmax(1)
    if temperature:
        bounds = log_probs.exp().cumsum(1)
        chosen = torch.searchsorted(bounds, uniform[:, None] * bounds[:, -1:], right=True).clamp(max=bounds.size(1) - 1)
    else:
        chosen = logits.argmax(1, keepdim=True)
    return chosen[:, 0], log_probs.gather(1, chosen)[:, 0]


def filtered(logits: Tensor, seen: Tensor | None, sampling: Sampling) -> Tensor:
    """fp32 logits at the temperature, with -inf for the tokens that the filters leave out.

    `seen` is True for the tokens that each row's sequence holds. Only the repetition penalty reads it.
    """
    logits, penalty, filters = logits.float() / (sampling.temperature or 1), sampling.repetition_penalty, []
    if seen is not None:
        logits = torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
    filters += [TopKLogitsWarper(sampling.top_k)] if sampling.top_k else []
    filters += [TopPLogitsWarper(sampling.top_p)] if sampling.top_p < 1 else []
    filters += [MinPLogitsWarper(sampling.min_p)] if sampling.min_p else []
    return LogitsProcessorList(filters)(None, logits)


def sample(
    logits: Tensor, uniform: Tensor, seen: Tensor | None, sampling: Sampling, draw: Callable[..., Any] = draw
) -> tuple[Tensor, Tensor]:
    """Each row's token for its `uniform` random number, and that token's log-probability before any filter."""
    if not sampling.filters:
        return draw(logits, uniform, sampling.temperature)
    chosen, _ = draw(filtered(logits, seen, sampling), uniform, float(sampling.temperature > 0))
    return chosen, (logits.float() / (sampling.temperature or 1)).log_softmax(1).gather(1, chosen[:, None])[:, 0]


def require_finite(log_probs: np.ndarray) -> None:
    if not np.isfinite(log_probs).all():
        fix = "Take --precision fp32. If they stay so, its weights are damaged."
        raise DivergedError("The model's logits are not finite, so it cannot answer.", fix)

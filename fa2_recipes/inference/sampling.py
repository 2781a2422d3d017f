"""Samples tokens so that an answer depends on its own seed, and not on its batch or its process."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import (
    LogitsProcessor,
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from fa2_recipes import hardware


class Sampler:
    """Draws the tokens in one call of `generate`, and keeps their log-probabilities.

    Args:
        seeds: Whole numbers for each prompt, from which its random numbers come.
        settings: Has `temperature`, `top_k`, `top_p`, `min_p` and `repetition_penalty`, as TRL's GRPOConfig does.
    """

    def __init__(self, seeds: Sequence[Sequence[int]], settings: Any) -> None:
        self._seeds, self._settings = seeds, settings
        self._batches: dict[int, tuple[_Batch, int]] = {}

    def for_batch(self, prompts: Sequence[int], limit: int) -> LogitsProcessor:
        """For greedy decoding of up to `limit` tokens after the prompts with these indices."""
        uniform = np.stack([np.random.default_rng(self._seeds[at]).random(limit, np.float32) for at in prompts], 1)
        batch = _Batch(torch.from_numpy(uniform).to(hardware.device()), self._settings)
        self._batches |= {at: (batch, row) for row, at in enumerate(prompts)}
        return batch

    def drawn(self, prompt: int, count: int) -> tuple[list[int], list[float]]:
        """The first `count` tokens after a prompt, and their log-probabilities before any filter."""
        batch, row = self._batches[prompt]
        batch.ids, batch.log_probs = batch.ids.cpu(), batch.log_probs.cpu()
        return batch.ids[:count, row].tolist(), batch.log_probs[:count, row].tolist()


class _Batch(LogitsProcessor):
    """Picks each row's token by its own random number, and leaves that token as the only possible one."""

    def __init__(self, uniform: Tensor, settings: Any) -> None:
        self._uniform, self._temperature, self._step = uniform, settings.temperature, 0
        self.ids, self.log_probs = torch.zeros_like(uniform, dtype=torch.long), torch.zeros_like(uniform)
        self._filters = LogitsProcessorList()
        if settings.repetition_penalty != 1:
            self._filters.append(RepetitionPenaltyLogitsProcessor(float(settings.repetition_penalty)))
        if settings.top_k:
            self._filters.append(TopKLogitsWarper(settings.top_k))
        if settings.top_p < 1:
            self._filters.append(TopPLogitsWarper(settings.top_p))
        if settings.min_p:
            self._filters.append(MinPLogitsWarper(settings.min_p))

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        # `generate` may run one step past the last, before it looks whether all rows have ended.
        if (step := self._step) == len(self._uniform):
            return scores
        self._step += 1
        logits = scores.float() / self._temperature
        bounds = self._filters(input_ids, logits).softmax(1).cumsum(1)
        chosen = torch.searchsorted(bounds, self._uniform[step, :, None] * bounds[:, -1:], right=True)
        # Logits that are not finite give no valid index. The guards then stop at the loss.
        chosen = chosen.clamp_(max=scores.size(1) - 1)
        self.ids[step], self.log_probs[step] = chosen[:, 0], logits.gather(1, chosen)[:, 0] - logits.logsumexp(1)
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen, 0.0)

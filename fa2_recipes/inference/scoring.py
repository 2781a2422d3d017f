"""Scores token sequences in padded batches."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fa2_recipes import hardware, meter
from fa2_recipes.data.tokens import IGNORED

_BATCH_TOKENS = 2048
# Log-probabilities are taken in fp32, this many positions at a time.
_POSITIONS = 256


def log_probs(model: Any, sequences: Sequence[list[int]], labels: Sequence[list[int]], pad: int) -> list[float]:
    """For each sequence, the sum over its labelled tokens."""
    sums = [0.0] * len(sequences)
    with meter.showing("scoring", left := len(sequences), "texts") as show:
        for indices in _batches(sequences):
            logits = forward(model, [sequences[index] for index in indices], pad)
            for row, index in enumerate(indices):
                targets = torch.tensor(labels[index][1:], device=logits.device)
                for at in (targets != IGNORED).nonzero()[:, 0].split(_POSITIONS):
                    sums[index] += float(logits[row, at].float().log_softmax(-1).gather(1, targets[at, None]).sum())
            show(left := left - len(indices))
    return sums


def rewards(model: Any, sequences: Sequence[list[int]], pad: int) -> list[float]:
    scores: dict[int, float] = {}
    with meter.showing("scoring", len(sequences), "texts") as show:
        for indices in _batches(sequences):
            logits = forward(model, [sequences[index] for index in indices], pad)
            scores |= dict(zip(indices, logits[:, 0].tolist(), strict=True))
            show(len(sequences) - len(scores))
    return [scores[index] for index in range(len(sequences))]


def forward(model: Any, sequences: Sequence[list[int]], pad: int) -> Tensor:
    """The logits of the sequences, padded on the right."""
    width, device = max(map(len, sequences)), hardware.device()
    ids = torch.tensor([one + [pad] * (width - len(one)) for one in sequences], device=device)
    mask = torch.tensor([[1] * len(one) + [0] * (width - len(one)) for one in sequences], device=device)
    return model(input_ids=ids, attention_mask=mask, use_cache=False).logits


def _batches(sequences: Sequence[list[int]]) -> Iterator[list[int]]:
    """Indices of sequences of like length. The longest come first, so that a lack of memory shows at once."""
    order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
    start = 0
    while start < len(order):
        count = max(_BATCH_TOKENS // len(sequences[order[start]]), 1)
        yield order[start : start + count]
        start += count

"""Scores token sequences in padded batches, and puts intervals around what comes out."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean, stdev
from typing import Any

import torch
from torch import Tensor

from fa2_recipes import hardware
from fa2_recipes.data.tokens import IGNORED

_BATCH_TOKENS = 2048
# Log-probabilities are taken in fp32, this many positions at a time.
_POSITIONS = 256
_Z = 1.959964


def log_probs(model: Any, sequences: Sequence[list[int]], labels: Sequence[list[int]], pad: int) -> list[float]:
    """For each sequence, the sum over its labelled tokens."""
    sums = [0.0] * len(sequences)
    for indices in _batches(sequences):
        logits = forward(model, [sequences[index] for index in indices], pad)
        for row, index in enumerate(indices):
            targets = torch.tensor(labels[index][1:], device=logits.device)
            for at in (targets != IGNORED).nonzero()[:, 0].split(_POSITIONS):
                sums[index] += float(logits[row, at].float().log_softmax(-1).gather(1, targets[at, None]).sum())
    return sums


def rewards(model: Any, sequences: Sequence[list[int]], pad: int) -> list[float]:
    scores: dict[int, float] = {}
    for indices in _batches(sequences):
        logits = forward(model, [sequences[index] for index in indices], pad)
        scores |= dict(zip(indices, logits[:, 0].tolist(), strict=True))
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


def share(outcomes: Sequence[bool]) -> dict[str, float]:
    """With Wilson's 95% interval, which holds for few rows and for shares near 0 or 1."""
    count, value = len(outcomes), fmean(outcomes)
    centre = (value + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    half = _Z * math.sqrt(value * (1 - value) / count + _Z**2 / (4 * count**2)) / (1 + _Z**2 / count)
    return {"value": value, "low": max(centre - half, 0.0), "high": min(centre + half, 1.0)}


def mean(values: Sequence[float]) -> dict[str, float]:
    """With Student's 95% interval, if there are two values or more."""
    value = fmean(values)
    if len(values) < 2:
        return {"value": value}
    half = _student(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return {"value": value, "low": value - half, "high": value + half}


def _student(freedom: int) -> float:
    """The 97.5% point: tabled up to 4 degrees of freedom, then Fisher's expansion, which is within 0.2%."""
    if freedom <= 4:
        return (12.706, 4.303, 3.182, 2.776)[freedom - 1]
    terms = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    )
    return _Z + sum(term / freedom**power for power, term in enumerate(terms, 1))

"""Rows of tokens, and the order in which the optimizer steps take them."""

import copy
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
from datasets import Dataset

from fa2_recipes.data.tokens import IGNORED

CHAT = "chat"
"""The column that tells which rows are turns of one chat, or answers to one prompt. They begin alike."""


@dataclass(frozen=True)
class Tokens:
    """One sequence. `labels` are the ids under the loss and `IGNORED` elsewhere, unshifted."""

    ids: np.ndarray
    labels: np.ndarray

    @cached_property
    def scored(self) -> np.ndarray:
        """The positions whose next token is under the loss."""
        return np.flatnonzero(self.labels[1:] != IGNORED)


class Row:
    """A prepared row: one sequence, or the chosen and the rejected one of a pair. A prompt alone has nothing scored."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields
        if "input_ids" in fields:
            self.sequences = [Tokens(np.array(fields["input_ids"]), np.array(fields["labels"]))]
        else:
            prompt = fields["prompt_ids"]
            sides = ("completion_ids",) if "completion_ids" in fields else ("chosen_ids", "rejected_ids")
            answers = [fields[side] for side in sides if side in fields] or [[]]
            self.sequences = [
                Tokens(np.array(prompt + ids), np.array([IGNORED] * len(prompt) + ids)) for ids in answers
            ]

    @property
    def length(self) -> int:
        """Its useful tokens. A pair's prompt counts twice, as it does in a padded batch."""
        return sum(len(sequence.ids) for sequence in self.sequences)

    def pooled(self, pad: int | None) -> "Row":
        """The row for a score head, which reads each sequence at its last token that is not `pad`."""
        row = copy.copy(self)
        ends = [int(np.flatnonzero(tokens.ids != pad).max(initial=0)) + 1 for tokens in self.sequences]
        # A position is scored if the next token has a label, so one is added. It is never computed.
        row.sequences = [
            Tokens(np.append(tokens.ids[:end], 0), np.append(np.full(end, IGNORED), 0))
            for tokens, end in zip(self.sequences, ends, strict=True)
        ]
        return row

    def with_prompt_scored(self) -> "Row":
        """The pair with all of its chosen sequence under the loss. The rejected one still borrows the prompt."""
        row, (chosen, rejected) = copy.copy(self), self.sequences
        row.sequences = [Tokens(chosen.ids, chosen.ids), rejected]
        return row

    @cached_property
    def key(self) -> str:
        parts = (np.stack([sequence.ids, sequence.labels]).tobytes() for sequence in self.sequences)
        return hashlib.blake2b(b"|".join(parts), digest_size=12).hexdigest()


def fetch(dataset: Dataset, indices: Sequence[int] | np.ndarray) -> list[Row]:
    columns = dataset[[int(index) for index in indices]]
    return [Row(dict(zip(columns, values, strict=True))) for values in zip(*columns.values(), strict=True)]


def longest(dataset: Dataset, count: int) -> list[Row]:
    lengths = np.asarray(dataset.with_format("arrow")["length"])
    return fetch(dataset, np.argsort(-lengths, kind="stable")[:count])


@dataclass
class Steps:
    """Stands in for a data loader. Each item is one whole optimizer step, and the same on every process."""

    dataset: Dataset
    batch_size: int
    seed: int | None = None
    """None keeps the rows in order."""
    epoch: int = 0
    skip: int = 0
    reshuffles: bool = True
    """Whether each epoch has an order of its own."""

    def __len__(self) -> int:
        return -(-len(self.dataset) // self.batch_size) - self.skip

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Each step's `rows`, and `upcoming`, which fetches the next step's ahead of time."""
        order = np.arange(len(self.dataset))
        if self.seed is not None:
            generator = np.random.default_rng([self.seed, self.epoch if self.reshuffles else 0])
            if CHAT in self.dataset.column_names:
                chats = np.split(
                    order, np.flatnonzero(np.diff(np.asarray(self.dataset.with_format("arrow")[CHAT]))) + 1
                )
                order = np.concatenate([chats[index] for index in generator.permutation(len(chats))])
            else:
                generator.shuffle(order)

        @lru_cache(maxsize=1)
        def rows_at(start: int) -> list[Row]:
            return fetch(self.dataset, order[start : start + self.batch_size]) if start < len(order) else []

        for start in range(self.skip * self.batch_size, len(order), self.batch_size):
            yield {"rows": rows_at(start), "upcoming": partial(rows_at, start + self.batch_size)}

"""Reads typed rows from a prepared data set, in the order in which the optimizer steps take them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
from datasets import Dataset

from fa2_recipes.batching.sequences import Media, Origin, Row, TokenSequence
from fa2_recipes.data import Question
from fa2_recipes.data.images import picture
from fa2_recipes.data.shapes import SHAPES
from fa2_recipes.data.tokens import IGNORED

_GROUP = "chat"
# A prompt alone is a part of the other shapes, so it is tried last.
_ID_COLUMNS = sorted((shape.ids for shape in SHAPES.values()), key=len, reverse=True)


def media_of(pictures: Sequence[picture.Picture]) -> tuple[Media, ...]:
    return tuple(Media(one.start, one.length, one.digest, one) for one in pictures)


def prompt_of(question: Question) -> TokenSequence:
    """What the model reads before it answers `question`, with the images."""
    return TokenSequence.of(question.prompt_ids, media=media_of(question.pictures))


def row_of(record: Mapping[str, Any]) -> Row:
    """The row for one record of a prepared data set.

    Each shape names its columns of ids: a text and its labels, or a prompt and its answers. A further column of numbers
    becomes one of the row's `values`, or its `weight` if it has that name. For a text, a further column with a number
    for each token becomes one of the sequence's `values`.
    """
    first, *others = next(names for names in _ID_COLUMNS if all(name in record for name in names))
    rest = {name: value for name, value in record.items() if name != first and name not in others}
    media = media_of(picture.loads(rest.pop(picture.COLUMN, None)))
    if others == ["labels"]:
        ids = np.array(record[first])
        values = {name: np.array(one) for name, one in rest.items() if isinstance(one, list) and len(one) == len(ids)}
        sequences = [TokenSequence(ids, np.array(record["labels"]) != IGNORED, values, media)]
    else:
        answers = [record[name] for name in others] or [()]
        sequences = [TokenSequence.of(record[first], answer, media) for answer in answers]
    origin = Origin(*(rest.pop(name, 0) for name in Origin._fields))
    weight, group = rest.pop("weight", 1.0), rest.pop(_GROUP, None)
    return Row(sequences, weight, origin, {k: v for k, v in rest.items() if isinstance(v, int | float)}, group)


def fetch(dataset: Dataset, indices: Sequence[int] | np.ndarray) -> list[Row]:
    columns = dataset[[int(index) for index in indices]]
    return [row_of(dict(zip(columns, values, strict=True))) for values in zip(*columns.values(), strict=True)]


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
            if _GROUP in self.dataset.column_names:
                chats = np.split(
                    order, np.flatnonzero(np.diff(np.asarray(self.dataset.with_format("arrow")[_GROUP]))) + 1
                )
                order = np.concatenate([chats[index] for index in generator.permutation(len(chats))])
            else:
                generator.shuffle(order)

        @lru_cache(maxsize=1)
        def rows_at(start: int) -> list[Row]:
            return fetch(self.dataset, order[start : start + self.batch_size]) if start < len(order) else []

        for start in range(self.skip * self.batch_size, len(order), self.batch_size):
            yield {"rows": rows_at(start), "upcoming": partial(rows_at, start + self.batch_size)}

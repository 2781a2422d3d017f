"""The micro-batches that one process will meet, for the memory plan."""

import itertools
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from datasets import Dataset

from fa2_recipes.batching.sequences import Media, Row, TokenSequence
from fa2_recipes.batching.splitting import size
from fa2_recipes.batching.steps import Steps, longest
from fa2_recipes.config.objective import Objective
from fa2_recipes.data.images import picture

_SAMPLED_STEPS = 8


class Workload:
    """A sample of the steps of the first data set, and the longest rows of all."""

    def __init__(
        self, datasets: list[Dataset], objective: Objective, batch_size: int, processes: int, packed: bool
    ) -> None:
        self.packed = packed
        self._worst: dict[int, list[Row]] = {}
        per_step, count = max(objective.rows_per_step(batch_size), 1), -(-batch_size // processes)
        steps = itertools.islice(Steps(datasets[0], per_step, seed=0), _SAMPLED_STEPS)
        sample = [as_trained(step["rows"], objective) for step in steps]
        tokens, sampled = sum(size(rows, packed) for rows in sample), sum(map(len, sample))
        self._row_tokens, self._step_rows = tokens / sampled, -(-sampled // (len(sample) * processes))
        self.keys_per_token = sum(row.length for rows in sample for row in rows) / tokens if packed else 1.0
        rows = [row for dataset in datasets for row in as_trained(longest(dataset, min(count, per_step)), objective)]
        self._longest = sorted(rows, key=lambda row: size([row], packed), reverse=True)[:count]
        lengths = [image.length for image in media_of(itertools.chain(rows, *sample))]
        self.largest_image = max(lengths, default=int(has_images(datasets)))
        """The most tokens that one image has, or 0 without images."""

    def typical(self, capacity: int) -> int:
        """The tokens in a usual micro-batch. It holds whole rows, and one even if that passes `capacity`."""
        batches = -(-self._step_rows // max(capacity // self._row_tokens, 1))
        return int(self._row_tokens * self._step_rows / batches)

    def worst(self, capacity: int) -> list[Row]:
        """The largest micro-batch: the longest rows, as many as fit."""
        if capacity not in self._worst:
            rows = self._worst[capacity] = self._longest[:1]
            for row in self._longest[1:]:
                if size([*rows, row], self.packed) > capacity:
                    break
                rows.append(row)
            # A shorter row may fill what the next long one would have overflowed.
            rows += [row for row in self._longest[len(rows) :] if size([*rows, row], self.packed) <= capacity][:1]
        return self._worst[capacity]

    def most(self, capacity: int) -> int:
        """The tokens in the largest micro-batch."""
        return size(self.worst(capacity), self.packed)


def as_trained(rows: list[Row], objective: Objective) -> list[Row]:
    """`rows` as a step would compute them. An answer that is not written yet repeats its prompt up to the limit."""
    if objective.answers:
        rows = [
            replace(row, sequences=[_answered(row.sequences[0], at, objective)])
            for row in rows
            for at in range(objective.answers)
        ]
    return list(map(objective.prepare, rows))


def has_images(datasets: list[Dataset]) -> bool:
    return any(picture.COLUMN in dataset.column_names for dataset in datasets)


def media_of(rows: Iterable[Row]) -> list[Media]:
    return [image for row in rows for sequence in row.sequences for image in sequence.media]


def text_of(sequence: TokenSequence) -> np.ndarray:
    """The ids that belong to no image, and one at least."""
    of_images = [at for image in sequence.media for at in range(image.start, image.stop)]
    return ids if len(ids := np.delete(sequence.ids, of_images)) else np.zeros(1, np.int64)


def _answered(prompt: TokenSequence, at: int, objective: Objective) -> TokenSequence:
    text = text_of(prompt)
    asked = np.concatenate([prompt.ids, np.resize(text, objective.tool_tokens)])
    return TokenSequence.of(asked, np.resize(np.roll(text, at + 1), objective.answer_tokens), prompt.media)

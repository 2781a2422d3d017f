"""A round is a batch of sampled answers, and the optimizer steps that train on it before the next one is sampled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from fa2_recipes.batching.sequences import Media, Origin, Row, TokenSequence
from fa2_recipes.batching.steps import Steps, fetch

FILE = "round.pt"
"""In a checkpoint that was written within a round."""


@dataclass
class Rounds(Steps):
    """The order of the steps. Each item has all prompts of its round as `rows`, and its `place` in that round."""

    parts: int = 1
    """The steps that share a round's prompts: TRL's `steps_per_generation`. An epoch's last round may have fewer."""
    iterations: int = 1
    """How often each of those steps is taken."""

    def __len__(self) -> int:
        return -(-len(self.dataset) // self.batch_size) * self.iterations - self.skip

    def __iter__(self) -> Iterator[dict[str, Any]]:
        done, first = divmod(self.skip, self.parts * self.iterations)
        for inputs in Steps(self.dataset, self.batch_size * self.parts, self.seed, self.epoch, done):
            for place in range(first, -(-len(inputs["rows"]) // self.batch_size) * self.iterations):
                yield {"rows": inputs["rows"], "place": place}
            first = 0

    def fresh(self, taken: list[Row], step: int, times: int) -> Iterator[list[Row]]:
        """Up to `times` batches of other prompts, to refill the round that begins with `taken` after `step` steps.

        They are drawn at random, or follow `taken` if the rows are in order. They still get their own turn in the
        epoch, so neither its length nor the place of a checkpoint in it depends on the rewards.
        """
        size, total = len(taken), len(self.dataset)
        count = min(size * (times + 1), total)
        if self.seed is None:
            start = step % (len(self) + self.skip) // self.iterations * self.batch_size
            order = (start + np.arange(count)) % total
        else:
            order = np.random.default_rng([self.seed, step, 1]).choice(total, count, replace=False)
        known = {row.origin for row in taken}
        others = [row for row in fetch(self.dataset, order) if row.origin not in known] if times else []
        for at in range(0, min(len(others), size * times), size):
            yield others[at : at + size]


@dataclass
class SampledRound:
    steps: list[list[Row]]
    """The answered rows of each step. A row's `group` is its prompt's place among those that were sampled."""
    metrics: dict[str, float]
    """Of all that was sampled."""

    @property
    def rows(self) -> list[Row]:
        return [row for rows in self.steps for row in rows]

    def save(self, folder: Path) -> None:
        """The model that sampled the answers is gone by now, so a resumed run could not sample them again."""
        torch.save({"steps": [list(map(_plain, rows)) for rows in self.steps], "metrics": self.metrics}, folder / FILE)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """The rows lack their images until `with_media`."""
        saved = torch.load(folder / FILE)
        return cls([[_row(**one) for one in rows] for rows in saved["steps"]], saved["metrics"])

    def with_media(self, prompts: Sequence[Row]) -> Self:
        """With the images of `prompts`. In an episode they stand later than there, behind the tools' descriptions."""

        def whole(row: Any) -> Row:
            images = zip(prompts[row.group].sequences[0].media, row.sequences[0].media, strict=True)
            media = tuple(replace(image, start=place.start) for image, place in images)
            return replace(row, sequences=[replace(row.sequences[0], media=media)])

        return replace(self, steps=[list(map(whole, rows)) for rows in self.steps])


def _plain(row: Row) -> dict[str, Any]:
    (sequence,) = row.sequences
    arrays = {"ids": sequence.ids, "mask": sequence.mask, **sequence.values}
    about = {"weight": row.weight, "origin": list(row.origin), "values": dict(row.values), "group": row.group}
    starts = [int(image.start) for image in sequence.media]
    return about | {"starts": starts, "tokens": {name: torch.tensor(one) for name, one in arrays.items()}}


def _row(tokens: dict[str, torch.Tensor], origin: list[int], starts: list[int], **about: Any) -> Row:
    arrays = {name: one.numpy() for name, one in tokens.items()}
    places = tuple(Media(start, 0, "") for start in starts)
    return Row([TokenSequence(arrays.pop("ids"), arrays.pop("mask"), arrays, places)], origin=Origin(*origin), **about)

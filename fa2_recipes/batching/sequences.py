"""The two types that a model reads: a sequence of tokens, and a row of sequences that belong together."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from fa2_recipes.data.tokens import IGNORED


@dataclass(frozen=True)
class Media:
    """Something other than text that the tokens from `start` on stand for, such as an image."""

    start: int
    digest: str
    """Equal only for equal content."""
    content: Any = field(default=None, compare=False)


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """One text as the model reads it."""

    ids: np.ndarray
    mask: np.ndarray
    """True for each token that is scored. The first never is, since nothing predicts it."""
    values: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Named numbers with one entry for each of `ids`, such as a sampler's log-probabilities."""
    media: tuple[Media, ...] = ()

    @classmethod
    def of(cls, prompt: Sequence[int] | np.ndarray, answer: Sequence[int] | np.ndarray = (), **values: Any) -> Self:
        """A prompt and its scored answer, as in `TokenSequence.of([5, 6], [7, 2], weights=[0.5, 1.0])`.

        Each of `values` has a number for each token of the answer. The prompt's tokens get 0.
        """
        ids = np.concatenate([np.asarray(part, np.int64) for part in (prompt, answer)])
        padded = {name: np.pad(np.asarray(one, np.float32), (len(prompt), 0)) for name, one in values.items()}
        return cls(ids, np.arange(len(ids)) >= len(prompt), padded)

    @cached_property
    def labels(self) -> np.ndarray:
        """The scored ids, with `IGNORED` in place of the others."""
        return np.where(self.mask, self.ids, IGNORED)

    @cached_property
    def scored(self) -> np.ndarray:
        """The positions whose next token is scored."""
        return np.flatnonzero(self.mask[1:])

    @property
    def prompt(self) -> np.ndarray:
        """The ids before the first scored one."""
        return self.ids[: self.mask.argmax()] if self.mask.any() else self.ids

    @property
    def answer(self) -> np.ndarray:
        return self.ids[len(self.prompt) :]

    def common_length(self, other: "TokenSequence") -> int:
        """How many first tokens the model reads alike in both: they have equal ids, and equal media behind them."""
        limit = min(len(self.ids), len(other.ids), *(one.start for one in {*self.media} ^ {*other.media}))
        differences = np.flatnonzero(self.ids[:limit] != other.ids[:limit])
        return int(differences[0]) if len(differences) else limit


class Origin(NamedTuple):
    """Where a row comes from: the index of its data source, its line there, and the number of its record."""

    source: int = 0
    line: int = 0
    record: int = 0


@dataclass(frozen=True, eq=False)
class Row:
    """The sequences that one term of a loss needs together: a single one, or the chosen and rejected one of a pair."""

    sequences: Sequence[TokenSequence]
    weight: float = 1.0
    """Multiplies the row's term of the loss. A row of weight 0 is not computed."""
    origin: Origin = Origin()  # noqa: RUF009 (a tuple cannot change)
    values: Mapping[str, float] = field(default_factory=dict)
    """Named numbers for the whole row, such as KTO's label."""
    group: Hashable = None
    """Equal for the turns of one chat, or the answers to one prompt. They begin alike, so they stay side by side."""

    @property
    def length(self) -> int:
        """Its useful tokens. A pair's prompt counts twice, as it does in a padded batch."""
        return sum(len(sequence.ids) for sequence in self.sequences)

    @cached_property
    def key(self) -> str:
        """Equal for rows that the model scores alike. Checkpoints keep the reference's log-probabilities under it."""
        parts = [np.stack([sequence.ids, sequence.labels]).tobytes() for sequence in self.sequences]
        parts += [f"{one.start}:{one.digest}".encode() for sequence in self.sequences for one in sequence.media]
        return hashlib.blake2b(b"|".join(parts), digest_size=12).hexdigest()

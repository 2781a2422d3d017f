"""The two types that a model reads: a sequence of tokens, and a row of sequences that belong together."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from fa2_recipes.data.tokens import IGNORED


class Content(Protocol):
    """An image that is read from its file only when it is asked for. Both methods are safe in a thread."""

    @property
    def grid(self) -> tuple[int, int, int] | None:
        """The image's row of `image_grid_thw`, if the model's processor gives that. It needs no decoding."""

    def open(self) -> Any:
        """The Pillow image as a person sees it: upright, and in RGB."""

    def inputs(self) -> dict[str, Any]:
        """The processor's tensors, on the CPU, for a batch of one row with only this image, as `pixel_values`."""


@dataclass(frozen=True)
class Media:
    """An image in a sequence. Its span holds every token that the model's processor writes for it, with the marks.

    The tower's features go, in order, to the positions in the span that hold the config's image token.
    """

    start: int
    length: int
    digest: str
    """Equal only for equal bytes, and equal settings of the processor."""
    content: Content = field(default=None, compare=False)  # type: ignore[assignment]

    @property
    def stop(self) -> int:
        return self.start + self.length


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
    def of(
        cls,
        prompt: Sequence[int] | np.ndarray,
        answer: Sequence[int] | np.ndarray = (),
        media: Sequence[Media] = (),
        **values: Any,
    ) -> Self:
        """A prompt and its scored answer, as in `TokenSequence.of([5, 6], [7, 2], weights=[0.5, 1.0])`.

        Each of `values` has a number for each token of the answer. The prompt's tokens get 0.
        """
        ids = np.concatenate([np.asarray(part, np.int64) for part in (prompt, answer)])
        padded = {name: np.pad(np.asarray(one, np.float32), (len(prompt), 0)) for name, one in values.items()}
        return cls(ids, np.arange(len(ids)) >= len(prompt), padded, tuple(media))

    @cached_property
    def labels(self) -> np.ndarray:
        """The scored ids, with `IGNORED` in place of the others."""
        return np.where(self.mask, self.ids, IGNORED)

    @cached_property
    def scored(self) -> np.ndarray:
        """The positions whose next token is scored."""
        return np.flatnonzero(self.mask[1:])

    @property
    def is_text(self) -> np.ndarray:
        """True for each token that is not part of an image. Only such a token may be scored."""
        found = np.ones(len(self.ids), bool)
        for one in self.media:
            found[one.start : one.stop] = False
        return found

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

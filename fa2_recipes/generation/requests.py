"""What the engine is asked for: a request for each answer, and how tokens are sampled."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fa2_recipes.batching.sequences import Media, TokenSequence


@dataclass(frozen=True)
class Sampling:
    """The filters are those of transformers. A temperature of 0 takes the likeliest token."""

    stops: tuple[int, ...] = ()
    """The tokens that end an answer."""
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float | None = None
    repetition_penalty: float = 1.0

    @property
    def filters(self) -> bool:
        return bool(self.top_k or self.top_p < 1 or self.min_p or self.repetition_penalty != 1)


@dataclass(eq=False)
class Request:
    """One answer to write. The engine appends to `ids`, `drawn` and `log_probs`."""

    ids: list[int]
    """The prompt, and then all that follows it."""
    left: int
    """How many more tokens may be drawn."""
    seed: Sequence[int] = (0,)
    """The nth token is drawn with the nth random number of this seed, whatever else is in the batch."""
    adapted: bool = True
    """False leaves the adapter out."""
    pauses: bool = False
    """Whether it keeps its cache when the answer ends, so that it can be given more tokens and go on."""
    media: tuple[Media, ...] = ()
    """The images among `ids`."""
    drawn: list[int] = field(default_factory=list)
    """The tokens that the model wrote, with any stop token."""
    log_probs: list[float] = field(default_factory=list)
    """Those of `drawn`, at the temperature and before any filter."""
    stopped: bool = False
    """Whether the last token is a stop token."""
    _uniform: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32), init=False, repr=False)

    def __post_init__(self) -> None:
        self.ids = list(self.ids)

    @classmethod
    def of(cls, prompt: TokenSequence, left: int, seed: Sequence[int] = (0,), **options: Any) -> Self:
        """A request for an answer to `prompt`, with its images."""
        return cls(prompt.ids.tolist(), left, seed, media=prompt.media, **options)

    @property
    def has_ended(self) -> bool:
        return self.stopped or self.left <= 0

    def uniform(self, count: int) -> np.ndarray:
        """The random numbers for the next `count` tokens."""
        end = len(self.drawn) + count
        if len(self._uniform) < end:
            self._uniform = np.random.default_rng(self.seed).random(2 * end + 256, np.float32)
        return self._uniform[len(self.drawn) : end]

    def go_on(self, tokens: Sequence[int], limit: int) -> None:
        """Appends tokens that the model did not write, after which it may draw `limit` more."""
        self.ids += tokens
        self.left, self.stopped = limit, False

    def add(self, tokens: list[int], log_probs: list[float], stops: Sequence[int]) -> None:
        self.ids += tokens
        self.drawn += tokens
        self.log_probs += log_probs
        self.left, self.stopped = self.left - len(tokens), tokens[-1] in stops

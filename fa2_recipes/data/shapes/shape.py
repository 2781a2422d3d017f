"""The base class of the shapes of rows, and the steps that several of them share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np

from fa2_recipes.config.data import DataConfig
from fa2_recipes.config.objective import Rows
from fa2_recipes.data.images.picture import Picture
from fa2_recipes.data.images.processing import ImageProcessing, reads_images
from fa2_recipes.data.layouts.columns import Wanted
from fa2_recipes.data.layouts.examples import Reading
from fa2_recipes.data.rows import Dropped, Example, Findings
from fa2_recipes.data.tokens.render import Pieces
from fa2_recipes.data.tokens.template import Template

E = TypeVar("E", bound=Example)
Ids = list[list[int]]
"""The token ids of each piece of one sequence."""
Flags = dict[str, np.ndarray]
"""Each of a shape's `switches` and `noted` columns, for some rows."""

NOTHING = "nothing to train on within --max_length"
# Text past this many characters for each allowed token is not tokenized, since it would be cut anyway.
_CHARACTERS_PER_TOKEN = 128


class Texts(NamedTuple):
    """An example as the tokenizer takes it."""

    sequences: list[Pieces]
    """In each, every second piece is under the loss."""
    is_raw: bool = False
    label: bool | None = None
    margin: float | None = None


@dataclass
class Tokens:
    """One row for the trainer."""

    columns: tuple[np.ndarray, ...]
    """In the order of the shape's `ids`."""
    length: int
    longest: int
    """The longest sequence that the model sees of this row."""
    trained: int
    cut: bool
    flags: dict[str, bool] = field(default_factory=dict)
    """The values of the shape's `switches` and `noted` columns."""
    margin: float | None = None
    pictures: list[Picture] = field(default_factory=list)
    """The images in its first column."""
    of_tools: int = 0
    """The tokens that the descriptions of the run's tools will add to its first column."""


class Shape(Generic[E]):
    """A row passes through `example`, `texts`, the batched tokenizer and `tokens`. Each may raise BadRow or Dropped."""

    task: ClassVar[Rows]
    """Its name in `data.prepare`, and that of its bundled sample."""
    wanted: ClassVar[Wanted]
    ids: ClassVar[tuple[str, ...]]
    """The trainer's columns of token ids."""
    switches: ClassVar[tuple[str, ...]] = ()
    """The trainer's columns that hold true or false."""
    noted: ClassVar[tuple[str, ...]] = ()
    """Columns of true or false that are for `describe`, and never reach the trainer."""
    parts: ClassVar[str] = "turns"
    """What the summary calls the rows, if one example makes several."""
    takes_train_on: ClassVar[bool] = False
    keeps_text: ClassVar[bool] = False
    """Whether training needs the text behind each row, so that the table stores it beside the tokens."""

    def __init__(
        self,
        template: Template,
        max_length: int,
        train_on: str,
        processing: Callable[[], ImageProcessing] | None = None,
    ) -> None:
        """`processing` loads the model's processor, which only rows with images need. None: the model reads none."""
        self.template, self.max_length, self.train_on = template, max_length, train_on
        self.reads_images, self._load_processing = processing is not None, processing

    @classmethod
    def of(cls, config: DataConfig, tokenizer: Any, architecture: Any, max_length: int) -> Self:
        """The shape for a model with this tokenizer and this architecture."""
        processing = partial(ImageProcessing, config, architecture) if reads_images(architecture) else None
        return cls(Template(tokenizer), max_length, config.train_on, processing)

    @cached_property
    def processing(self) -> ImageProcessing:
        assert self._load_processing is not None
        return self._load_processing()

    def example(self, reading: Reading) -> E:
        raise NotImplementedError

    def identity(self, example: E, cells: dict[str, Any]) -> E:
        """What tells a row from others, for holding rows out. `cells` are its columns, if the shape `keeps_text`."""
        return example

    def texts(self, example: E, found: Findings) -> Texts:
        raise NotImplementedError

    def tokens(self, texts: Texts, sequences: list[Ids], found: Findings) -> list[Tokens]:
        """The rows that one example makes. `sequences` are those of `texts`, tokenized."""
        raise NotImplementedError

    def with_pictures(self, row: Tokens, pictures: list[Picture]) -> Tokens:
        """`row` with the images that begin in its first column. A prompt is neither cut nor trained."""
        return replace(row, pictures=pictures)

    def describe(self, kept: Flags, train: Flags, held_out: Flags) -> tuple[dict[str, Any], list[str]]:
        """What it adds to the summary of the rows, and to its warnings."""
        return {}, []

    @staticmethod
    def spans(row: dict[str, Any]) -> Iterator[tuple[str, list[int]]]:
        """The parts of a trainer's row, each with the kind that `preview` shows."""
        raise NotImplementedError

    def may_be_clipped(self, pieces: Pieces) -> bool:
        return sum(map(len, pieces)) >= (self.max_length + 1) * _CHARACTERS_PER_TOKEN

    def clipped(self, sequences: list[Pieces]) -> list[Pieces]:
        """Without the text that lies far past the maximum length."""
        return [list(_first(pieces, (self.max_length + 1) * _CHARACTERS_PER_TOKEN)) for pieces in sequences]


def room_after(prompt: list[int], answers: list[list[int]], max_length: int) -> int:
    """How many tokens of each answer fit behind the prompt. Raises Dropped if one would have none."""
    if not prompt:
        raise Dropped("empty question")
    if len(prompt) >= max_length or not all(answers):
        raise Dropped(NOTHING)
    return max_length - len(prompt)


def _first(pieces: Pieces, characters: int) -> Iterator[str]:
    for piece in pieces:
        yield piece[:characters]
        characters = max(characters - len(piece), 0)

"""What the steps of the data layer hand to each other, and the limits on a row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Message = dict[str, Any]

MAX_CHARACTERS = 16_000_000
MAX_DEPTH = 64
MAX_MESSAGES = 10_000

IMAGE = "\ud805"
"""The place of an image in a message's text. It is a lone surrogate, which no row can hold."""
IMAGE_MARK = "<image>"
"""How users write that place."""
STILL = r"jpe?g|jpe|jfif|png|gif|webp|bmp|tiff?|avif|hei[cf]|svg|p[pgbn]m"
MOVING = r"mp[34]|avi|mov|mkv|webm|wav|flac|ogg|m4a"
"""These match the suffix of an image's file, and that of a video or a sound."""


class BadRow(Exception):
    """A row that cannot be read. It stops the run, unless --skip_bad_rows is given."""

    def __init__(self, cause: str, fix: str = "Mend the row.") -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix


class Dropped(Exception):
    """A row that was read but cannot teach. Its argument is the reason under which it is counted."""


def too_large() -> BadRow:
    return BadRow(f"the row is longer than the limit of {MAX_CHARACTERS:,} characters", "Split it into several rows.")


def too_deep() -> BadRow:
    return BadRow(f"the row is nested deeper than the limit of {MAX_DEPTH} levels", "Flatten it.")


class Record(NamedTuple):
    """One record of a source, placed by its line or its count.

    A reader that can go on after a broken record gives the BadRow as its value.
    """

    number: int
    value: Any
    unit: Literal["line", "row"] = "line"
    """Records are counted where lines would not tell them apart."""
    flat: bool = False
    """The cells can hold only text, so a list of messages comes spelled out."""


@dataclass(slots=True)
class Findings:
    """What the steps notice about one row, for the summary. The first three fields are inputs to those steps."""

    good_if: Mapping[str, str] = field(default_factory=dict)
    """The values that --good_if gives, by folded name."""
    has_file: Callable[[str], bool] = lambda _: False
    """Tells whether a name leads to a file beside the data."""
    is_kept: bool = False
    """Whether the row was kept before, and is now read again with all its columns."""
    images_shown: int = 0
    """How many images come before the last answer that is rendered."""
    ruled: set[str] = field(default_factory=set)
    """The names in `good_if` that had their good value."""
    doubts: dict[str, str] = field(default_factory=dict)
    """Each label or mask that could mean good or bad, with its value."""
    classes: list[str] = field(default_factory=list)
    """Columns that hold a class in this row, such as 2. A 0 in such a column then does not mark a bad answer."""
    notes: set[str] = field(default_factory=set)
    """Each thing that is not trained as the row has it, in words that follow "In 3 rows, "."""
    unused_columns: list[str] = field(default_factory=list)
    unused_keys: list[str] = field(default_factory=list)
    """Keys of its messages that we do not know."""
    typed: list[str] = field(default_factory=list)
    """Each control token in its text that stays text."""
    variables: set[str] = field(default_factory=set)
    """The template's variables that the row sets, as KEY=VALUE."""


@dataclass
class Chat:
    """Each message has `role` and `content`. An answer may add `reasoning_content`, `tool_calls` and `weight`: 0.

    Another turn may add `images`, with one entry for each `IMAGE` in its text.
    """

    messages: list[Message]
    tools: list[Any] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    """The row's own chat_template_kwargs."""
    label: bool | None = None
    """For KTO: whether the last answer is good. The earlier ones are only context."""
    is_text: bool = False
    """The prompt was given as text and not as messages, so it may be in the model's chat format already."""


@dataclass
class Pair:
    prompt: list[Message]
    chosen: Message
    rejected: Message
    tools: list[Any] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    margin: float | None = None
    """By how much a reward model is to prefer the chosen answer. NaN stands for a cell that is no number."""
    is_text: bool = False


@dataclass
class Prompt:
    """Turns that the model is to answer itself."""

    messages: list[Message]
    reference: Message | None
    """What a reward may compare the model's answers with. It is never trained."""
    tools: list[Any] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    accepted: list[str] = field(default_factory=list)
    """The items of a reference that lists several right answers."""


Example = Chat | Pair | Prompt | str


def turns_of(example: Example) -> list[Message]:
    """The messages of an example, without a pair's answers. Raw text has none."""
    return [] if isinstance(example, str) else example.prompt if isinstance(example, Pair) else example.messages

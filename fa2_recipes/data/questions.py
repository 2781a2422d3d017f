"""The text behind tokenized rows, for generating answers and scoring them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, islice
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from fa2_recipes.data import cache
from fa2_recipes.data.images import picture
from fa2_recipes.data.images.gallery import Gallery, ImageFile
from fa2_recipes.data.images.picture import Picture
from fa2_recipes.data.images.processing import LOADED
from fa2_recipes.data.layouts import media
from fa2_recipes.data.layouts.columns import Columns
from fa2_recipes.data.layouts.examples import Reading, record
from fa2_recipes.data.readers import class_labels
from fa2_recipes.data.readers.reader import Reader
from fa2_recipes.data.readers.sources import Source
from fa2_recipes.data.rows import (
    IMAGE_MARK,
    BadRow,
    Chat,
    Dropped,
    Example,
    Findings,
    Message,
    Pair,
    Prompt,
    Record,
    turns_of,
)
from fa2_recipes.data.shapes.shape import Shape
from fa2_recipes.data.table import last_prompts
from fa2_recipes.data.tokens.encode import encode
from fa2_recipes.data.tokens.placing import Placing
from fa2_recipes.data.tokens.render import Rendering
from fa2_recipes.data.tokens.template import Template
from fa2_recipes.errors import InputError

_BITS = 40
_READS_HELD = 2000
_MARKER = re.compile(r"</?[A-Za-z|\uff5c]|\[/?[A-Z_]{3,}\]|\u25c1")


@dataclass
class Question:
    """A row's last trained answer, and what comes before it.

    In a pair, that answer is the chosen one. For a prompt it is the reference, which may be empty.
    """

    where: str
    """As in "tickets.csv line 17"."""
    messages: list[Message]
    """Their text has <image> in the place of each image."""
    tools: list[Any] | None
    reference: Message
    """Its `content` is the visible text. It may also have `reasoning_content` and `tool_calls`."""
    columns: dict[str, Any]
    """All cells of the row under their own names, but without the bytes of images and sound."""
    prompt_ids: list[int]
    """Exactly what the model sees at inference. Neither these ids nor the answer's are cut."""
    answer_ids: list[int]
    accepted: list[str] = field(default_factory=list)
    """The items of a reference that lists several right answers."""
    unused: list[str] = field(default_factory=list)
    """The names of the row's columns that hold something which the run does not use."""
    is_chat: bool | None = None
    """Whether the row gives its prompt as messages, and not as text. An earlier release did not store that."""
    pictures: list[Picture] = field(default_factory=list)
    """The images of `messages` in order, each with its span in `prompt_ids`."""
    marks: list[int] = field(default_factory=list)
    """Which of the <image> marks in `messages` stand for `pictures`. Any other was typed as text."""
    variables: dict[str, Any] = field(default_factory=dict)
    """The row's own chat_template_kwargs."""

    @property
    def key(self) -> tuple[int | str, ...]:
        """Equal for questions that the model reads alike."""
        return *self.prompt_ids, *(one.sha for one in self.pictures)

    @property
    def withheld(self) -> list[str]:
        """The columns that a run's copy of its held-out rows has left out."""
        return [name for name in self.unused if name not in self.columns]


def of_prompt(
    example: Prompt,
    reading: Reading,
    row: Record,
    where: str,
    shape: Shape[Any],
    gallery: Gallery,
    tokenized: bool = True,
) -> Question:
    """The question of a prompt that has just been read. Raises BadRow or Dropped.

    Without `tokenized` it may lack its ids, which are most of its cost.
    """
    files = list(map(gallery.image, media.of_chat(example.messages)))
    cells = json.loads(json.dumps(about(reading, row, bool(files)), default=str))
    return _of_prompt(example, cells, where, shape, files, tokenized)


def rendered_again(question: Question, template: Template) -> Question:
    """`question` with new `prompt_ids` and `pictures`, after its tools have changed or text was appended to it."""
    prompt = Prompt(media.from_text(question.messages, question.marks), None, question.tools, question.variables)
    pieces, pictures = [Rendering(template, prompt, Findings()).prompt()], question.pictures
    if not pictures:
        return replace(question, prompt_ids=encode(template.tokenizer, [pieces])[0][0])
    placing = Placing(LOADED[pictures[0].processor], [one.file for one in pictures], template.tokenizer)
    (ids,), pictures = placing.encode(pieces)
    return replace(question, prompt_ids=ids, pictures=pictures)


def stored(example: Example, cells: dict[str, Any]) -> str:
    """What `Questions` needs of a prompt, as JSON. A cell that JSON cannot hold, such as a date, becomes text."""
    return json.dumps([vars(example), cells], default=str)


class Questions:
    """Gives the questions behind prepared rows. A prompt's come from the table, and the others from the sources."""

    def __init__(
        self,
        sources: Sequence[Source],
        galleries: Sequence[Gallery],
        columns: Columns,
        shape: Shape[Any],
        table: pa.Table,
        units: Sequence[str],
        system_prompt: str | None = None,
    ) -> None:
        """`table` has the rows of all `sources`, in order. `units` says of each whether it has lines or rows."""
        self._sources, self._columns, self._shape, self._table, self._units = sources, columns, shape, table, units
        self._galleries, self._reads = galleries, count(1)
        self._system = {"role": "system", "content": system_prompt} if system_prompt else None

    def behind(self, rows: Dataset) -> list[Question]:
        """One question for each record that `rows` come from, in file order. Raw text and bad answers give none."""
        if self._shape.keeps_text:
            return [self.at(int(index)) for index in self.indices(rows)]
        places = np.unique(_places(rows))
        return [
            question
            for index, source in enumerate(self._sources)
            if (numbers := set((places[places >> _BITS == index] - (index << _BITS)).tolist()))
            for question in _of_source(source, self._galleries[index], numbers, self._columns, self._shape)
        ]

    def indices(self, rows: Dataset) -> np.ndarray:
        """What `at` takes for each prompt among `rows`, once and in file order."""
        return np.searchsorted(self._own_places, np.unique(_places(rows)))

    def of(self, row: Mapping[str, Any]) -> Question:
        """The question of one prompt."""
        return self.at(int(np.searchsorted(self._own_places, (row["source"] << _BITS) + row["record"])))

    def keys(self, rows: Dataset) -> np.ndarray:
        """For each row, the hash of its prompt. It depends only on the text."""
        return last_prompts(self._table)[np.searchsorted(self._own_places, _places(rows))]

    @cached_property
    def _own_places(self) -> np.ndarray:
        return _places(self._table)

    @cached_property
    def _texts(self) -> pa.Table:
        return self._table.select(["source", "line", "text", picture.COLUMN])

    def at(self, index: int, *, tokenized: bool = True) -> Question:
        """The question of a prompt. Without `tokenized` it may lack its ids, which are most of its cost."""
        if next(self._reads) % _READS_HELD == 0:
            cache.release_pages()
        source, line, text, pictures = (column[index].as_py() for column in self._texts.columns)
        fields, cells = json.loads(text)
        example, where = Prompt(**fields), f"{self._sources[source].name} {self._units[source]} {line}"
        files = [one.file for one in picture.loads(pictures)]
        question = _of_prompt(example, cells, where, self._shape, files, tokenized)
        if self._system and question.messages[0]["role"] != "system":
            # The template writes it, and a reward function should see the prompt that the model saw.
            marks = [at + self._system["content"].count(IMAGE_MARK) for at in question.marks]
            return replace(question, messages=[self._system, *question.messages], marks=marks, is_chat=True)
        return question


def _places(rows: Dataset | pa.Table) -> np.ndarray:
    """A number for each row, which grows with its source and its record."""
    table = rows.select_columns(["source", "record"]).with_format("arrow")[:] if isinstance(rows, Dataset) else rows
    return (table["source"].to_numpy() << _BITS) + table["record"].to_numpy()


def about(reading: Reading, row: Record, has_images: bool) -> dict[str, Any]:
    """The fields of a question that tell of its row. Messages that have keys of their own count as unused."""
    cells, layout = record(row), reading.layout
    cells = media.without_content(cells) if has_images else cells
    used = {*layout.options, *layout.columns.values(), *reading.images}
    if reading.found.unused_keys:
        used = {name for name in used if not isinstance(reading.record[name], list | dict)}
    return {
        "columns": {name: class_labels.numbered(cell) for name, cell in cells.items()},
        "unused": [name for name in cells if name not in used],
        "is_chat": reading.is_chat,
    }


def _of_source(
    source: Source, gallery: Gallery, numbers: set[int], columns: Columns, shape: Shape[Any]
) -> Iterator[Question]:
    for number, row in enumerate(islice(Reader(source, columns.known, columns.used, every=True), max(numbers)), 1):
        if number in numbers:
            where = f"{source.name} {row.unit} {row.number}"
            try:
                yield from _of_row(row, where, gallery, columns, shape)
            except BadRow as error:
                raise InputError(f"{where} has changed since it was read: {error.cause}.", "Start again.") from error
            except Dropped:  # --train_on turns keeps the earlier answers of a chat whose last one cannot be shown.
                continue


def _of_row(row: Record, where: str, gallery: Gallery, columns: Columns, shape: Shape[Any]) -> Iterator[Question]:
    found = Findings(has_file=gallery.has_file, is_kept=True) if shape.reads_images else Findings()
    example = shape.example(reading := Reading(row, columns, found))
    if isinstance(example, str) or (isinstance(example, Chat) and example.label is False):
        return
    if isinstance(example, Prompt):
        files = list(map(gallery.image, media.of_chat(example.messages)))
        yield _of_prompt(example, about(reading, row, bool(files)), where, shape, files, tokenized=True)
        return
    rendering = Rendering(shape.template, example, Findings())
    at = len(rendering.read) - 2 if isinstance(example, Pair) else rendering.trained[-1]
    files = list(map(gallery.image, media.of_chat(rendering.read[:at])))
    (prompt, answer), pictures = _encoded(rendering.exchange(at), files, shape)
    question = Question(
        where, list(map(media.as_text, rendering.read[:at])), example.tools, rendering.read[at], {}, prompt, answer
    )
    question = replace(question, marks=media.marks_of(rendering.read[:at]), variables=example.variables)
    yield replace(question, pictures=pictures, **about(reading, row, bool(media.of_chat(turns_of(example)))))


def _of_prompt(
    example: Prompt, cells: dict[str, Any], where: str, shape: Shape[Any], files: list[ImageFile], tokenized: bool
) -> Question:
    reference = example.reference or {"role": "assistant", "content": ""}
    question = replace(
        Question(where, example.messages, example.tools, reference, {}, [], [], example.accepted), **cells
    )
    question = replace(question, marks=media.marks_of(example.messages), variables=example.variables)
    # The template takes reasoning and calls out of an answer's text. Their markers are tags.
    is_plain = "tool_calls" not in reference and not _MARKER.search(reference["content"]) and not files
    return question if is_plain and not tokenized else _tokenized(question, example, shape, files)


def _encoded(pieces: list[str], files: list[ImageFile], shape: Shape[Any]) -> tuple[list[list[int]], list[Picture]]:
    tokenizer = shape.template.tokenizer
    if not files:
        return encode(tokenizer, [pieces])[0], []
    return Placing(shape.processing, files, tokenizer).encode(pieces)


def _tokenized(question: Question, example: Prompt, shape: Shape[Any], files: list[ImageFile]) -> Question:
    template = shape.template
    asked = Rendering(template, example, Findings())
    reference, answer = question.reference, ""
    # The reference is never trained, so one that the template cannot show is still of use as text.
    with suppress(BadRow, Dropped):
        if example.reference:
            chat = Chat([*example.messages, reference], example.tools, example.variables)
            whole = Rendering(template, chat, Findings())
            reference = whole.read[-1]
            answer = whole.exchange(len(whole.read) - 1)[1]
    (prompt_ids,), pictures = _encoded([asked.prompt()], files, shape)
    ids: dict[str, Any] = {"prompt_ids": prompt_ids, "answer_ids": encode(template.tokenizer, [["", answer]])[0][1]}
    messages = list(map(media.as_text, asked.read))
    return replace(question, messages=messages, reference=reference, pictures=pictures, **ids)

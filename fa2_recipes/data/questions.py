"""The text behind tokenized rows, for generating answers and scoring them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from datasets import Dataset

from fa2_recipes.data.layouts.columns import Columns
from fa2_recipes.data.layouts.examples import Reading, record
from fa2_recipes.data.readers.reader import Reader
from fa2_recipes.data.readers.sources import Source
from fa2_recipes.data.rows import BadRow, Chat, Dropped, Findings, Message, Pair, Prompt, Row
from fa2_recipes.data.shapes.shape import Shape
from fa2_recipes.data.tokens.encode import encode
from fa2_recipes.data.tokens.render import Rendering
from fa2_recipes.data.tokens.template import Template
from fa2_recipes.errors import InputError


@dataclass
class Question:
    """A row's last trained answer, and what comes before it.

    In a pair, that answer is the chosen one. For a prompt it is the reference, which may be empty.
    """

    where: str
    """As in "tickets.csv line 17"."""
    messages: list[Message]
    tools: list[Any] | None
    reference: Message
    """Its `content` is the visible text. It may also have `reasoning_content` and `tool_calls`."""
    columns: dict[str, Any]
    """All cells of the row under their own names, but for images and sound."""
    prompt_ids: list[int]
    """Exactly what the model sees at inference. Neither these ids nor the answer's are cut."""
    answer_ids: list[int]


def behind(sources: Sequence[Source], named: Sequence[str], shape: Shape[Any], rows: Dataset) -> list[Question]:
    """One question for each record that `rows` come from, in file order. Raw text and bad answers give none."""
    columns = Columns(shape.wanted, named)
    places = rows.with_format("arrow").select_columns(["source", "record"])[:]
    wanted: dict[int, set[int]] = {}
    for index, number in zip(places["source"].to_pylist(), places["record"].to_pylist(), strict=True):
        wanted.setdefault(index, set()).add(number)
    return [one for index in sorted(wanted) for one in _of_source(sources[index], wanted[index], columns, shape)]


def _of_source(source: Source, numbers: set[int], columns: Columns, shape: Shape[Any]) -> Iterator[Question]:
    for number, row in enumerate(islice(Reader(source, columns.known), max(numbers)), 1):
        if number in numbers:
            where = f"{source.name} {row.unit} {row.number}"
            try:
                yield from _of_row(row, where, columns, shape)
            except BadRow as error:
                raise InputError(f"{where} has changed since it was read: {error.cause}.", "Start again.") from error
            except Dropped:  # --train_on turns keeps the earlier answers of a chat whose last one cannot be shown.
                continue


def _of_row(row: Row, where: str, columns: Columns, shape: Shape[Any]) -> Iterator[Question]:
    example = shape.example(Reading(row, columns, Findings()))
    if isinstance(example, str) or (isinstance(example, Chat) and example.label is False):
        return
    if isinstance(example, Prompt):
        yield _of_prompt(example, where, record(row), shape.template)
        return
    rendering = Rendering(shape.template, example, Findings())
    at = len(rendering.read) - 2 if isinstance(example, Pair) else rendering.trained[-1]
    prompt, answer = encode(shape.template.tokenizer, [rendering.exchange(at)])[0]
    yield Question(where, rendering.read[:at], example.tools, rendering.read[at], record(row), prompt, answer)


def _of_prompt(example: Prompt, where: str, cells: dict[str, Any], template: Template) -> Question:
    asked = Rendering(template, example, Findings())
    reference, answer = example.reference or {"role": "assistant", "content": ""}, ""
    # The reference is never trained, so one that the template cannot show is still of use as text.
    with suppress(BadRow, Dropped):
        if example.reference:
            chat = Chat([*example.messages, reference], example.tools, example.variables)
            whole = Rendering(template, chat, Findings())
            reference = whole.read[-1]
            answer = whole.exchange(len(whole.read) - 1)[1]
    (prompt_ids,), (_, answer_ids) = encode(template.tokenizer, [[asked.prompt()], ["", answer]])
    return Question(where, asked.read, example.tools, reference, cells, prompt_ids, answer_ids)

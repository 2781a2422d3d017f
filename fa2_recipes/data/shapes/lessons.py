"""Distillation's rows: those of SFT, and prompts without an answer, which the student answers itself."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fa2_recipes.data.images.picture import Picture
from fa2_recipes.data.layouts import references
from fa2_recipes.data.layouts.columns import Header, Wanted
from fa2_recipes.data.layouts.examples import Reading
from fa2_recipes.data.rows import Chat, Findings, Prompt
from fa2_recipes.data.shapes import chats, prompts
from fa2_recipes.data.shapes.shape import Flags, Ids, Shape, Texts, Tokens
from fa2_recipes.data.tokens import IGNORED

_PROMPTS = "prompts"


def recognise(header: Header) -> tuple[str, Sequence[str]]:
    """As SFT does, unless the row asks something and has no answer. A ground truth is no answer, but a reference."""
    found = header.found
    asks = header.asks_by_image or found.keys() & {"prompt", "input"}
    if asks and not found.keys() & {"answer", "messages"} and "text" not in header.named:
        return _PROMPTS, prompts.recognise(header)[1]
    if not (asks or found.keys() & {"messages", "text", "chosen"}):
        raise header.lacks(["prompt"], "Distillation needs a prompt, messages or text")
    return chats.recognise(header)


class Lessons(Shape[Chat | Prompt | str]):
    task = "distill"
    wanted = Wanted(recognise, {"answer": references.FINAL}, has_verdicts=True, unfold=references.as_columns)
    ids = chats.Chats.ids
    switches = ("is_answered", "has_prompt")
    takes_train_on = True
    spans = staticmethod(chats.Chats.spans)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._chats, self._prompts = chats.Chats(*args), prompts.Prompts(*args)

    def example(self, reading: Reading) -> Chat | Prompt | str:
        is_prompt = reading.layout.name == _PROMPTS or ("text" not in reading.cells and not _has_answer(reading))
        return (self._prompts if is_prompt else self._chats).example(reading)

    def texts(self, example: Chat | Prompt | str, found: Findings) -> Texts:
        return self._prompts.texts(example, found) if isinstance(example, Prompt) else self._chats.texts(example, found)

    def tokens(self, texts: Texts, sequences: list[Ids], found: Findings) -> list[Tokens]:
        # Only every second piece is under the loss, so a text of one piece is a prompt.
        is_answered = len(sequences[0]) > 1
        made = (self._chats if is_answered else self._prompts).tokens(texts, sequences, found)
        for row in made:
            row.columns = row.columns if is_answered else (row.columns[0], np.full_like(row.columns[0], IGNORED))
            row.flags = {"is_answered": is_answered, "has_prompt": not texts.is_raw}
        return made

    def with_pictures(self, row: Tokens, pictures: list[Picture]) -> Tokens:
        shape = self._chats if row.flags["is_answered"] else self._prompts
        return replace(shape.with_pictures(row, pictures), flags=row.flags)

    def describe(self, kept: Flags, train: Flags, held_out: Flags) -> tuple[dict[str, Any], list[str]]:
        return {"prompts_alone": int(np.count_nonzero(~train["is_answered"]))}, []


def _has_answer(reading: Reading) -> bool:
    """Whether the row ends in an answer. An empty cell or an empty last turn is none."""
    turns = reading.answered().messages
    last = turns[-1] if turns else {}
    is_said = bool(last.get("content", "").strip() or last.keys() & {"tool_calls", "reasoning_content"})
    return last.get("role") == "assistant" and is_said

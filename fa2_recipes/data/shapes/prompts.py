"""GRPO's rows: a prompt that the model answers itself. An answer in the row is a reference for the rewards."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fa2_recipes.data.layouts import labels
from fa2_recipes.data.layouts.cells import checked
from fa2_recipes.data.layouts.columns import QUESTION, SETTINGS, Header, Wanted
from fa2_recipes.data.layouts.examples import Reading
from fa2_recipes.data.readers.shapes import is_chat, is_message
from fa2_recipes.data.rows import Dropped, Findings, Prompt
from fa2_recipes.data.shapes.shape import Ids, Shape, Texts, Tokens
from fa2_recipes.data.tokens.render import Rendering


def recognise(header: Header) -> tuple[str, Sequence[str]]:
    found, named = header.found, header.named
    if "messages" in found and ("messages" in named or "prompt" not in found):
        return "prompts", ["system", "messages", *SETTINGS, *(named & {"answer"})]
    if not found.keys() & {"prompt", "input"}:
        raise header.lacks(["prompt"], "GRPO needs a prompt or messages")
    return "prompts", [*QUESTION, "answer", *SETTINGS]


class Prompts(Shape[Prompt]):
    task = "grpo"
    wanted = Wanted(recognise)
    ids = ("prompt_ids",)

    def example(self, reading: Reading) -> Prompt:
        """The reference is the answer's column, or else an answer that ends the chat."""
        cells, start = reading.cells, reading.start()
        if isinstance(cell := cells.get("answer"), list | dict) and not (is_chat(cell) or is_message(cell)):
            cells["answer"] = json.dumps(checked(cell, reading.name("answer")), ensure_ascii=False, default=str)
        chat = reading.with_system(reading.continued(start.messages, "answer") if "answer" in cells else start.messages)
        reference = chat.pop() if chat and chat[-1]["role"] == "assistant" else None
        asked = [turn["content"].strip() for turn in chat if turn["role"] == "user"]
        if not asked or not all(asked):
            raise Dropped("empty question")
        if chat[-1]["role"] == "assistant":
            raise Dropped("the prompt ends in an answer")
        if not (reference and (reference["content"].strip() or "tool_calls" in reference)):
            reference = None
        elif (column := labels.column_among(reading.layout.unused)) and labels.is_bad(label := reading.record[column]):
            reading.found.notes.add(f"{column!r} is {label}, and the answer is the reference anyway ({labels.POINTER})")
        return Prompt(chat, reference, start.tools, start.variables)

    def texts(self, example: Prompt, found: Findings) -> Texts:
        return Texts(self.clipped([[Rendering(self.template, example, found).prompt()]]))

    def tokens(self, texts: Texts, sequences: list[Ids], found: Findings) -> list[Tokens]:
        """A prompt is never cut, since its end asks for the answer."""
        if not (ids := sequences[0][0]):
            raise Dropped("empty question")
        if len(ids) >= self.max_length:
            raise Dropped("the prompt fills --max_length")
        return [Tokens((np.array(ids, np.int32),), len(ids), len(ids), trained=0, cut=False)]

    @staticmethod
    def spans(row: dict[str, Any]) -> Iterator[tuple[str, list[int]]]:
        yield "prompt", row["prompt_ids"]

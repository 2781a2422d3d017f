"""GRPO's rows: a prompt that the model answers itself. An answer in the row is a reference for the rewards."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fa2_recipes.data.layouts import references
from fa2_recipes.data.layouts.cells import checked
from fa2_recipes.data.layouts.columns import MATERIAL, QUESTION, SETTINGS, Header, Wanted
from fa2_recipes.data.layouts.examples import Reading
from fa2_recipes.data.readers.shapes import is_chat, is_message
from fa2_recipes.data.rows import Dropped, Findings, Prompt
from fa2_recipes.data.shapes.shape import Ids, Shape, Texts, Tokens
from fa2_recipes.data.tokens.render import Rendering


def recognise(header: Header) -> tuple[str, Sequence[str]]:
    found, named = header.found, header.named
    usual = found.get("answer", [])
    if reference := references.candidates(header):
        found["answer"] = reference
    if "messages" in found and ("messages" in named or "prompt" not in found):
        is_meant = "answer" in named or any(references.is_final(name) or name not in usual for name in reference)
        return "prompts", ["system", "messages", *MATERIAL, *SETTINGS, *["answer"] * is_meant]
    if not found.keys() & {"prompt", "input"} and not header.asks_by_image:
        raise header.lacks(["prompt"], "a row needs a prompt or messages")
    return "prompts", [*QUESTION, "answer", *SETTINGS]


class Prompts(Shape[Prompt]):
    task = "grpo"
    wanted = Wanted(recognise, {"answer": references.FINAL}, has_verdicts=True, unfold=references.as_columns)
    ids = ("prompt_ids",)
    keeps_text = True
    needs_question = True

    def example(self, reading: Reading) -> Prompt:
        """The reference is the answer's column, or else an answer that ends the chat."""
        cells, start = reading.cells, reading.start()
        if not self.needs_question and not any(turn["role"] == "user" for turn in start.messages):
            start.messages.append({"role": "user", "content": ""})
        accepted = references.accepted(cell := cells.get("answer"), reading.name("answer"))
        if isinstance(cell, list | dict) and not (is_chat(cell) or is_message(cell)):
            cells["answer"] = json.dumps(checked(cell, reading.name("answer")), ensure_ascii=False, default=str)
        chat = reading.continued(start.messages, "answer") if "answer" in cells else start.messages
        # In the prompt's own column, a last assistant turn is begun, and the model goes on with it.
        has_reference = "answer" in cells or "messages" in cells or not reading.is_chat
        last = chat[-1] if has_reference and chat and chat[-1]["role"] == "assistant" else None
        reference = last if last and (last["content"].strip() or "tool_calls" in last) else None
        # A label judges somebody's answer, and not the ground truth beside it.
        if reference and not references.is_final(reading.layout.columns.get("answer", "")):
            reading.judge(chat)
            if "weight" in reference:
                raise Dropped("the reference is marked as not to be trained")
        chat = reading.completed(chat[:-1] if last else chat)
        asked = [turn["content"].strip() for turn in chat if turn["role"] == "user"]
        if self.needs_question and not (asked and all(asked)):
            raise Dropped("empty question")
        if chat[-1]["role"] == "assistant" and ("messages" in cells or not reading.is_chat):
            raise Dropped("the prompt ends in an answer")
        return Prompt(chat, reference, start.tools, start.variables, accepted)

    def texts(self, example: Prompt, found: Findings) -> Texts:
        return Texts(self.clipped([[Rendering(self.template, example, found).prompt()]]))

    def tokens(self, texts: Texts, sequences: list[Ids], found: Findings) -> list[Tokens]:
        """A prompt is never cut, since its end asks for the answer. A second sequence is the prompt with its tools."""
        if not (ids := sequences[0][0]):
            raise Dropped("empty question")
        if (seen := len(sequences[-1][0])) >= self.max_length:
            raise Dropped(f"the prompt{' with its tools' * (seen > len(ids))} fills --max_length")
        return [Tokens((np.array(ids, np.int32),), len(ids), seen, trained=0, cut=False, of_tools=seen - len(ids))]

    @staticmethod
    def spans(row: dict[str, Any]) -> Iterator[tuple[str, list[int]]]:
        yield "prompt", row["prompt_ids"]

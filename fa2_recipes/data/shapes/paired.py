"""The rows of DPO and of a reward model: a prompt with a chosen and a rejected answer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fa2_recipes.data.layouts import labels
from fa2_recipes.data.layouts.cells import fold
from fa2_recipes.data.layouts.columns import MATERIAL, QUESTION, SETTINGS, Header, Wanted
from fa2_recipes.data.layouts.examples import Reading, require_last_answer
from fa2_recipes.data.rows import Dropped, Findings, Message, Pair
from fa2_recipes.data.shapes.shape import Flags, Ids, Shape, Texts, Tokens, room_after
from fa2_recipes.data.tokens.render import Rendering


def recognise(header: Header) -> tuple[str, Sequence[str]]:
    found, named = header.found, header.named
    if "rejected" in found and "chosen" not in found:  # SFT rows with a rejected answer beside them
        if "answer" in found and ("messages" not in found or "answer" in named):
            found["chosen"] = found["answer"]
        elif "messages" in found:
            return "pairs", ["system", "messages", *MATERIAL, "rejected", *SETTINGS]
    if missing := [role for role in ("chosen", "rejected") if role not in found]:
        is_sft = len(missing) == 2 and found.keys() & {"messages", "answer"}
        other = " If each row has one answer, train it with sft." if is_sft else ""
        if is_sft and (label := labels.column_among(header.names)):
            other = f" If {label!r} says whether each answer is good or bad, train the rows with kto."
        raise header.lacks(missing, "pairs need a chosen and a rejected answer", other)
    # UltraFeedback repeats the chosen chat under `messages`, beside the prompt.
    if "messages" in found and ("messages" in named or not found.keys() & {"prompt", "input"}):
        return "pairs", ["system", "messages", *MATERIAL, "chosen", "rejected", *SETTINGS]
    return "pairs", [*QUESTION, "chosen", "rejected", *SETTINGS]


def _recognise_with_margin(header: Header) -> tuple[str, Sequence[str]]:
    if "margin" not in header.columns.vacant and (own := [one for one in header.unnamed if fold(one) == "margin"]):
        header.found.setdefault("margin", own)
    title, roles = recognise(header)
    return title, [*roles, "margin"]


def read(reading: Reading) -> Pair:
    start = reading.start()
    prompt = start.messages
    chosen = reading.completed(reading.continued(prompt, "chosen") if "chosen" in reading.cells else prompt)
    rejected = reading.completed(reading.continued(prompt, "rejected"))
    for chat in (chosen, rejected):
        require_last_answer(chat)
    if _gist(chosen) == _gist(rejected):
        raise Dropped("chosen equals rejected")
    if _gist(chosen[:-1]) != _gist(rejected[:-1]):
        raise Dropped("chosen and rejected differ before the last answer")
    margin = _margin(reading.cells)
    return Pair(chosen[:-1], chosen[-1], rejected[-1], start.tools, start.variables, margin, start.is_text)


def _margin(cells: dict[str, Any]) -> float | None:
    """Only a reward model reads it, so it is that trainer which refuses a NaN."""
    if (cell := cells.get("margin")) is None or not str(cell).strip():
        return None
    try:
        return float(str(cell))
    except ValueError:
        return math.nan


def row_of(sequences: list[Ids], max_length: int) -> Tokens:
    (prompt, chosen), (_, rejected) = sequences
    room = room_after(prompt, [chosen, rejected], max_length)
    if chosen == rejected:
        raise Dropped("chosen equals rejected")
    if chosen[:room] == rejected[:room]:
        raise Dropped("no difference within --max_length")
    columns = tuple(np.array(ids, np.int32) for ids in (prompt, chosen[:room], rejected[:room]))
    sizes = len(columns[1]), len(columns[2])
    cut, flags = max(len(chosen), len(rejected)) > room, {"chosen_longer": len(chosen) > len(rejected)}
    return Tokens(columns, len(prompt) + sum(sizes), len(prompt) + max(sizes), sum(sizes), cut, flags)


class Pairs(Shape[Pair]):
    task = "dpo"
    wanted = Wanted(_recognise_with_margin, own_roles={"margin": ("margin",)})
    ids = ("prompt_ids", "chosen_ids", "rejected_ids")
    noted = ("chosen_longer",)

    def example(self, reading: Reading) -> Pair:
        return read(reading)

    def texts(self, example: Pair, found: Findings) -> Texts:
        return Texts(self.clipped(Rendering(self.template, example, found).pair()), margin=example.margin)

    def tokens(self, texts: Texts, sequences: list[Ids], found: Findings) -> list[Tokens]:
        return [replace(row_of(sequences, self.max_length), margin=texts.margin)]

    def describe(self, kept: Flags, train: Flags, held_out: Flags) -> tuple[dict[str, Any], list[str]]:
        return {"chosen_longer": round(float(kept["chosen_longer"].mean()), 4)}, []

    @staticmethod
    def spans(row: dict[str, Any]) -> Iterator[tuple[str, list[int]]]:
        return ((kind, row[f"{kind}_ids"]) for kind in ("prompt", "chosen", "rejected"))


def _gist(chat: list[Message]) -> list[Message]:
    return [turn | {"content": turn["content"].strip()} for turn in chat]

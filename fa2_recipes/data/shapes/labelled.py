"""KTO's rows: a prompt, an answer, and whether that answer is good. A pair makes two of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fa2_recipes.data.layouts import labels
from fa2_recipes.data.layouts.columns import Header, Wanted
from fa2_recipes.data.layouts.examples import Reading, require_last_answer
from fa2_recipes.data.rows import Chat, Findings, Pair
from fa2_recipes.data.shapes import chats, paired
from fa2_recipes.data.shapes.shape import Flags, Ids, Shape, Texts, Tokens, room_after
from fa2_recipes.data.tokens.render import Rendering

# The KTO paper lets the weighted classes differ by this factor (arXiv:2402.01306, equation 8).
_TOLERATED = 4 / 3


def recognise(header: Header) -> tuple[str, Sequence[str]]:
    found, named = header.found, header.named
    if "rejected" in found and "label" not in named:
        return paired.recognise(header)
    if label := labels.column_among(header.unnamed):
        found.setdefault("label", [label])
    needs = {"prompt": ("messages", "prompt", "input"), "answer": ("messages", "answer"), "label": ("label",)}
    if "answer" in found and "answer" in named:
        del needs["prompt"]  # The answer may be a whole chat.
    if missing := [role for role, sources in needs.items() if not found.keys() & sources]:
        other = " If every answer is a good one, train them with sft." if missing == ["label"] else ""
        raise header.lacks(missing, "KTO needs a prompt, an answer and a label, or pairs", other)
    title, roles = chats.recognise(replace(header, named=named - {"text"}))
    return f"labelled {title}", [*roles, "label"]


class Labelled(Shape[Chat | Pair]):
    task = "kto"
    wanted = Wanted(recognise, own_roles={"label": labels.COLUMNS})
    ids = ("prompt_ids", "completion_ids")
    switches = ("label",)
    parts = "sides"

    def example(self, reading: Reading) -> Chat | Pair:
        if "rejected" in reading.cells:
            return paired.read(reading)
        chat = reading.answered()
        chat.messages = reading.completed(chat.messages)
        chat.label = labels.read(reading.cells["label"], reading.layout.columns["label"], reading.found)
        require_last_answer(chat.messages)
        return chat

    def texts(self, example: Chat | Pair, found: Findings) -> Texts:
        rendering = Rendering(self.template, example, found)
        if isinstance(example, Pair):
            return Texts(self.clipped(rendering.pair()))
        return Texts(self.clipped([rendering.exchange(rendering.trained[-1])]), label=example.label)

    def tokens(self, texts: Texts, sequences: list[Ids], found: Findings) -> list[Tokens]:
        if texts.label is not None:
            return [self._row(sequences[0], texts.label)]
        # A pair that cannot teach DPO would give two rows that contradict each other, so it is dropped here too.
        paired.row_of(sequences, self.max_length)
        return [self._row(sequences[0], True), self._row(sequences[1], False)]

    def describe(self, kept: Flags, train: Flags, held_out: Flags) -> tuple[dict[str, Any], list[str]]:
        good, bad, warnings = int(train["label"].sum()), int((~train["label"]).sum()), []
        if not good or not bad:
            other = "sft is the usual recipe for that" if good else "nothing shows the model what to write instead"
            warnings.append(f"Every row to train on is labelled {'good' if good else 'bad'}: {other}")
        elif max(good, bad) > _TOLERATED * min(good, bad):
            warnings.append(f"The classes are unbalanced: {good:,} good and {bad:,} bad rows to train on")
        if good and bad and len(set(held_out["label"])) == 1:
            warnings.append("The held-out rows all have one label, so they give no margin. Raise --eval_fraction")
        weights = {"desirable_weight": _weight(good, bad), "undesirable_weight": _weight(bad, good)}
        return {"labels": {"good": good, "bad": bad, **weights}}, warnings

    @staticmethod
    def spans(row: dict[str, Any]) -> Iterator[tuple[str, list[int]]]:
        yield "prompt", row["prompt_ids"]
        yield "good" if row["label"] else "bad", row["completion_ids"]

    def _row(self, pieces: Ids, label: bool) -> Tokens:
        prompt, answer = pieces
        room = room_after(prompt, [answer], self.max_length)
        columns = np.array(prompt, np.int32), np.array(answer[:room], np.int32)
        length = len(prompt) + len(columns[1])
        return Tokens(columns, length, length, len(columns[1]), len(answer) > room, {"label": label})


def _weight(own: int, other: int) -> float:
    """Brings a much smaller class up to the other."""
    return round(other / own, 4) if own and other > _TOLERATED * own else 1.0

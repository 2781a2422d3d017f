"""Makes the token columns of a row, cut to the maximum length."""

import hashlib
import re
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fa2_recipes.data import corrections
from fa2_recipes.data.rows import SHAPES, Dropped, Example, Findings, Pair, Prompt, Task
from fa2_recipes.data.tokens import IGNORED
from fa2_recipes.data.tokens.render import Pieces, Rendering
from fa2_recipes.data.tokens.template import Template
from fa2_recipes.data.tokens.tokenizer import adds_bos

# Text past this many characters for each allowed token is not tokenized, since it would be cut anyway.
_CHARACTERS_PER_TOKEN = 128
# Raw text is tokenized in stretches that end before a space, since the tokenizer needs some 100 bytes a character.
_STRETCH = re.compile(r".{1,200000}(?:\Z|(?<=\S)(?= ))|.{1,200000}", re.DOTALL)
_NOTHING = "nothing to train on within --max_length"


@dataclass
class Tokens:
    columns: tuple[np.ndarray, ...]
    """In the order of the shape's `ids`."""
    length: int
    longest: int
    """The longest sequence that the model sees of this row."""
    trained: int
    cut: bool
    chosen_longer: bool = False
    label: bool | None = None
    """For KTO: whether the answer is good."""


class Tokenizing:
    """The two steps around the batched tokenizer: an example's text, then the columns from that text's ids."""

    def __init__(self, template: Template, task: Task, max_length: int, train_on: str) -> None:
        self.template, self.task, self.max_length, self.train_on = template, task, max_length, train_on
        self._bos = template.tokenizer.bos_token if adds_bos(template.tokenizer) else ""

    def texts(self, example: Example, found: Findings) -> list[Pieces]:
        """Sequences of pieces. In each, every second piece is under the loss."""
        if isinstance(example, str):
            return [[piece for stretch in _STRETCH.findall(self._raw(example)) for piece in ("", stretch)]]
        rendering = Rendering(self.template, example, found)
        if isinstance(example, Pair):
            sequences = rendering.pair()
        elif isinstance(example, Prompt):
            sequences = [[rendering.prompt()]]
        elif example.label is not None:
            sequences = [rendering.exchange(rendering.trained[-1])]
        elif any(self.template.reasoning.is_unfinished(rendering.read[at]) for at in rendering.trained):
            found.corrections.add(corrections.REASONING)
            raise Dropped("an answer has reasoning and no reply after it")
        else:
            sequences = rendering.turns() if self.train_on == "turns" else [rendering.answers(self.train_on == "all")]
        return [self._clipped(pieces) for pieces in sequences]

    def _raw(self, text: str) -> str:
        """Raw text may have been rendered already, so its control tokens count, and none is added twice."""
        bos, eos = self.template.tokenizer.bos_token, self.template.tokenizer.eos_token
        start = bos if bos and text.startswith(bos) else self._bos
        while start and text.startswith(start):
            text = text.removeprefix(start)
        return start + (text.rstrip() if text.rstrip().endswith(eos) else text + eos)

    def _clipped(self, pieces: list[str]) -> list[str]:
        room = (self.max_length + 1) * _CHARACTERS_PER_TOKEN
        clipped = []
        for piece in pieces:
            clipped.append(piece[:room])
            room -= len(clipped[-1])
        return clipped

    def tokens(
        self, sequences: list[list[list[int]]], is_raw: bool, found: Findings, label: bool | None = None
    ) -> list[Tokens]:
        """The rows that one example makes. Raises Dropped."""
        if self.task == "dpo":
            return [self._pair(*sequences)]
        if self.task == "grpo":
            return [self._prompt(sequences[0][0])]
        if label is not None:
            return [self._labelled(sequences[0], label)]
        if self.task == "kto":
            self._pair(*sequences)  # A pair that cannot teach DPO would give two rows that contradict each other.
            return [self._labelled(sequences[0], True), self._labelled(sequences[1], False)]
        made = self._windows(sequences[0], found) if is_raw else [self._sft(pieces) for pieces in sequences]
        if not (kept := [row for row in made if row.trained]):
            raise Dropped(_NOTHING)
        kept[-1].cut |= len(kept) < len(made)
        return kept

    def _sft(self, pieces: list[list[int]]) -> Tokens:
        whole = list(chain.from_iterable(pieces))
        ids = np.array(whole[: self.max_length], np.int32)
        labels, at = ids.copy(), 0
        for index, piece in enumerate(pieces):
            if index % 2 == 0:
                labels[at : at + len(piece)] = IGNORED
            at += len(piece)
        labels[:1] = IGNORED
        return Tokens(
            (ids, labels), len(ids), len(ids), int(np.count_nonzero(labels != IGNORED)), len(whole) > len(ids)
        )

    def _windows(self, pieces: list[list[int]], found: Findings) -> list[Tokens]:
        """Each token is trained once. A window's first is not, so that is BOS, or else the last one before it."""
        ids, step = list(chain.from_iterable(pieces)), self.max_length - 1
        found.corrections.update([corrections.WINDOWS] * (len(ids) > self.max_length))
        has_bos = ids[:1] == [self.template.tokenizer.bos_token_id]
        starts = range(1, len(ids), step)
        return [self._sft([[ids[0 if has_bos else at - 1]], ids[at : at + step]]) for at in starts]

    def _prompt(self, ids: list[int]) -> Tokens:
        """A prompt is never cut, since its end asks for the answer."""
        if not ids:
            raise Dropped("empty question")
        if len(ids) >= self.max_length:
            raise Dropped("the prompt fills --max_length")
        return Tokens((np.array(ids, np.int32),), len(ids), len(ids), trained=0, cut=False)

    def _labelled(self, pieces: list[list[int]], label: bool) -> Tokens:
        prompt, answer = pieces
        room = self.max_length - len(prompt)
        if not prompt:
            raise Dropped("empty question")
        if room <= 0 or not answer:
            raise Dropped(_NOTHING)
        columns = np.array(prompt, np.int32), np.array(answer[:room], np.int32)
        length = len(prompt) + len(columns[1])
        return Tokens(columns, length, length, len(columns[1]), len(answer) > room, label=label)

    def _pair(self, first: list[list[int]], second: list[list[int]]) -> Tokens:
        (prompt, chosen), rejected = first, second[1]
        room = self.max_length - len(prompt)
        if not prompt:
            raise Dropped("empty question")
        if room <= 0 or not chosen or not rejected:
            raise Dropped(_NOTHING)
        if chosen == rejected:
            raise Dropped("chosen equals rejected")
        if chosen[:room] == rejected[:room]:
            raise Dropped("no difference within --max_length")
        columns = tuple(np.array(ids, np.int32) for ids in (prompt, chosen[:room], rejected[:room]))
        sizes = len(columns[1]), len(columns[2])
        cut = max(len(chosen), len(rejected)) > room
        longer = len(chosen) > len(rejected)
        return Tokens(columns, len(prompt) + sum(sizes), len(prompt) + max(sizes), sum(sizes), cut, longer)


def question_key(example: Example) -> int:
    """Equal for rows that ask the same, whatever their case, spacing, system prompt or answer."""
    if isinstance(example, str):
        asked = [example]
    else:
        turns = example.prompt if isinstance(example, Pair) else example.messages
        questions = [turn["content"] for turn in turns if turn["role"] == "user"] or [turns[0]["content"]]
        asked = questions if isinstance(example, Pair | Prompt) else questions[:1]
    return _hash(" ".join(" ".join(asked).casefold().split()).encode())


def _digest(row: Tokens) -> int:
    label = [] if row.label is None else [bytes([row.label])]
    return _hash(b"|".join([*(ids.tobytes() for ids in row.columns), *label]))


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def schema(task: Task) -> pa.Schema:
    """The columns for training, then those that only the split, the fingerprint and the summary read."""
    fields = [(name, pa.list_(pa.int32())) for name in SHAPES[task].ids]
    fields += [(name, pa.bool_()) for name in SHAPES[task].switches]
    fields += [(name, pa.int64()) for name in ("length", "line", "source", "record", "longest", "trained")]
    return pa.schema([*fields, ("chosen_longer", pa.bool_()), ("question", pa.uint64()), ("digest", pa.uint64())])


class Origin(NamedTuple):
    """Where a row comes from. Several rows may come from one record."""

    source: int
    line: int
    record: int
    """Counts the source's records from 1."""
    question: int


def record_batch(task: Task, rows: list[tuple[Tokens, Origin]]) -> pa.RecordBatch:
    tokens, origins = zip(*rows, strict=True)
    columns: dict[str, Any] = dict(zip(Origin._fields, zip(*origins, strict=True), strict=True))
    for index, name in enumerate(SHAPES[task].ids):
        arrays = [row.columns[index] for row in tokens]
        offsets = np.cumsum([0, *map(len, arrays)], dtype=np.int32)
        columns[name] = pa.ListArray.from_arrays(offsets, np.concatenate(arrays))
    for name in ("length", "longest", "trained", "chosen_longer", *SHAPES[task].switches):
        columns[name] = [getattr(row, name) for row in tokens]
    columns["digest"] = [_digest(row) for row in tokens]
    return pa.RecordBatch.from_pydict(columns, schema(task))

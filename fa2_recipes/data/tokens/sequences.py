"""Makes the token columns of a row, cut to the maximum length."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from fa2_recipes.data.rows import Chat, Dropped, Example, Pair, Task
from fa2_recipes.data.tokens import IGNORED, render
from fa2_recipes.data.tokens.template import Template
from fa2_recipes.data.tokens.tokenizer import adds_bos

ID_COLUMNS = {"sft": ("input_ids", "labels"), "dpo": ("prompt_ids", "chosen_ids", "rejected_ids")}
# Text past this many characters for each allowed token is not tokenized, since it would be cut anyway.
_CHARACTERS_PER_TOKEN = 128


@dataclass
class Tokens:
    columns: tuple[np.ndarray, ...]
    """In the order of ID_COLUMNS."""
    length: int
    longest: int
    """The longest sequence that the model sees of this row."""
    trained: int
    cut: bool
    chosen_longer: bool = False


class Tokenizing:
    """The two steps around the batched tokenizer: an example's text, then the columns from that text's ids."""

    def __init__(self, template: Template, task: Task, max_length: int, train_on: str) -> None:
        self.template, self.task, self.max_length, self.train_on = template, task, max_length, train_on
        self._bos = template.tokenizer.bos_token if adds_bos(template.tokenizer) else ""

    def texts(self, example: Example, notes: set[str]) -> list[list[str]]:
        """Sequences of pieces. In each, every second piece is under the loss."""
        if isinstance(example, Pair):
            prompt, chosen, rejected = render.pair_pieces(self.template, example, notes)
            sequences = [[prompt, chosen], [prompt, rejected]]
        elif isinstance(example, Chat):
            sequences = [render.chat_pieces(self.template, example, notes)]
        else:
            sequences = [["", self._raw(example)]]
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

    def tokens(self, sequences: list[list[list[int]]]) -> Tokens:
        """Raises Dropped."""
        return self._sft(sequences[0]) if self.task == "sft" else self._pair(*sequences)

    def _sft(self, pieces: list[list[int]]) -> Tokens:
        whole = [token for piece in pieces for token in piece]
        ids = np.array(whole[: self.max_length], np.int32)
        labels, at = ids.copy(), 0
        for index, piece in enumerate(pieces):
            if index % 2 == 0 and self.train_on == "answers":
                labels[at : at + len(piece)] = IGNORED
            at += len(piece)
        labels[:1] = IGNORED
        if not (trained := int(np.count_nonzero(labels != IGNORED))):
            raise Dropped("nothing to train on within --max_length")
        return Tokens((ids, labels), len(ids), len(ids), trained, len(whole) > len(ids))

    def _pair(self, first: list[list[int]], second: list[list[int]]) -> Tokens:
        (prompt, chosen), rejected = first, second[1]
        room = self.max_length - len(prompt)
        if not prompt:
            raise Dropped("empty question")
        if room <= 0 or not chosen or not rejected:
            raise Dropped("nothing to train on within --max_length")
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
        asked = questions if isinstance(example, Pair) else questions[:1]
    return _hash(" ".join(" ".join(asked).casefold().split()).encode())


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def schema(task: Task) -> pa.Schema:
    """The columns for training, then those that only the split, the fingerprint and the summary read."""
    fields = [(name, pa.list_(pa.int32())) for name in ID_COLUMNS[task]]
    fields += [(name, pa.int64()) for name in ("length", "line", "source", "longest", "trained")]
    return pa.schema([*fields, ("chosen_longer", pa.bool_()), ("question", pa.uint64()), ("digest", pa.uint64())])


def record_batch(task: Task, rows: list[tuple[Tokens, int, int, int]]) -> pa.RecordBatch:
    """`rows` holds the tokens, the line, the source and the question key."""
    tokens, lines, sources, questions = zip(*rows, strict=True)
    columns: dict[str, Any] = {"line": lines, "source": sources, "question": questions}
    for index, name in enumerate(ID_COLUMNS[task]):
        arrays = [row.columns[index] for row in tokens]
        offsets = np.cumsum([0, *map(len, arrays)], dtype=np.int32)
        columns[name] = pa.ListArray.from_arrays(offsets, np.concatenate(arrays))
    for name in ("length", "longest", "trained", "chosen_longer"):
        columns[name] = [getattr(row, name) for row in tokens]
    columns["digest"] = [_hash(b"|".join(ids.tobytes() for ids in row.columns)) for row in tokens]
    return pa.RecordBatch.from_pydict(columns, schema(task))

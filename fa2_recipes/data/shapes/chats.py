"""SFT's rows: a chat or raw text as one sequence, with a label for each token that is trained."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, groupby
from typing import Any

import numpy as np

from fa2_recipes.data.images.picture import Picture
from fa2_recipes.data.layouts.cells import fold
from fa2_recipes.data.layouts.columns import MATERIAL, QUESTION, SETTINGS, Header, Wanted, is_bookkeeping, listed
from fa2_recipes.data.layouts.examples import Reading, require_substance
from fa2_recipes.data.rows import BadRow, Chat, Dropped, Findings
from fa2_recipes.data.shapes.shape import NOTHING, Ids, Shape, Texts, Tokens
from fa2_recipes.data.tokens import IGNORED
from fa2_recipes.data.tokens.added import adds_bos
from fa2_recipes.data.tokens.render import Rendering

# Raw text is tokenized in stretches that end before a space, since the tokenizer needs some 100 bytes a character.
_STRETCH = re.compile(r".{1,200000}(?:\Z|(?<=\S)(?= ))|.{1,200000}", re.DOTALL)


def recognise(header: Header) -> tuple[str, Sequence[str]]:
    found, named = header.found, header.named
    if "text" in named:
        return "raw text", ["text"]
    asked = found.keys() & {"prompt", "input"}
    if "messages" in found and ("messages" in named or "prompt" not in named):
        return "chats", ["system", "messages", *MATERIAL, *SETTINGS, *(named & {"answer"})]
    if (
        header.asks_by_image
        and not asked
        and (captions := found.get("text") or [one for one in header.names if fold(one) == "caption"])
    ):
        found.setdefault("answer", captions)
    if "answer" in found and (asked or "answer" in named or header.asks_by_image):
        return "questions and answers", [*QUESTION, "reasoning", "answer", *SETTINGS]
    if "text" in found and [name for name in header.names if not is_bookkeeping(name)] == found["text"]:
        return "raw text", ["text"]
    if "chosen" in found:
        fix = f"Train them with dpo, or on the better answers alone with --columns answer={found['chosen'][0]}."
        raise BadRow(f"the columns {listed(header.names)} hold preference pairs", fix)
    missing = ["prompt"] * (not asked) + ["answer"] * ("answer" not in found)
    raw = f" For raw text: --columns text={found['text'][0]}." if "text" in found else ""
    raise header.lacks(missing, "SFT needs messages, or a prompt and an answer, or text alone", raw)


class Chats(Shape[Chat | str]):
    task = "sft"
    wanted = Wanted(recognise, has_verdicts=True, unfold=dict)
    ids = ("input_ids", "labels")
    takes_train_on = True

    @cached_property
    def _bos(self) -> str:
        return self.template.tokenizer.bos_token if adds_bos(self.template.tokenizer) else ""

    def example(self, reading: Reading) -> Chat | str:
        if "text" in reading.cells:
            if reading.images:
                fix = "Name the text with --columns answer=COLUMN, or leave the images out with --columns image=none."
                raise BadRow("the row holds an image beside raw text", fix)
            reading.judge([])
            if not (raw := reading.text("text")).strip():
                raise Dropped("empty text")
            return raw
        chat = reading.answered()
        reading.judge(chat.messages)
        chat.messages = reading.completed(chat.messages)
        require_substance(chat.messages)
        return chat

    def texts(self, example: Chat | str, found: Findings) -> Texts:
        if isinstance(example, str):
            stretches = _STRETCH.findall(self._raw(example))
            return Texts([[piece for stretch in stretches for piece in ("", stretch)]], is_raw=True)
        rendering = Rendering(self.template, example, found)
        if any(self.template.reasoning.is_unfinished(rendering.read[at]) for at in rendering.trained):
            raise Dropped("an answer has reasoning and no reply after it")
        sequences = rendering.turns() if self.train_on == "turns" else [rendering.answers(self.train_on == "all")]
        return Texts(self.clipped(sequences))

    def tokens(self, texts: Texts, sequences: list[Ids], found: Findings) -> list[Tokens]:
        made = self._windows(sequences[0]) if texts.is_raw else [self._row(pieces) for pieces in sequences]
        if not (kept := [row for row in made if row.trained]):
            raise Dropped(NOTHING)
        kept[-1].cut |= len(kept) < len(made)
        return kept

    def with_pictures(self, row: Tokens, pictures: list[Picture]) -> Tokens:
        """No token of an image is trained. The row ends with its last trained token, so no image is cut in two."""
        ids, labels = row.columns
        for picture in pictures:
            labels[picture.start : picture.start + picture.length] = IGNORED
        if not len(trained := np.flatnonzero(labels != IGNORED)):
            raise Dropped(NOTHING)
        end = int(trained[-1]) + 1
        shown = [picture for picture in pictures if picture.start < end]
        return Tokens((ids[:end], labels[:end]), end, end, len(trained), row.cut, pictures=shown)

    @staticmethod
    def spans(row: dict[str, Any]) -> Iterator[tuple[str, list[int]]]:
        for trained, group in groupby(zip(row["input_ids"], row["labels"], strict=True), lambda both: both[1] >= 0):
            yield "trained" if trained else "prompt", [token for token, _ in group]

    def _raw(self, text: str) -> str:
        """Raw text may have been rendered already, so its control tokens count, and none is added twice."""
        bos, eos = self.template.tokenizer.bos_token, self.template.tokenizer.eos_token
        start = bos if bos and text.startswith(bos) else self._bos
        while start and text.startswith(start):
            text = text.removeprefix(start)
        return start + (text.rstrip() if text.rstrip().endswith(eos) else text + eos)

    def _row(self, pieces: Ids) -> Tokens:
        whole = list(chain.from_iterable(pieces))
        ids = np.array(whole[: self.max_length], np.int32)
        labels, at = ids.copy(), 0
        for index, piece in enumerate(pieces):
            if index % 2 == 0:
                labels[at : at + len(piece)] = IGNORED
            at += len(piece)
        labels[:1] = IGNORED
        trained = int(np.count_nonzero(labels != IGNORED))
        return Tokens((ids, labels), len(ids), len(ids), trained, cut=len(whole) > len(ids))

    def _windows(self, pieces: Ids) -> list[Tokens]:
        """Each token is trained once. A window's first is not, so that is BOS, or else the last one before it."""
        ids, step = list(chain.from_iterable(pieces)), self.max_length - 1
        has_bos = ids[:1] == [self.template.tokenizer.bos_token_id]
        return [self._row([[ids[0 if has_bos else at - 1]], ids[at : at + step]]) for at in range(1, len(ids), step)]

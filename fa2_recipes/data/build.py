"""Streams sources through layouts, the template and the tokenizer into an Arrow file, and counts what it meets."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from rich import progress

from fa2_recipes.config.data import DataConfig
from fa2_recipes.data import questions
from fa2_recipes.data.layouts import labels
from fa2_recipes.data.layouts.columns import Columns
from fa2_recipes.data.layouts.examples import Reading
from fa2_recipes.data.readers.reader import Reader
from fa2_recipes.data.readers.sources import Source
from fa2_recipes.data.rows import BadRow, Dropped, Findings, Record
from fa2_recipes.data.shapes.shape import Shape, Texts, Tokens
from fa2_recipes.data.table import Provenance, prompt_keys, question_key, record_batch, schema
from fa2_recipes.data.tokens.added import named
from fa2_recipes.data.tokens.encode import encode
from fa2_recipes.errors import InputError
from fa2_recipes.terminal import console

BROKEN = "broken"
TOO_LONG = "longer than the model's limit"
_FIRST = 5
_BATCH_ROWS = 250
_BATCH_CHARACTERS = 2_000_000
# Reading one column of the mapped file touches pages in each of its batches, so these are larger.
_WRITTEN_BYTES = 4_000_000
_UNUSED_NAMES = 30


class _Rendered(NamedTuple):
    origin: Provenance
    texts: Texts
    found: Findings


class Builder:
    """Reads `sources` once. Its facts name a source by index, so they hold for the same content under any name."""

    def __init__(self, sources: Sequence[Source], columns: Columns, shape: Shape[Any], config: DataConfig) -> None:
        """Without --max_length, a row that is longer than the shape's `max_length` is left out, and not cut."""
        self.sources, self.columns, self.shape, self.config = sources, columns, shape, config
        self._doubts: dict[str, tuple[str, str]] = {}
        self._classes: set[str] = set()
        self.facts: dict[str, Any] = {
            "sources": [],
            "kept": 0,
            "top_id": 0,
            "typed": Counter(),
            "variables": Counter(),
            "unmet_ids": shape.template.tokenizer.convert_tokens_to_ids(named(shape.template.tokenizer)),
        }
        self.facts |= {"dropped": {}, "notes": {}, "events": {}, "ruled": []}

    def write(self, path: Path) -> dict[str, Any]:
        """Writes the kept rows to `path`, and returns the facts."""
        terminal = console.terminal()
        parts = progress.BarColumn(), progress.TextColumn("{task.completed:,} rows"), progress.TimeElapsedColumn()
        bar = progress.Progress(
            "Tokenizing", *parts, console=terminal, transient=True, disable=not terminal.is_terminal
        )
        with bar, path.open("wb") as file, pa.ipc.new_stream(file, schema(self.shape)) as writer:
            task = bar.add_task("", total=None)
            waiting: list[pa.RecordBatch] = []
            for batch in self._batches():
                if kept := self._tokenize(batch):
                    waiting.append(record_batch(self.shape, kept))
                if sum(part.nbytes for part in waiting) > _WRITTEN_BYTES:
                    writer.write_batch(pa.concat_batches(waiting))
                    waiting.clear()
                bar.advance(task, len(batch))
            if waiting:
                writer.write_batch(pa.concat_batches(waiting))
        return self.facts

    def _batches(self) -> Iterator[list[_Rendered]]:
        batch: list[_Rendered] = []
        size = 0
        for index, source in enumerate(self.sources):
            about: dict[str, Any] = {"unit": "line", "rows": 0, "layouts": {}, "unused_columns": [], "unused_keys": []}
            self.facts["sources"].append(about)
            reader = Reader(source, self.columns.known, self.columns.used, every=self.shape.keeps_text)
            for row in reader:
                if rendered := self._render(index, row, about):
                    batch.append(rendered)
                    size += sum(len(piece) for pieces in rendered.texts.sequences for piece in pieces)
                if len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
                    yield batch
                    batch, size = [], 0
            guessed = reader.text.encoding if reader.text and reader.text.guessed else ""
            about |= {"format": reader.format, "is_text": bool(reader.text), "guessed_encoding": guessed}
        self._refuse_doubts()
        yield batch

    def _refuse_doubts(self) -> None:
        """After the last row, since a column that also holds 2 or 3 is a class, and its 0 is no verdict."""
        for name, (where, word) in self._doubts.items():
            if name not in self._classes:
                cause = f"{where}: {name!r} is {word[:40]}, which may or may not mark an answer as not to be trained."
                values = ("1", "0") if word in ("-1", "0", "1") else ("VALUE",)
                flags = " or ".join(f"--good_if {name}={value}" for value in values)
                fix = (
                    f"Name the value of the answers to train: {flags}. "
                    f"If it says nothing about that, give --good_if {name}={labels.ANY}."
                )
                raise InputError(cause, fix + f" {labels.POINTER}." * bool(labels.column_among([name])))

    def _render(self, index: int, row: Record, about: dict[str, Any]) -> _Rendered | None:
        about["rows"] += 1
        about["unit"] = row.unit
        found = Findings()
        try:
            reading = Reading(row, self.columns, found)
            about["layouts"][reading.layout.title] = about["layouts"].get(reading.layout.title, 0) + 1
            found.unused_columns += reading.layout.unused
            example = self.shape.example(reading)
            text = questions.stored(example, reading, row) if self.shape.keeps_text else None
            origin = Provenance(index, row.number, about["rows"], question_key(example), prompt_keys(example), text)
            return _Rendered(origin, self.shape.texts(example, found), found)
        except Dropped as reason:
            self._count("dropped", str(reason), index, row.number)
        except BadRow as error:
            if not self.config.skip_bad_rows:
                skip = " --skip_bad_rows goes on without such rows." if about["rows"] > 1 else ""
                where = f"{self.sources[index].name} {row.unit} {row.number}"
                raise InputError(f"{where}: {error.cause}.", error.fix + skip) from error
            self._count("dropped", BROKEN, index, row.number).setdefault("cause", error.cause)
        finally:
            for name, word in found.doubts.items():
                self._doubts.setdefault(name, (f"{self.sources[index].name} {row.unit} {row.number}", word))
            self._classes.update(found.classes)
            self.facts["ruled"] += found.ruled.difference(self.facts["ruled"])
            for kind, names in (("unused_columns", found.unused_columns), ("unused_keys", found.unused_keys)):
                if names:
                    about[kind] = list(dict.fromkeys([*about[kind], *names]))[:_UNUSED_NAMES]
        return None

    def _tokenize(self, batch: list[_Rendered]) -> list[tuple[Tokens, Provenance]]:
        sequences = [pieces for row in batch for pieces in row.texts.sequences]
        encoded = iter(encode(self.shape.template.tokenizer, sequences))
        kept = []
        for origin, texts, found in batch:
            ids, limit = [next(encoded) for _ in texts.sequences], self.shape.max_length
            try:
                if not (self.config.max_length or texts.is_raw) and any(
                    sum(map(len, pieces)) > limit for pieces in ids
                ):
                    raise Dropped(f"{TOO_LONG} of {limit:,} tokens")
                made = self.shape.tokens(texts, ids, found)
                if (most := self.config.max_prompt_length) and any(len(tokens.columns[0]) > most for tokens in made):
                    raise Dropped("the prompt is longer than --max_prompt_length")
            except Dropped as reason:
                self._count("dropped", str(reason), origin.source, origin.line)
                continue
            self._count_kept(made, origin, texts.is_raw, found)
            kept += [(tokens, origin) for tokens in made]
        if kept:
            met = np.concatenate([column for tokens, _ in kept for column in tokens.columns])
            self.facts["top_id"] = max(self.facts["top_id"], int(met.max()))
            self.facts["unmet_ids"] = [token for token in self.facts["unmet_ids"] if token not in met]
        return kept

    def _count_kept(self, made: list[Tokens], origin: Provenance, is_raw: bool, found: Findings) -> None:
        self.facts["kept"] += 1
        self.facts["variables"].update(found.variables)
        if any(tokens.cut for tokens in made):
            self._count("events", "cut", origin.source, origin.line)
        if len(made) > 1:
            parts = "windows" if is_raw else self.shape.parts
            entry = self._count("events", parts, origin.source, origin.line)
            entry["made"] = entry.get("made", 0) + len(made)
        if found.typed:
            self._count("events", "typed", origin.source, origin.line)
            self.facts["typed"].update(found.typed)
        for note in sorted(found.notes):
            self._count("notes", note, origin.source, origin.line)

    def _count(self, kind: str, reason: str, source: int, line: int) -> dict[str, Any]:
        entry = self.facts[kind].setdefault(reason, {"count": 0, "first": []})
        entry["count"] += 1
        entry["first"] = sorted([*entry["first"], [source, line]])[:_FIRST]
        return entry

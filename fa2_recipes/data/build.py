"""Streams sources through layouts, the template and the tokenizer into an Arrow file, and counts what it meets."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from rich import progress

from fa2_recipes import console
from fa2_recipes.data.layouts import examples
from fa2_recipes.data.layouts.columns import Columns
from fa2_recipes.data.readers.reader import Reader
from fa2_recipes.data.readers.sources import Source
from fa2_recipes.data.rows import BadRow, Dropped, Row
from fa2_recipes.data.tokens.encode import encode
from fa2_recipes.data.tokens.sequences import Tokenizing, Tokens, question_key, record_batch, schema
from fa2_recipes.errors import InputError

BROKEN = "broken"
_FIRST = 5
_BATCH_ROWS = 1000
_BATCH_CHARACTERS = 2_000_000
_UNUSED_NAMES = 30


class _Rendered(NamedTuple):
    source: int
    line: int
    question: int
    sequences: list[list[str]]
    notes: set[str]


class Builder:
    """Reads `sources` once. Its facts name a source by index, so they hold for the same content under any name."""

    def __init__(self, sources: Sequence[Source], columns: Columns, steps: Tokenizing, skip_bad: bool) -> None:
        self.sources, self.columns, self.steps, self.skip_bad = sources, columns, steps, skip_bad
        self.facts: dict[str, Any] = {"sources": [], "dropped": {}, "notes": {}, "cut": {}, "top_id": 0}

    def write(self, path: Path) -> dict[str, Any]:
        """Writes the kept rows to `path`, and returns the facts."""
        terminal = console.terminal()
        parts = progress.BarColumn(), progress.TextColumn("{task.completed:,} rows"), progress.TimeElapsedColumn()
        bar = progress.Progress(
            "Tokenizing", *parts, console=terminal, transient=True, disable=not terminal.is_terminal
        )
        with bar, path.open("wb") as file, pa.ipc.new_stream(file, schema(self.steps.task)) as writer:
            task = bar.add_task("", total=None)
            for batch in self._batches():
                if kept := self._tokenize(batch):
                    writer.write_batch(record_batch(self.steps.task, kept))
                bar.advance(task, len(batch))
        return self.facts

    def _batches(self) -> Iterator[list[_Rendered]]:
        batch: list[_Rendered] = []
        size = 0
        for index, source in enumerate(self.sources):
            about = {"unit": "line", "rows": 0, "layouts": {}, "unused_columns": []}
            self.facts["sources"].append(about)
            reader = Reader(source, self.columns.known)
            for row in reader:
                if rendered := self._render(index, row, about):
                    batch.append(rendered)
                    size += sum(len(piece) for pieces in rendered.sequences for piece in pieces)
                if len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
                    yield batch
                    batch, size = [], 0
            about |= {"format": reader.format, "guessed_encoding": reader.guessed_encoding}
        yield batch

    def _render(self, index: int, row: Row, about: dict[str, Any]) -> _Rendered | None:
        about["rows"] += 1
        about["unit"] = row.unit
        try:
            layout, cells = examples.recognise(row, self.columns)
            about["layouts"][layout.title] = about["layouts"].get(layout.title, 0) + 1
            unused = about["unused_columns"]
            unused += [name for name in layout.unused if name not in unused][: _UNUSED_NAMES - len(unused)]
            example = examples.build(layout, cells)
            notes: set[str] = set()
            sequences = self.steps.texts(example, notes)
            return _Rendered(index, row.number, question_key(example), sequences, notes)
        except Dropped as reason:
            self._count("dropped", str(reason), index, row.number)
        except BadRow as error:
            if not self.skip_bad:
                skip = " --skip_bad_rows goes on without such rows." if about["rows"] > 1 else ""
                where = f"{self.sources[index].name} {row.unit} {row.number}"
                raise InputError(f"{where}: {error.cause}.", error.fix + skip) from error
            self._count("dropped", BROKEN, index, row.number).setdefault("cause", error.cause)
        return None

    def _tokenize(self, batch: list[_Rendered]) -> list[tuple[Tokens, int, int, int]]:
        encoded = iter(encode(self.steps.template.tokenizer, [pieces for row in batch for pieces in row.sequences]))
        kept = []
        for row in batch:
            try:
                made = self.steps.tokens([next(encoded) for _ in row.sequences])
            except Dropped as reason:
                self._count("dropped", str(reason), row.source, row.line)
                continue
            if made.cut:
                self._count("cut", "cut", row.source, row.line)
            for note in sorted(row.notes):
                self._count("notes", note, row.source, row.line)
            self.facts["top_id"] = max(self.facts["top_id"], *(int(ids.max()) for ids in made.columns))
            kept.append((made, row.line, row.source, row.question))
        return kept

    def _count(self, kind: str, reason: str, source: int, line: int) -> dict[str, Any]:
        entry = self.facts[kind].setdefault(reason, {"count": 0, "first": []})
        entry["count"] += 1
        entry["first"] = sorted([*entry["first"], [source, line]])[:_FIRST]
        return entry

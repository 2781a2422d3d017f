"""Streams sources through layouts, the template and the tokenizer into an Arrow file, and counts what it meets."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from rich import progress

from fa2_recipes.config.data import DataConfig
from fa2_recipes.data import cache, questions
from fa2_recipes.data.images import tally
from fa2_recipes.data.images.gallery import Gallery, ImageFile
from fa2_recipes.data.images.passed_over import PassedOver
from fa2_recipes.data.layouts import labels, media
from fa2_recipes.data.layouts.columns import Columns
from fa2_recipes.data.layouts.examples import Reading
from fa2_recipes.data.readers import split_column
from fa2_recipes.data.readers.reader import Reader
from fa2_recipes.data.readers.sources import Source
from fa2_recipes.data.rows import BadRow, Dropped, Example, Findings, Prompt, Record, turns_of
from fa2_recipes.data.shapes.shape import Shape, Texts, Tokens
from fa2_recipes.data.table import Provenance, image_keys, prompt_keys, question_key, record_batch, schema
from fa2_recipes.data.tokens import image_parts
from fa2_recipes.data.tokens.added import named
from fa2_recipes.data.tokens.encode import encode
from fa2_recipes.data.tokens.placing import Placing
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
_MOST_THREADS = 16
# An image that a row holds itself stays in memory until its batch is done.
_BATCH_IMAGES = 64


class NeedsImageTemplate(Exception):
    """A row has an image, and the chat template was chosen for text alone."""


class _Rendered(NamedTuple):
    origin: Provenance
    """Its keys and its text are filled in once its images have been read."""
    example: Example
    about: dict[str, Any] | None
    texts: Texts
    found: Findings
    files: list[Future[ImageFile]]


class Builder:
    """Tokenizes the rows of `sources` in one pass, and counts in `facts` what it keeps, drops and changes.

    The facts name a source by its index, so that they stay true in the cache when a file is renamed.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        galleries: Sequence[Gallery],
        columns: Columns,
        shape: Shape[Any],
        config: DataConfig,
    ) -> None:
        """Without --max_length, a row that is longer than the shape's `max_length` is left out, and not cut."""
        self.sources, self.columns, self.shape, self.config = sources, columns, shape, config
        self._galleries = galleries
        self._threads = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
        self._images = tally.Tally()
        self._has_met_images = False
        self._doubts = labels.Doubts()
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
        with self._threads, path.with_name(cache.WATCHED).open("wb") as listing:
            watched = [gallery.watch for gallery in self._galleries]
            try:
                for gallery in self._galleries:
                    gallery.watch = partial(cache.watch, listing)
                self._write(path)
            finally:
                self._threads.shutdown(cancel_futures=True)
                for gallery, watch in zip(self._galleries, watched, strict=True):
                    gallery.watch = watch
            folders = [str(gallery.folders or gallery.base) for gallery in self._galleries] if listing.tell() else None
        processor = self.shape.processing.key if self._has_met_images else None
        return self.facts | {"images": self._images.facts(), "image_folders": folders, "processor": processor}

    def _write(self, path: Path) -> None:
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

    def _batches(self) -> Iterator[list[_Rendered]]:
        batch: list[_Rendered] = []
        size = images = 0
        for index, source in enumerate(self.sources):
            about: dict[str, Any] = {"unit": "line", "rows": 0, "layouts": {}, "unused_columns": [], "unused_keys": []}
            self.facts["sources"].append(about)
            reader = Reader(source, self.columns.known, self.columns.used, every=self.shape.keeps_text)
            passed_over = PassedOver(source, self.columns)
            for row in reader:
                if rendered := self._render(index, row, about, passed_over):
                    batch.append(rendered)
                    size += sum(len(piece) for pieces in rendered.texts.sequences for piece in pieces)
                    images += len(rendered.files)
                if len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS or images >= _BATCH_IMAGES:
                    yield batch
                    batch, size, images = [], 0, 0
            passed_over.refuse(reader.schema)
            guessed = reader.text.encoding if reader.text and reader.text.guessed else ""
            about |= {"format": reader.format, "is_text": bool(reader.text), "guessed_encoding": guessed}
            if reader.of_other_splits:
                about["of_other_splits"] = reader.of_other_splits
                about["unused_columns"] = [name for name in about["unused_columns"] if not split_column.is_column(name)]
        self._doubts.refuse()
        yield batch

    def _render(self, index: int, row: Record, about: dict[str, Any], passed_over: PassedOver) -> _Rendered | None:
        about["rows"] += 1
        about["unit"] = row.unit
        gallery = self._galleries[index]
        found = Findings(has_file=gallery.has_file) if self.shape.reads_images else Findings()
        try:
            reading = Reading(row, self.columns, found)
            about["layouts"][reading.layout.title] = about["layouts"].get(reading.layout.title, 0) + 1
            found.unused_columns += reading.unused
            example = self.shape.example(reading)
            passed_over.add(reading, f"{row.unit} {row.number}")
            if images := media.of_chat(turns_of(example)):
                self._expect_images()
            texts, schemas = self.shape.texts(example, found), self.config.tool_schemas
            if isinstance(example, Prompt) and schemas:
                tools = schemas.get("") or schemas.get(str(reading.record.get("environment")), example.tools)
                texts.sequences.extend(self.shape.texts(replace(example, tools=tools), Findings()).sequences)
            cells = questions.about(reading, row, bool(images)) if self.shape.keeps_text else None
            files = [self._threads.submit(gallery.image, image) for image in images]
            return _Rendered(
                Provenance(index, row.number, about["rows"], 0, [], None, []), example, cells, texts, found, files
            )
        except Dropped as reason:
            self._count("dropped", str(reason), index, row.number)
        except BadRow as error:
            self._refuse(error, index, row.number, about["rows"])
        finally:
            self._doubts.add(found, f"{self.sources[index].name} {row.unit} {row.number}")
            self.facts["ruled"] += found.ruled.difference(self.facts["ruled"])
            for kind, names in (("unused_columns", found.unused_columns), ("unused_keys", found.unused_keys)):
                if names:
                    about[kind] = list(dict.fromkeys([*about[kind], *names]))[:_UNUSED_NAMES]
        return None

    def _refuse(self, error: BadRow, source: int, line: int, record: int) -> None:
        """Stops at a broken row, or counts it under --skip_bad_rows."""
        if not self.config.skip_bad_rows:
            skip = " --skip_bad_rows goes on without such rows." if record > 1 else ""
            where = f"{self.sources[source].name} {self.facts['sources'][source]['unit']} {line}"
            raise InputError(f"{where}: {error.cause}.", error.fix + skip) from error
        self._count("dropped", BROKEN, source, line).setdefault("cause", error.cause)

    def _expect_images(self) -> None:
        """At the first image, refuses a model whose processor or template cannot take it."""
        if not self._has_met_images:
            if not image_parts.is_complete(self.shape.template.tokenizer):
                raise NeedsImageTemplate
            self._has_met_images = bool(self.shape.processing)

    def _with_images(self, batch: list[_Rendered]) -> Iterator[tuple[Provenance, Texts, Findings, Placing | None]]:
        """Waits for the images of each row, and leaves out the rows in which one is broken."""
        for origin, example, about, texts, found, futures in batch:
            placing = None
            try:
                if files := [future.result() for future in futures]:
                    media.identify(turns_of(example), [file.sha for file in files])
                    placing = Placing(self.shape.processing, files, self.shape.template.tokenizer)
                    if not self.shape.may_be_clipped(texts.sequences[-1]):
                        placing.check(texts.sequences[-1], found.images_shown)
                    texts = texts._replace(sequences=list(map(placing.text, texts.sequences)))
            except BadRow as error:
                self._refuse(error, *origin[:3])
                continue
            text = None if about is None else questions.stored(example, about)
            known = self.shape.identity(example, about["columns"] if about else {})
            keys = question_key(known), prompt_keys(known), text, image_keys(example)
            yield Provenance(origin[0], origin[1], origin[2], *keys), texts, found, placing

    def _tokenize(self, batch: list[_Rendered]) -> list[tuple[Tokens, Provenance]]:
        rows = list(self._with_images(batch))
        sequences = [pieces for _, texts, _, _ in rows for pieces in texts.sequences]
        encoded = iter(encode(self.shape.template.tokenizer, sequences))
        kept = []
        for origin, texts, found, placing in rows:
            ids, limit = [next(encoded) for _ in texts.sequences], self.shape.max_length
            try:
                ids = list(map(placing.ids, ids)) if placing else ids
                if not (self.config.max_length or texts.is_raw) and any(
                    sum(map(len, pieces)) > limit for pieces in ids
                ):
                    raise Dropped(f"{TOO_LONG} of {limit:,} tokens")
                made = self.shape.tokens(texts, ids, found)
                if placing:
                    made = [self.shape.with_pictures(row, placing.pictures(row.columns[0])) for row in made]
                for row in made:
                    if len(row.columns[0]) + row.of_tools > (self.config.max_prompt_length or math.inf):
                        what = "the prompt" + " with its tools" * (row.of_tools > 0)
                        raise Dropped(f"{what} is longer than --max_prompt_length")
            except Dropped as reason:
                self._count("dropped", str(reason), origin.source, origin.line)
                continue
            except BadRow as error:
                self._refuse(error, *origin[:3])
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
        self._images.add(made[-1].pictures)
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

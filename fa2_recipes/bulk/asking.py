"""Streams the rows of --data, and makes a question of each. A row that gives none says why."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from fa2_recipes import data
from fa2_recipes.bulk.generate_flags import GenerateFlags
from fa2_recipes.data import questions
from fa2_recipes.data.images.gallery import Gallery
from fa2_recipes.data.images.passed_over import PassedOver
from fa2_recipes.data.images.processing import reads_images
from fa2_recipes.data.layouts import examples, labels, media
from fa2_recipes.data.layouts.cells import fold
from fa2_recipes.data.layouts.columns import ROLES, Columns, listed
from fa2_recipes.data.readers import class_labels, permissions, sources
from fa2_recipes.data.readers.reader import Reader
from fa2_recipes.data.rows import BadRow, Dropped, Findings, Message, Prompt, Record
from fa2_recipes.data.shapes.prompts import Prompts
from fa2_recipes.data.tokens.encode import encode
from fa2_recipes.data.tokens.render import Rendering
from fa2_recipes.data.tokens.template import Template
from fa2_recipes.errors import InputError, require
from fa2_recipes.lookup import hub
from fa2_recipes.terminal import console
from fa2_recipes.trained.saved import SavedModel

_NO_LIMIT = 2**31 - 1


@dataclass(eq=False)
class InputRow:
    """One row of the input, and what has become of it so far."""

    number: int
    """Its place among the rows of all sources, from 0."""
    source: int
    where: str
    record: Record
    cells: dict[str, Any]
    """As the output repeats them. A broken row has none."""
    gallery: Gallery
    error: str = ""
    """Why it cannot be answered."""
    example: Prompt | None = None
    question: data.Question | None = None
    answers: list[dict[str, Any]] | None = None
    result: dict[str, Any] | None = None

    @cached_property
    def spelled(self) -> bytes:
        return ascii(self.cells).encode()

    @property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.spelled)

    @property
    def image_hashes(self) -> str:
        """Known once it has its question."""
        return " ".join(one.sha for one in self.question.pictures) if self.question else ""


@dataclass
class Survey:
    """What one pass over the input finds, before the model loads."""

    mode: int
    """The widest that a file with the text or the images of the rows may have."""
    rows: int = 0
    digest: str = ""
    has_images: bool = False
    image_stamps: str = ""
    """A hash of the sizes and the times of the images' files."""
    names: dict[str, None] = field(default_factory=dict)
    """All columns, in the order in which they first appear."""
    asking: set[str] = field(default_factory=set)
    """The columns that prompts are made of."""
    schemas: list[pa.Schema] = field(default_factory=list)


class _Unjudged(examples.Reading):
    """Without a reward nothing reads the reference, so a row that marks it as bad is answered too."""

    def judge(self, chat: list[Message]) -> None:
        chat[-1].pop("weight", None)


class InputRows:
    """Reads its sources anew for each pass, and holds no row. `survey` comes first, as images change the template."""

    def __init__(self, flags: GenerateFlags, run: SavedModel) -> None:
        self._flags, self._run = flags, run
        self._changes: dict[str, Any] = {
            "chat_template_kwargs": (*run.flags.get("chat_template_kwargs", ()), *flags.chat_template_kwargs),
            "columns": _run_columns(run) if flags.columns is None else flags.columns,
            "encoding": flags.encoding,
        } | {name: value for name in ("good_if", "max_pixels") if (value := getattr(flags, name)) is not None}
        config = run.data_config(**self._changes)
        self._architecture = hub.model_config(config)
        self.positions: int = getattr(self._architecture.get_text_config(), "max_position_embeddings", 0) or _NO_LIMIT
        is_unread = not flags.reward and "answer" not in Columns(Prompts.wanted, config.columns).named
        pairs = (*config.columns, *["answer=none"] * is_unread)
        self._columns = Columns(Prompts.wanted, pairs, config.good_if, reads_images(self._architecture))
        split = sources.Split(flags.dataset_split, mixed=len(flags.data) > 1, by_column=bool(flags.dataset_split))
        self.sources = sources.find(flags.data, flags.dataset_config, split, flags.encoding)
        if flags.dataset_config and all(isinstance(one.content, Path) for one in self.sources):
            raise InputError("--dataset_config is for a Hub data set, and none is named.", "Leave it out.")
        self._system = run.flags.get("system_prompt") if flags.system_prompt is None else flags.system_prompt
        self._shape = self._new_shape()
        self._schemas: dict[int, pa.Schema] = {}
        self._guesses: set[str] = set()
        self.notes = Counter[str]()
        """What the chat template has left out of the prompts so far, with the number of rows."""
        self.digest = ""
        """Of all rows, as the last whole pass found them."""

    def _new_shape(self) -> Prompts:
        config = self._run.data_config(**self._changes)
        return Prompts.of(config, data.load_tokenizer(config), self._architecture, self.positions)

    @property
    def template(self) -> Template:
        return self._shape.template

    @property
    def tokenizer(self) -> Any:
        return self.template.tokenizer

    def __iter__(self) -> Iterator[InputRow]:
        number, total = 0, xxhash.xxh3_64()
        for at, source in enumerate(self.sources):
            reader = Reader(source, self._columns.known, lambda _: True, every=True)
            gallery = Gallery(source, self._flags.image_root)
            for record in reader:
                where = f"{source.name} {record.unit} {record.number}"
                row = InputRow(number, at, where, record, _cells(record), gallery)
                total.update(row.spelled)
                number += 1
                yield row
            if reader.text and reader.text.guessed:
                self._guesses.add(f"the text is read as {reader.text.encoding}; --encoding names another")
            if reader.format.endswith("per paragraph"):
                self._guesses.add(f"{source.name} has blank lines, so each paragraph is one row")
            if reader.schema is not None:
                self._schemas[at] = reader.schema
        self.digest = total.hexdigest()

    def survey(self, folder: Path) -> Survey:
        """Reads every row, and says what it found. Refuses an input of which no row can be answered.

        `folder` is that of the output.
        """
        found, layouts = Survey(permissions.of_copy(self.sources, folder)), Counter[str]()
        first: InputError | None = None
        doubts, stamps = labels.Doubts(), xxhash.xxh3_64()
        passed_over = [PassedOver(source, self._columns) for source in self.sources]
        for row in self:
            found.rows += 1
            found.names |= dict.fromkeys(row.cells)
            noticed = self._findings(row)
            try:
                example, reading = self._read(row, noticed)
            except (BadRow, Dropped) as error:
                fix = error.fix if isinstance(error, BadRow) else "Mend the rows."
                first = first or InputError(f"No row can be answered. {_reason(row, error)}.", fix)
                continue
            finally:
                doubts.add(noticed, row.where)
            passed_over[row.source].add(reading, f"{row.record.unit} {row.record.number}")
            layouts[(layout := reading.layout).title] += 1
            found.asking |= {name for role, name in layout.columns.items() if role != "answer"}
            found.asking |= {*layout.options, *reading.images}
            for image in media.of_chat(example.messages):
                found.has_images = True
                if path := row.gallery.file_of(image):
                    stamps.update(f"{path.stat().st_size} {path.stat().st_mtime_ns}".encode())
                    found.mode &= permissions.of_copy([sources.Source(str(path), path)], folder)
        name = self.sources[0].name + f" and {len(self.sources) - 1} more" * (len(self.sources) > 1)
        if not layouts:
            raise first or InputError(f"{name} is empty: it has no rows.", "Check that this is the right file.")
        doubts.refuse()
        for at, one in enumerate(passed_over):
            one.refuse(self._schemas.get(at))
        self._columns.require_named()
        for flag in () if found.has_images else ("image_root", "max_pixels"):
            fix = "Leave it out, or name the column of the images with --columns image=COLUMN."
            require(getattr(self._flags, flag) is None, f"--{flag} is for images, and the rows hold none.", fix)
        if found.has_images:
            self._run.gets_images = True
            self._shape = self._new_shape()
        console.say("data", f"{name}: {found.rows:,} rows of {', '.join(layouts)}{', with images' * found.has_images}")
        for guess in sorted(self._guesses):
            console.say("data", guess)
        if others := [name for name in found.names if name not in found.asking]:
            console.say("data", f"not part of the prompt: {listed(others)}")
        return replace(found, digest=self.digest, image_stamps=stamps.hexdigest(), schemas=[*self._schemas.values()])

    def ask(self, rows: Sequence[InputRow]) -> None:
        """Gives each row its question with the prompt's ids, or else its error. Texts are tokenized together."""
        texts: list[tuple[data.Question, str]] = []
        for row in rows:
            self.read(row)
            if row.example and row.question and not row.question.prompt_ids:
                try:
                    rendering = Rendering(self.template, row.example, found := Findings())
                    texts.append((row.question, rendering.prompt()))
                    row.question.messages = rendering.read
                    self.notes.update(found.notes)
                except (BadRow, Dropped) as error:
                    row.error = _reason(row, error)
        clipped = self._shape.clipped([[text] for _, text in texts])
        for (question, _), (ids,) in zip(texts, encode(self.tokenizer, clipped), strict=True):
            question.prompt_ids = ids
        for row in rows:
            if row.question and len(row.question.prompt_ids) >= self.positions:
                row.error = f"{row.where}: the prompt fills the model's {self.positions:,} positions"

    def read(self, row: InputRow) -> None:
        """Gives `row` its question, which may lack its ids, or else its error."""
        try:
            example, reading = self._read(row, self._findings(row))
            if self._system and example.messages[0]["role"] != "system" and not self.is_formatted(example.messages):
                example.messages = [{"role": "system", "content": self._system}, *example.messages]
            example.reference = example.reference if self._flags.reward else None
            question = questions.of_prompt(example, reading, row.record, row.where, self._shape, row.gallery, False)
            # As in grpo, a reward gets the system prompt that the model gets.
            question.is_chat = question.is_chat or bool(self._system and question.messages[0]["role"] == "system")
            row.example, row.question = example, question
        except (BadRow, Dropped) as error:
            row.error = _reason(row, error)

    def is_formatted(self, messages: list[Message]) -> bool:
        """Whether `messages` are one text that is in the model's chat format already."""
        return [turn["role"] for turn in messages] == ["user"] and bool(self.template.as_prompt(messages[0]["content"]))

    def _findings(self, row: InputRow) -> Findings:
        return Findings(has_file=row.gallery.has_file) if self._columns.reads_images else Findings()

    def _read(self, row: InputRow, found: Findings) -> tuple[Prompt, examples.Reading]:
        # The Hub's test splits have the class -1 in each row, as they are unlabelled.
        given = examples.record(row.record)
        cells = given | {name: "" for name, cell in given.items() if getattr(cell, "number", 0) < 0}
        kind = examples.Reading if self._flags.reward else _Unjudged
        reading = kind(row.record._replace(value=cells), self._columns, found)
        return self._shape.example(reading), reading


def _run_columns(run: SavedModel) -> tuple[str, ...]:
    """The run's --columns, of which new rows need not have all."""
    pairs = (pair.partition("=") for pair in run.flags.get("columns", ()))
    known = {fold(name) for role, names in ROLES.items() for name in (role, *names)} | {"image", "images"}
    named = ((written.removesuffix("?"), column) for written, _, column in pairs)
    return tuple(f"{role}?={column}" for role, column in named if fold(role) in known)


def _cells(record: Record) -> dict[str, Any]:
    """A row's cells with the types that its file has. The reader gives classes as names."""
    try:
        return {name: class_labels.numbered(cell) for name, cell in examples.record(record).items()}
    except BadRow:
        return {}


def _reason(row: InputRow, error: BadRow | Dropped) -> str:
    return f"{row.where}: {error.args[0]}"

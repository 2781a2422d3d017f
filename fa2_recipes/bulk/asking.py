"""Streams the rows of --data, and makes a question of each. A row that gives none says why."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from fa2_recipes import data
from fa2_recipes.bulk.generate_flags import GenerateFlags
from fa2_recipes.data import questions
from fa2_recipes.data.layouts import examples, labels
from fa2_recipes.data.layouts.columns import ROLES, Columns, listed
from fa2_recipes.data.readers import class_labels, sources
from fa2_recipes.data.readers.reader import Reader
from fa2_recipes.data.rows import BadRow, Dropped, Findings, Message, Prompt, Record
from fa2_recipes.data.shapes.prompts import Prompts
from fa2_recipes.data.tokens.template import Template
from fa2_recipes.errors import InputError
from fa2_recipes.lookup import hub
from fa2_recipes.terminal import console
from fa2_recipes.trained.saved import SavedModel

_NO_LIMIT = 2**31 - 1


@dataclass(eq=False)
class InputRow:
    """One row of the input, and what has become of it so far."""

    number: int
    """Its place among the rows of all sources, from 0."""
    where: str
    record: Record
    cells: dict[str, Any]
    """As the output repeats them. A broken row has none."""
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


@dataclass
class Survey:
    """What one pass over the input finds, before the model loads."""

    rows: int = 0
    digest: str = ""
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
    """Reads its sources anew for each pass, and holds no row."""

    def __init__(self, flags: GenerateFlags, run: SavedModel) -> None:
        self._flags = flags
        variables = (*run.flags.get("chat_template_kwargs", ()), *flags.chat_template_kwargs)
        columns = _run_columns(run) if flags.columns is None else flags.columns
        good_if = run.flags.get("good_if", ()) if flags.good_if is None else flags.good_if
        config = run.data_config(
            chat_template_kwargs=variables, columns=columns, good_if=good_if, encoding=flags.encoding
        )
        is_unread = not flags.reward and "answer" not in Columns(Prompts.wanted, columns).named
        self._columns = Columns(Prompts.wanted, (*columns, *["answer=none"] * is_unread), config.good_if)
        split = sources.Split(flags.dataset_split, mixed=len(flags.data) > 1)
        self.sources = sources.find(flags.data, flags.dataset_config, split, flags.encoding)
        if flags.dataset_config and all(isinstance(one.content, Path) for one in self.sources):
            raise InputError("--dataset_config is for a Hub data set, and none is named.", "Leave it out.")
        self.tokenizer = data.load_tokenizer(config)
        self.template = Template(self.tokenizer)
        limit = getattr(hub.model_config(config).get_text_config(), "max_position_embeddings", None)
        self.positions: int = limit or _NO_LIMIT
        self._shape = Prompts(self.template, self.positions, "answers")
        self._system = run.flags.get("system_prompt") if flags.system_prompt is None else flags.system_prompt
        self._schemas: dict[int, pa.Schema] = {}
        self.digest = ""
        """Of all rows, as the last whole pass found them."""

    def __iter__(self) -> Iterator[InputRow]:
        number, total = 0, xxhash.xxh3_64()
        for at, source in enumerate(self.sources):
            reader = Reader(source, self._columns.known, lambda _: True, every=True)
            for record in reader:
                if reader.schema is not None:
                    self._schemas[at] = reader.schema
                row = InputRow(number, f"{source.name} {record.unit} {record.number}", record, _cells(record, reader))
                total.update(row.spelled)
                number += 1
                yield row
        self.digest = total.hexdigest()

    def survey(self) -> Survey:
        """Reads every row, and says what it found. Refuses an input of which no row can be answered."""
        found, layouts, failures = Survey(), Counter[str](), 0
        first, doubts = None, labels.Doubts()
        for row in self:
            found.rows += 1
            found.names |= dict.fromkeys(row.cells)
            noticed = Findings()
            try:
                layout = self._read(row, noticed)[1].layout
            except (BadRow, Dropped) as error:
                failures += 1
                first = first or InputError(
                    f"No row can be answered. {_reason(row, error)}.", getattr(error, "fix", "")
                )
            else:
                layouts[layout.title] += 1
                found.asking |= {*layout.options, *(name for role, name in layout.columns.items() if role != "answer")}
            doubts.add(noticed, row.where)
        name = self.sources[0].name + f" and {len(self.sources) - 1} more" * (len(self.sources) > 1)
        if not layouts:
            raise first or InputError(f"{name} is empty: it has no rows.", "Check that this is the right file.")
        doubts.refuse()
        self._columns.require_named()
        console.say("data", f"{name}: {found.rows:,} rows of {', '.join(layouts)}")
        if others := [name for name in found.names if name not in found.asking]:
            console.say("data", f"not part of the prompt: {listed(others)}")
        return replace(found, digest=self.digest, schemas=list(self._schemas.values()))

    def ask(self, row: InputRow, *, tokenized: bool = True) -> None:
        """Gives `row` its question, or else its error."""
        try:
            example, reading = self._read(row, Findings())
            if not self._flags.reward:
                example = replace(example, reference=None)
            reference = example.reference or {"role": "assistant", "content": ""}
            question = data.Question(
                row.where, example.messages, example.tools, reference, {}, [], [], example.accepted
            )
            question = replace(question, **questions._about(reading, row.record))
            if tokenized or "tool_calls" in reference:
                question = questions._tokenized(question, example, self.template)
            if len(question.prompt_ids) >= self.positions:
                size = len(question.prompt_ids)
                raise Dropped(f"the prompt has {size:,} tokens, and the model {self.positions:,} positions")
            row.example, row.question = example, question
        except (BadRow, Dropped) as error:
            row.error = _reason(row, error)

    def is_formatted(self, messages: list[Message]) -> bool:
        """Whether `messages` are one text that is in the model's chat format already."""
        return [turn["role"] for turn in messages] == ["user"] and bool(self.template.as_prompt(messages[0]["content"]))

    def _read(self, row: InputRow, found: Findings) -> tuple[Prompt, examples.Reading]:
        # The Hub's test splits have the class -1 in each row, as they are unlabelled.
        given = examples.record(row.record)
        cells = given | {name: "" for name, cell in given.items() if getattr(cell, "number", 0) < 0}
        kind = examples.Reading if self._flags.reward else _Unjudged
        example = self._shape.example(reading := kind(row.record._replace(value=cells), self._columns, found))
        if self._system and example.messages[0]["role"] != "system" and not self.is_formatted(example.messages):
            example.messages = [{"role": "system", "content": self._system}, *example.messages]
        return example, reading


def _run_columns(run: SavedModel) -> tuple[str, ...]:
    """The run's --columns, of which new rows need not have all."""
    pairs = (pair.partition("=") for pair in run.flags.get("columns", ()))
    known = {name for role, names in ROLES.items() for name in (role, *names)} | {"image"}
    return tuple(f"{role}?={column}" for written, _, column in pairs if (role := written.removesuffix("?")) in known)


def _cells(record: Record, reader: Reader) -> dict[str, Any]:
    """A row's cells with the types that its file has. The reader gives classes as names, and float32 as text."""
    try:
        cells = {name: class_labels.numbered(cell) for name, cell in examples.record(record).items()}
    except BadRow:
        return {}
    spelled = (one.name for one in reader.schema or () if pa.types.is_float32(one.type))
    return cells | {name: float(cells[name]) for name in spelled if cells.get(name) is not None}


def _reason(row: InputRow, error: BadRow | Dropped) -> str:
    return f"{row.where}: {error.args[0]}"

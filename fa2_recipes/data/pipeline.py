"""From the flags to the rows that a trainer gets. Loads no weights."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from fa2_recipes import console, hub
from fa2_recipes.config.data import DataConfig
from fa2_recipes.data import cache, split, summary
from fa2_recipes.data.build import Builder
from fa2_recipes.data.layouts.columns import Columns
from fa2_recipes.data.readers import sources
from fa2_recipes.data.readers.sources import Source, Split
from fa2_recipes.data.rows import Task
from fa2_recipes.data.summary import Summary, rows
from fa2_recipes.data.tokens import end_token, tokenizer
from fa2_recipes.data.tokens.sequences import ID_COLUMNS, Tokenizing
from fa2_recipes.data.tokens.template import Template
from fa2_recipes.errors import InputError

DEFAULT_MAX_LENGTH = 4096
_SAMPLES = Path(__file__).parent / "samples"


@dataclass
class Prepared:
    """Tokenized rows, cut to the maximum length.

    SFT rows have `input_ids` and `labels`; pairs have `prompt_ids`, `chosen_ids` and `rejected_ids`. All have
    `length`, `line` and `source`.
    """

    tokenizer: Any
    """Has a pad token, and the chat template that rendered the rows."""
    train: Dataset
    eval: Dataset | None
    kept: Dataset
    """The rows of --data in file order, before any are held out."""
    summary: dict[str, Any]
    fingerprint: str
    """Changes when the tokens, their labels or their order do."""
    stop_token_ids: list[int]

    def where(self, row: Mapping[str, Any]) -> str:
        """Where a row comes from, as in "chats.jsonl line 17"."""
        every = self.summary["sources"] + (self.summary["eval_data"] or {}).get("sources", [])
        return summary.place(every[int(row["source"])], int(row["line"]))


def prepare(config: DataConfig, task: Task) -> Prepared:
    """Reads, checks, renders and tokenizes the rows that `config` names, and prints what it found."""
    if task not in ID_COLUMNS:
        raise InputError(f"The task {task!r} is unknown.", "Give sft or dpo.")
    if task == "dpo" and config.train_on != "answers":
        raise InputError("--train_on is for SFT: a pair is always scored on its answers.", "Leave it out.")
    Columns(task, config.columns)  # A mistyped role is refused before anything is fetched.
    train_sources, eval_sources = _sources(config, task)
    architecture = hub.model_config(config)
    loaded, origin = tokenizer.load(config, architecture)
    max_length, why = _max_length(config, architecture.get_text_config())
    steps = Tokenizing(Template(loaded), task, max_length, config.train_on)
    vocabulary = getattr(architecture.get_text_config(), "vocab_size", None)

    kept, record = _read(config, train_sources, steps, vocabulary, held_out=False)
    warnings = summary.warnings(record, max_length)
    questions = kept["question"].to_numpy()
    if eval_sources:
        train, (held, eval_record) = kept, _read(config, eval_sources, steps, vocabulary, held_out=True)
        at = held.column_names.index("source")
        held = held.set_column(at, "source", pa.array(held["source"].to_numpy() + len(train_sources)))
        warnings += summary.warnings(eval_record, max_length)
        if overlap := int(np.isin(held["question"].to_numpy(), questions).sum()):
            warnings.append(
                f"Overlap: the prompts of {overlap:,} of the {rows(len(held))} for evaluation are also in the "
                "training data, so the evaluation will look better than it is"
            )
    else:
        mask = split.held_out(questions, config.eval_fraction, config.seed)
        train, held, eval_record, overlap = split.select(kept, ~mask), split.select(kept, mask), None, 0
    chats = any(not title.startswith("raw text") for source in record["sources"] for title in source["layouts"])
    if chats and (warning := end_token.warning(config, steps.template)):
        warnings.append(warning)

    record |= {
        "task": task,
        "sample": not config.data,
        "template": origin if chats else "not used, as the rows are raw text",
        "max_length": max_length,
        "train": len(train),
        "eval": len(held),
        "eval_data": eval_record,
        "overlap": overlap,
        "tokens": int(train["length"].to_numpy().sum()),
        "trained_tokens": int(train["trained"].to_numpy().sum()),
        "lengths": summary.lengths(kept),
        "chosen_longer": round(float(kept["chosen_longer"].to_numpy().mean()), 4) if task == "dpo" else None,
        "warnings": warnings,
    }
    _announce(config, record, why)
    return Prepared(
        tokenizer=loaded,
        train=_dataset(train, task),
        eval=_dataset(held, task) if len(held) else None,
        kept=_dataset(kept, task),
        summary=record,
        fingerprint=_fingerprint(train, held),
        stop_token_ids=steps.template.stop_token_ids(),
    )


def _sources(config: DataConfig, task: Task) -> tuple[list[Source], list[Source]]:
    """The sources to train on, and those to evaluate on."""
    names = config.data or (str(_SAMPLES / f"{task}.jsonl"),)
    train = sources.find(names, config.dataset_config, Split(config.dataset_split, mixed=len(names) > 1))
    if not config.data:
        train = [Source(f"the bundled {task}.jsonl", train[0].content, train[0].split)]
    held: list[Source] = []
    if config.eval_fraction != 0 and (config.eval_data or config.eval_split):
        wanted = Split(config.eval_split, held_out=True, mixed=len(config.eval_data) > 1)
        held = sources.find(config.eval_data or names, config.dataset_config, wanted)
    if config.dataset_config and all(isinstance(source.content, Path) for source in train + held):
        raise InputError("--dataset_config is for a Hub data set, and none is named.", "Leave it out.")
    return train, held


def _max_length(config: DataConfig, architecture: Any) -> tuple[int, str]:
    limit = getattr(architecture, "max_position_embeddings", None)
    limit = limit if isinstance(limit, int) and limit > 0 else None
    if config.max_length is None:
        return (limit, "the model's limit") if limit and limit < DEFAULT_MAX_LENGTH else (DEFAULT_MAX_LENGTH, "default")
    if limit and config.max_length > limit:
        cause = f"--max_length is {config.max_length:,}, and the model has {limit:,} positions."
        raise InputError(cause, f"Give at most {limit}, or leave it out.")
    return config.max_length, "--max_length"


def _read(
    config: DataConfig, found: list[Source], steps: Tokenizing, vocabulary: int | None, *, held_out: bool
) -> tuple[pa.Table, Summary]:
    """The kept rows of `found`, from the cache if they are there."""

    def write(path: Path) -> cache.Facts:
        columns = Columns(steps.task, config.columns)
        facts = Builder(found, columns, steps, config.skip_bad_rows).write(path)
        if not held_out and any(about["layouts"] for about in facts["sources"]):
            columns.require_named()
        return facts

    settings = [steps.task, steps.max_length, steps.train_on, config.columns, config.skip_bad_rows]
    key = cache.key(steps.template.tokenizer, settings + [source.digest() for source in found])
    table, facts = cache.fetch(key, write)
    record = summary.counts(found, facts, len(table))
    name = found[0].name + f" and {len(found) - 1} more" * (len(found) > 1)
    if not record["read"]:
        raise InputError(f"{name} is empty: it has no rows.", "Check that this is the right file.")
    if not len(table) or (2 * len(table) < record["read"] and not config.allow_most_dropped):
        reasons = "".join(f"\n  {line}" for line in summary.dropped_lines(record))
        fix = "Raise --max_length" if "--max_length" in reasons else "Mend the rows"
        fix += ", or add --allow_most_dropped to go on with the rest." if len(table) else "."
        amount = f"Over half of the {rows(record['read'])}" if len(table) else "All rows"
        raise InputError(f"{amount} of {name} are dropped:{reasons}", fix)
    if vocabulary and facts["top_id"] >= vocabulary:
        token = steps.template.tokenizer.convert_ids_to_tokens(facts["top_id"])
        cause = f"The rows use the token {token} (id {facts['top_id']}), and the model has {vocabulary:,} embeddings."
        raise InputError(cause, "Use the model's own tokenizer and template, or resize its embeddings first.")
    return table, record


def _fingerprint(*tables: pa.Table) -> str:
    parts = (hashlib.sha256(table["digest"].to_numpy().tobytes()).digest() for table in tables)
    return hashlib.sha256(b"".join(parts)).hexdigest()


def _dataset(table: pa.Table, task: Task) -> Dataset:
    # Without a fingerprint of ours, `datasets` would hash the whole table.
    return Dataset(table.select([*ID_COLUMNS[task], "length", "line", "source"]), fingerprint=_fingerprint(table)[:32])


def _announce(config: DataConfig, record: Summary, why_max_length: str) -> None:
    if record["sample"]:
        console.say("data", "no --data is given, so this uses the bundled sample of model-written rows")
    for line in summary.source_lines(record):
        console.say("data", line)
    for line in summary.source_lines(record["eval_data"]) if record["eval_data"] else ():
        console.say("eval data", line)
    console.say("template", record["template"])
    if record["eval"]:
        held = f"{record['eval']:,} to evaluate on"
    else:
        held = "evaluation is off" if config.eval_fraction == 0 else "too few different prompts to hold any out"
    console.say("rows", f"{record['kept']:,} of {record['read']:,} kept; {record['train']:,} to train on, {held}")
    sizes = record["lengths"]
    limit = f"at most {record['max_length']:,} ({why_max_length})"
    console.say("lengths", f"median {sizes['median']:,} tokens, longest {sizes['max']:,}, {limit}")
    for warning in record["warnings"]:
        console.warn(warning)

"""From the flags to the rows that a trainer gets. Loads no weights."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from fa2_recipes.config.data import DataConfig, InMemory
from fa2_recipes.config.episode_flags import EpisodeFlags
from fa2_recipes.config.model import check_again
from fa2_recipes.config.objective import Rows
from fa2_recipes.data import kept_rows, mixing, questions, split, summary
from fa2_recipes.data.build import NeedsImageTemplate
from fa2_recipes.data.images import picture
from fa2_recipes.data.layouts.columns import Columns
from fa2_recipes.data.prepared import Prepared
from fa2_recipes.data.readers import sources
from fa2_recipes.data.readers.sources import Source, Split
from fa2_recipes.data.shapes import SHAPES
from fa2_recipes.data.shapes.shape import Flags, Shape
from fa2_recipes.data.shapes.tasks import SEEDS, Tasks
from fa2_recipes.data.summary import rows
from fa2_recipes.data.table import all_prompts, last_prompts
from fa2_recipes.data.tokens import special, tokenizer, variables
from fa2_recipes.errors import InputError, require
from fa2_recipes.lookup import hub, remote_code
from fa2_recipes.stored import records, resuming
from fa2_recipes.terminal import console

TRAINED_PROMPTS = "trained_prompts.npy"
_NO_LIMIT = 2**31 - 1
_SAMPLES = Path(__file__).parent / "samples"


def prepare(config: DataConfig, task: Rows) -> Prepared:
    """Reads, checks, renders and tokenizes the rows that `config` names, and prints what it found.

    `task` is "sft" for chats and raw text, "dpo" for pairs, "kto" for labelled answers or pairs, "grpo" for prompts:

        rows = prepare(DataConfig(model="Qwen/Qwen2.5-3B-Instruct", data="chats.jsonl"), "sft")
    """
    check_again(config)
    if task not in SHAPES:
        raise InputError(f"The task {task!r} is unknown.", f"Give one of: {', '.join(SHAPES)}.")
    if config.train_on != "answers" and not SHAPES[task].takes_train_on:
        raise InputError("--train_on is for SFT: other rows are always scored on their last answer.", "Leave it out.")
    if config.max_prompt_length and SHAPES[task].ids[0] != "prompt_ids":
        raise InputError("--max_prompt_length is not for SFT, where a row may have many prompts.", "Use --max_length.")
    # A mistyped role is refused before anything is fetched.
    columns = Columns(SHAPES[task].wanted, config.columns, config.good_if, ignored=config.ignored_columns)
    if config.image_root and not Path(config.image_root).is_dir():
        raise InputError(f"--image_root {config.image_root} is not a folder.", "Name the folder of the images.")
    is_given = isinstance(config, EpisodeFlags) and bool(config.environment)
    config.has_environment = task == Tasks.task and (config.has_environment or is_given)
    train_sources, eval_sources = _sources(config, task, columns.reads_split)
    resuming.keep_flags(config, hub.base_name(config), task)
    remote_code.announce(config)
    for has_images in dict.fromkeys((config.has_images, True)):
        with suppress(NeedsImageTemplate), resuming.naming_earlier_run(config, hub.base_name(config)):
            return _prepared(config, task, train_sources, eval_sources, has_images)
    fix = "Give --chat_template the name of an instruct model of the same family."
    raise InputError("The rows hold images, and the chat template cannot write one.", fix)


def _prepared(
    config: DataConfig, task: Rows, train_sources: list[Source], eval_sources: list[Source], has_images: bool
) -> Prepared:
    """Does the work of `prepare`. Without `has_images`, it raises NeedsImageTemplate at an image that needs one."""
    config.has_images = has_images
    architecture = hub.model_config(config)
    loaded, origin = tokenizer.load(config, architecture)
    max_length, limit = _max_length(config, architecture.get_text_config())
    shape = (Tasks if config.has_environment else SHAPES[task]).of(config, loaded, architecture, max_length)
    columns = Columns(shape.wanted, config.columns, config.good_if, shape.reads_images, config.ignored_columns)
    vocabulary = special.vocabulary_size(loaded, architecture)

    kept, record, galleries = kept_rows.read(config, train_sources, shape, columns, vocabulary, held_out=False)
    warnings = summary.warnings(record, max_length)
    if eval_sources:
        given, eval_record, more = kept_rows.read(config, eval_sources, shape, columns, vocabulary, held_out=True)
        galleries += more
        at = given.column_names.index("source")
        given = given.set_column(at, "source", pa.array(given["source"].to_numpy() + len(train_sources)))
        repeats = np.isin(last_prompts(given), all_prompts(kept)) | split.shows_only(given, split.images(kept))
        train, held, overlap = kept, split.select(given, ~repeats), int(repeats.sum())
        warnings += summary.warnings(eval_record, max_length)
        if overlap:
            warnings.append(
                f"Overlap: the prompts{' or images' * bool(record['images'])} of {overlap:,} of the {rows(len(given))} "
                "for evaluation are also in the training data, so those rows are left out of the evaluation"
            )
    else:
        before = stored_prompts(records.run_folder(str(config.adapter or config.model)))
        known = np.isin(last_prompts(kept), np.zeros(0, np.uint64) if before is None else before)
        mask = split.held_out(split.groups(kept), config.eval_fraction, config.seed, known)
        train, held, eval_record, overlap = split.select(kept, ~mask), split.select(kept, mask), None, 0
    every = record["sources"] + (eval_record["sources"] if eval_record else [])
    if config.encoding and not any(source["is_text"] for source in every):
        raise InputError("--encoding is for text files, and none is read.", "Leave it out.")
    parts = [part["images"] for part in (record, eval_record) if part and part["images"]]
    image_files = [name for part in parts for name in part.pop("files")]
    _check_images(config, bool(parts))
    order, mix = mixing.mix(train, train_sources, config) if config.data_weights else (None, None)
    taken = slice(None) if order is None else order
    chats = any(not title.startswith("raw text") for source in record["sources"] for title in source["layouts"])
    if config.system_prompt and not chats:
        raise InputError("--system_prompt is for chats, and the rows are raw text.", "Leave it out.")
    own, own_warnings = shape.describe(_flags(kept, shape), _flags(train, shape, taken), _flags(held, shape))
    # The rows are rendered by now. The saved template gets the variables that most of them had.
    usual = variables.usual(record["variables"], record["kept"], config.chat_template_kwargs)
    variables.set_defaults(loaded, variables.parse(usual))
    origin += f"; saved with {' '.join(usual)}, as most rows are trained so" * bool(usual)
    stops = shape.template.stop_token_ids()

    record |= {
        "task": task,
        "template_defaults": usual,
        "end_token_ids": stops if chats else [loaded.eos_token_id],
        "sample": not (config.data or config.has_environment),
        **({"has_environment": True} if config.has_environment else {}),
        **({"tool_schemas": config.tool_schemas} if config.tool_schemas else {}),
        "template": origin if chats else "not used, as the rows are raw text",
        "max_length": max_length,
        "train": len(train if order is None else order),
        "mix": mix,
        "eval": len(held),
        "eval_data": eval_record,
        "overlap": overlap,
        "tokens": int(train["length"].to_numpy()[taken].sum()),
        "trained_tokens": int(train["trained"].to_numpy()[taken].sum()),
        "lengths": summary.lengths(kept),
        "chosen_longer": None,
        "margins": _fingerprint(train["margin"].fill_null(0).to_numpy()) if _has_margins(train) else None,
        "warnings": warnings + own_warnings,
        **own,
    }
    summary.announce(record, limit, is_evaluation_off=config.eval_fraction == 0)
    whole = pa.concat_tables([kept, held]) if eval_sources else kept
    units = [source["unit"] for source in every]
    return Prepared(
        tokenizer=loaded,
        train=_dataset(train, shape, order),
        eval=_dataset(held, shape) if len(held) else None,
        kept=_dataset(kept, shape),
        summary=record,
        fingerprint=_fingerprint(train["digest"].to_numpy()[taken], held["digest"].to_numpy()),
        stop_token_ids=stops,
        trained_prompts=all_prompts(train),
        text=questions.Questions(
            train_sources + eval_sources, galleries, columns, shape, whole, units, config.system_prompt
        ),
        sources=train_sources + eval_sources,
        image_files=image_files,
    )


def _check_images(config: DataConfig, has_images: bool) -> None:
    """Refuses what does not fit the rows, and tells `config` whether they hold images."""
    for flag in () if has_images or config.has_images else ("image_root", "max_pixels"):
        fix = "Leave it out, or name the column of the images with --columns image=COLUMN."
        require(getattr(config, flag) is None, f"--{flag} is for images, and the rows hold none.", fix)
    if has_images and (objective := getattr(config, "recipe_objective", None)) and not objective.head.writes_text:
        fix = "Train the pairs with dpo. If the text stands without the images, give --columns image=none."
        raise InputError("The rows hold images, and a reward model reads only text.", fix)
    config.has_images = has_images


def _sources(config: DataConfig, task: Rows, by_column: bool) -> tuple[list[Source], list[Source]]:
    """The sources to train on, and those to evaluate on."""
    names = config.data or (InMemory.of(SEEDS) if config.has_environment else str(_SAMPLES / f"{task}.jsonl"),)
    wanted = Split(config.dataset_split, mixed=len(names) > 1, by_column=by_column, evaluated=config.eval_split)
    train = sources.find(names, config.dataset_config, wanted, config.encoding)
    if not config.data:
        train = [
            Source(
                "the seeds" if config.has_environment else f"the bundled {task}.jsonl", train[0].content, train[0].split
            )
        ]
    held: list[Source] = []
    if config.eval_fraction != 0 and (config.eval_data or config.eval_split):
        wanted = Split(config.eval_split, held_out=True, mixed=len(config.eval_data) > 1, by_column=by_column)
        held = sources.find(config.eval_data or names, config.dataset_config, wanted, config.encoding)
    if config.dataset_config and not any(isinstance(source.content, Dataset) for source in train + held):
        raise InputError("--dataset_config is for a Hub data set, and none is named.", "Leave it out.")
    return train, held


def stored_prompts(folder: Path) -> np.ndarray | None:
    """The hashes of the prompts that the run in `folder` has trained on, or None if it has not stored them."""
    try:
        return np.load(folder / TRAINED_PROMPTS)
    except (OSError, ValueError, EOFError):
        return None


def _max_length(config: DataConfig, architecture: Any) -> tuple[int, str]:
    """The most tokens in a row, and that limit in words."""
    limit = getattr(architecture, "max_position_embeddings", None)
    limit = limit if isinstance(limit, int) and limit > 0 else None
    if config.borrows_max_length and limit and (config.max_length or 0) > limit:
        console.say("from TRL", f"--max_length {limit} for the file's {config.max_length}, as --model has no more room")
        config.max_length = limit
    if config.max_length is None:
        return (limit, f"at most {limit:,} (the model's limit)") if limit else (_NO_LIMIT, "no limit")
    if limit and config.max_length > limit:
        cause = f"--max_length is {config.max_length:,}, and the model has {limit:,} positions."
        raise InputError(cause, f"Give at most {limit}, or leave it out.")
    return config.max_length, f"at most {config.max_length:,} (--max_length)"


def _flags(table: pa.Table, shape: Shape[Any], taken: slice | np.ndarray = slice(None)) -> Flags:
    return {name: table[name].to_numpy()[taken] for name in (*shape.switches, *shape.noted)}


def _fingerprint(*digests: np.ndarray) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part.tobytes()).digest() for part in digests)).hexdigest()


def _has_margins(table: pa.Table) -> bool:
    return table["margin"].null_count < len(table)


def _dataset(table: pa.Table, shape: Shape[Any], order: np.ndarray | None = None) -> Dataset:
    """The columns for training, with the rows in `order` if that is given."""
    # Without a fingerprint of ours, `datasets` would hash the whole table.
    digests = table["digest"].to_numpy()
    margins = table["margin"].fill_null(0) if _has_margins(table) else None
    pictures = [picture.COLUMN] * (table[picture.COLUMN].null_count < len(table))
    table = table.select([*shape.ids, *shape.switches, *pictures, "length", "line", "source", "record"])
    if margins is not None:
        table, digests = table.append_column("margin", margins), digests ^ margins.to_numpy().view(np.uint64)
    if shape.train_on == "turns":
        table = table.append_column("chat", pa.array((table["source"].to_numpy() << 40) + table["record"].to_numpy()))
    dataset = Dataset(table, fingerprint=_fingerprint(digests)[:32])
    return dataset if order is None else dataset.select(order, new_fingerprint=_fingerprint(digests, order)[:32])

"""Finds the files and data sets that --data names."""

import glob
import hashlib
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
from huggingface_hub import constants

from fa2_recipes.config.data import InMemory
from fa2_recipes.data import cache_folder
from fa2_recipes.data.readers import listings, split_column
from fa2_recipes.errors import InputError, did_you_mean, first_line, refusing
from fa2_recipes.lookup import hub_errors

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".txt")
_NOT_DATA = re.compile(r"[._~].*|(readme|licen[cs]e|notice|requirements|dataset_infos?)(\..*)?", re.IGNORECASE)
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|training|test|validation|valid|val|dev|eval)(?![a-z])")
_TRAINING = ("train", "training")
_HELD_OUT = ("validation", "valid", "val", "dev", "eval", "test")


@dataclass(frozen=True)
class Split:
    """The split that is wanted from sources that have several."""

    name: str | None = None
    held_out: bool = False
    mixed: bool = False
    """Several sources are named, and some may have no splits."""
    by_column: bool = False
    """Whether a column named `split` gives each row's split."""
    evaluated: str | None = None
    """The name in --eval_split. Rows of that split do not train."""
    is_part: bool = False
    """Other sources are read with this one, so it may have none of the wanted rows."""

    @property
    def required(self) -> bool:
        return self.name not in (None, "train") and not self.mixed

    @property
    def flag(self) -> str:
        return "--eval_split" if self.held_out else "--dataset_split"

    def choose(self, source: str, names: Collection[str]) -> str:
        usual = _HELD_OUT if self.held_out else _TRAINING
        for name in [self.name] if self.name else usual:
            if name in names:
                return name
        if len(names) == 1 and not self.name:
            return next(iter(names))
        listed = ", ".join(name[:40] for name in islice(names, 20)) + ", ..." * (len(names) > 20)
        cause = f"{source} has no split named {self.name or usual[0]}. It has: {listed}."
        raise InputError(cause, f"Name one with {self.flag}.")

    def within(self, chosen: str) -> "Split":
        """What is wanted of the rows in the `chosen` file or split. Only a training split is divided further."""
        return replace(self, name=None) if chosen in _TRAINING and not self.held_out else Split()

    def among(self, source: str, names: set[str]) -> set[str]:
        """Picks the wanted splits from the `names` in a source's `split` column. "" stands for rows without one."""
        if self.required and not any(names):
            raise InputError(f"{source} has no splits, so none named {self.name}.", f"Leave {self.flag} out.")
        if not (self.by_column and any(names)):
            return names
        if self.name and (self.name.lower() in names or (self.is_part and self.name != "train")):
            return {self.name.lower()}
        if self.required:
            return {self.choose(source, sorted(names - {""}))}
        held = [name for name in (*_HELD_OUT, self.evaluated and self.evaluated.lower()) if name and name in names]
        if self.held_out:
            return set(held[:1]) or names
        # If the only source has nothing but held-out rows, the user has chosen to train on them.
        return names.difference(held) or (set() if self.is_part else names)


@dataclass(frozen=True)
class Source:
    name: str
    content: Any
    """A Path, a Dataset, a DataFrame or a list of rows."""
    split: Split = Split()
    encoding: str | None = None
    group: int = 0
    """Which of the names after --data it comes from."""
    on_hub: bool = False
    folder: tuple[Path, ...] = ()
    """Where a data set that is no single file lies."""

    @property
    def folders(self) -> tuple[Path, ...]:
        """Where its images may lie. Paths start from the first. Rows that were given in Python have no such limit."""
        # In a copy of a Hub repository, every file is a link into one other folder.
        return (self.content.parent, self.content.resolve().parent) if isinstance(self.content, Path) else self.folder

    @property
    def suffix(self) -> str:
        return _suffix(self.content) if isinstance(self.content, Path) else ""


def find(names: Sequence[str], configuration: str | None, split: Split, encoding: str | None) -> list[Source]:
    """The sources behind `names`, in order. A file that is named twice is read once."""
    found: dict[object, Source] = {}
    for group, name in enumerate(names):
        with refusing(f"Cannot read {name}", "Check the path and its permissions."):
            for source in _expand(name, configuration, split):
                key = source.content.resolve() if isinstance(source.content, Path) else source.name
                source = replace(source, encoding=encoding, group=group)
                found.setdefault(group if isinstance(name, InMemory) else key, source)
    return [replace(one, split=replace(one.split, is_part=len(found) > 1)) for one in found.values()]


def _expand(name: str, configuration: str | None, split: Split) -> list[Source]:
    if isinstance(name, InMemory):
        return [_one_split(str(name), name.rows, split)]
    if re.fullmatch(r"<.+>", name):
        raise InputError(f"The rows {name} were given in Python, and no file holds them.", "Name a file with --data.")
    if not name.strip():
        raise InputError("The name of a data source is empty.", "Name a file, a folder, a glob or a Hub data set.")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if path.is_file():
        return [Source(name, path, split)]
    if path.is_dir():
        if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
            return [replace(_saved(name, path, split), folder=(path,))]
        if configuration:
            return [replace(_configured(path, configuration, split), folder=(path,))]
        return _folder(name, path, split)
    if path.exists():
        raise InputError(f"{name} is a pipe or a device, and data is read more than once.", "Save it to a file.")
    if set(name) & set("*?["):
        matches = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207 (Path.glob takes no absolute pattern)
        if not matches:
            raise InputError(f"No file matches {name}.", f"Check the pattern. It is matched from {Path.cwd()}.")
        matches = [match for match in matches if Path(match).is_file()] or matches
        return [source for match in matches for source in _expand(match, configuration, split)]
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and _suffix(path) not in SUFFIXES:
        repository = Path(constants.HF_HUB_CACHE, f"datasets--{name.replace('/', '--')}")
        folders = repository, Path(datasets.config.DOWNLOADED_DATASETS_PATH)
        return [replace(_loaded(name, configuration, split), on_hub=True, folder=folders)]
    beside = [str(other) for other in path.parent.iterdir()] if path.parent.is_dir() else []
    fix = did_you_mean(str(path), beside) or f"Check the path from {Path.cwd()}. A Hub data set is written OWNER/NAME."
    raise InputError(f"{name} does not exist.", fix)


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in (".gz", ".bz2", ".xz") else path).suffix.lower()


def _folder(name: str, folder: Path, split: Split) -> list[Source]:
    """A folder's data files. Where their names tell training from test rows, only the wanted ones."""
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if _suffix(path) in SUFFIXES
        and path.is_file()
        and not any(_NOT_DATA.fullmatch(part) for part in path.relative_to(folder).parts)
    ]
    # Beside images, other files are often annotations in a format of their own.
    files = [path for path in files if listings.is_listing(path) and listings.names_media(path)] or files
    if not files:
        raise InputError(f"The folder {name} holds no data files.", f"These are read: {' '.join(SUFFIXES)}.")
    labels = {path: str(path.relative_to(folder)).lower() for path in files}
    word = re.compile(rf"(?<![a-z]){re.escape(str(split.name).lower())}(?![a-z])")
    if split.name and (named := [path for path in files if word.search(labels[path])]):
        files, split = named, split.within(split.name)
    elif not split.required:
        splits = {path: found[1] if (found := _SPLIT_WORD.search(labels[path])) else "" for path in files}
        if len(names := sorted(set(splits.values()))) > 1 and set(names) & set(_HELD_OUT):
            if "" in names:
                test = next(path for path in files if splits[path] in _HELD_OUT)
                cause = f"{test} looks held out, and other files in {name} do not say which split they are."
                raise InputError(cause, "Name the files themselves, or give a glob.")
            wanted = split.choose(name, names)
            files, split = [path for path in files if splits[path] == wanted], split.within(wanted)
    elif len(files) > 1 and any(map(_SPLIT_WORD.search, labels.values())):
        raise InputError(f"No file in {name} has {split.name} in its name.", f"Check {split.flag}.")
    return [Source(str(path), path, split) for path in files]


def _saved(name: str, folder: Path, split: Split) -> Source:
    try:
        saved = datasets.load_from_disk(str(folder), keep_in_memory=False)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"Cannot load {name}: {first_line(error)}", "Save it again with save_to_disk.") from error
    return _one_split(name, saved, split)


def _one_split(name: str, rows: Any, split: Split, configuration: str | None = None) -> Source:
    if not isinstance(rows, datasets.DatasetDict):
        return Source(name, rows, split)
    # `datasets` calls the rows of a single file "train", so there only the column can name other splits.
    is_undivided = list(rows) == ["train"] and any(map(split_column.is_column, rows["train"].column_names))
    wanted = "train" if is_undivided else split.choose(name, list(rows))
    split = split if is_undivided else split.within(wanted)
    return Source(f"{name} ({', '.join(filter(None, [configuration, wanted]))})", rows[wanted], split)


def _configured(folder: Path, configuration: str, split: Split) -> Source:
    """A folder in the Hub's layout. `datasets` copies its rows, which are as private as our own copies."""
    entry = cache_folder.home() / hashlib.sha256(bytes(folder.resolve()) + b"%d" % os.getuid()).hexdigest()[:32]
    entry.mkdir(cache_folder.PRIVATE, parents=True, exist_ok=True)
    cache_folder.mark_used(entry)
    return _loaded(str(folder), configuration, split, str(entry))


def _loaded(name: str, configuration: str | None, split: Split, cache: str | None = None) -> Source:
    try:
        with hub_errors.explaining(name):
            splits = datasets.load_dataset(name, configuration, cache_dir=cache, keep_in_memory=False)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        detail = " ".join(str(error.__cause__ or error).split("\n")[:2])
        fix = "Check the name, --dataset_config and the network. For a private or gated one, run `hf auth login`."
        raise InputError(f"{name} is no file, and `datasets` cannot load it: {detail}", fix) from error
    return _one_split(name, splits, split, configuration)

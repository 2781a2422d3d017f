"""Keeps tokenized rows between runs. An entry is there whole or not at all."""

import hashlib
import json
import mmap
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any
from weakref import WeakSet

import datasets
import pyarrow as pa

from fa2_recipes.data import cache_folder
from fa2_recipes.data.cache_folder import home
from fa2_recipes.data.layouts import media
from fa2_recipes.data.readers import tables
from fa2_recipes.data.readers.reader import Reader
from fa2_recipes.data.readers.sources import Source
from fa2_recipes.data.rows import MAX_DEPTH
from fa2_recipes.data.tokens.added import named
from fa2_recipes.errors import refusing
from fa2_recipes.stored import records

Facts = dict[str, Any]
WATCHED = "watched.jsonl"
_MAPS: WeakSet[mmap.mmap] = WeakSet()


def digest(source: Source, used: Callable[[str], bool], every: bool) -> str:
    """A hash of everything that decides which rows come out of `source`. `used` and `every` are the Reader's."""
    content = source.content
    total = hashlib.sha256(f"{source.suffix} {source.split} {source.encoding}".encode())
    if isinstance(content, Path):
        with refusing(f"Cannot read {source.name}", "Check its permissions."), content.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    elif isinstance(content, datasets.Dataset) and content.format["type"] != "custom":
        # Its files would not do: a selection or a shuffle keeps them, and one in memory has none.
        total.update(repr(content.features).encode())
        columns = tables.wanted(content.features.arrow_schema, Reader(source, used, used).used, every)
        for batch in (
            content.select_columns(columns)
            .with_format("arrow")
            .iter(4 * tables.batch_size(content.features.arrow_schema))
        ):
            for part in batch.to_batches():
                total.update(part.serialize())
    else:
        for row in Reader(source, used, used, every):
            total.update(ascii(row._replace(value=_by_content(row.value))).encode())
    return total.hexdigest()


def _by_content(cell: Any, depth: int = 0) -> Any:
    """A cell with a hash in place of each image. Pillow prints only the address of one."""
    if isinstance(cell, dict) and depth < MAX_DEPTH:
        return {key: _by_content(item, depth + 1) for key, item in cell.items()}
    if isinstance(cell, list) and depth < MAX_DEPTH:
        return [_by_content(item, depth + 1) for item in cell]
    if media.is_pillow(cell):
        with suppress(OSError, ValueError):  # A broken one is reported with its row.
            return cell.mode, cell.size, _by_content(cell.tobytes()), cell.getpalette(), cell.info
    return hashlib.sha256(cell).digest() if isinstance(cell, bytes) else cell


def watch(listing: IO[bytes], path: Path) -> None:
    """Adds a file, which may be missing, to an entry's `WATCHED`. The entry is made again once that file changes."""
    listing.write(json.dumps([str(path), _state(str(path))]).encode() + b"\n")


def _state(path: str) -> list[int]:
    try:
        found = Path(path).stat()
    except OSError:
        return []
    return [found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]


def key(tokenizer: Any, settings: object) -> str:
    """A hash of the settings, the tokenizer with its template, the code that does the work, and the user."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    vocabulary = backend.to_str() if backend else sorted(tokenizer.get_vocab().items())
    about = [_code(), settings, type(tokenizer).__name__, tokenizer.chat_template, tokenizer.special_tokens_map]
    about += [named(tokenizer), os.getuid()]
    return hashlib.sha256(f"{about!r}{vocabulary}".encode(errors="surrogatepass")).hexdigest()[:32]


@cache
def _code() -> list[str]:
    """A hash of this package with its subfolders, and the versions of the tokenizing libraries."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    libraries = [version(name) for name in ("transformers", "tokenizers")]
    return [hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest(), *libraries]


def fetch(name: str, write: Callable[[Path], Facts], holds: Callable[[Facts], bool] = bool) -> tuple[pa.Table, Facts]:
    """The entry `name`, memory-mapped. If it is absent or damaged, one process calls `write` and the others wait.

    `holds` says whether the facts of an earlier entry are still true.
    """
    entry = home() / name
    if found := _load(entry, holds):
        cache_folder.mark_used(entry)
        return found
    fix = "Make room there, or set HF_DATASETS_CACHE to a folder that you can write to."
    with refusing(f"Cannot write the tokenized rows to {home()}", fix):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with cache_folder.lock(entry):
            found = _load(entry, holds) or _store(entry, write)
        cache_folder.trim()
    return found


def _load(entry: Path, holds: Callable[[Facts], bool]) -> tuple[pa.Table, Facts] | None:
    try:
        facts = json.loads((entry / "facts.json").read_bytes())
        if (entry / "rows.arrow").stat().st_size == facts["bytes"] and holds(facts):
            with (entry / WATCHED).open("rb") as listing:
                if all(_state(path) == state for path, state in map(json.loads, listing)):
                    return _mapped(entry), facts
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return None


def _mapped(entry: Path) -> pa.Table:
    with (entry / "rows.arrow").open("rb") as file:
        _MAPS.add(mapped := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return pa.ipc.open_stream(pa.py_buffer(mapped)).read_all()


def release_pages() -> None:
    """Takes the rows that have been read out of this process's memory. They stay mapped."""
    for mapped in list(_MAPS):
        mapped.madvise(mmap.MADV_DONTNEED)


def _store(entry: Path, write: Callable[[Path], Facts]) -> tuple[pa.Table, Facts]:
    partial = entry.with_suffix(".partial")
    for stale in (partial, entry):  # What a killed process left, and a damaged entry.
        shutil.rmtree(stale, ignore_errors=True)
    partial.mkdir(cache_folder.PRIVATE)
    try:
        for name in ("rows.arrow", "facts.json", WATCHED):
            (partial / name).touch(0o600)
        facts = write(partial / "rows.arrow")
        facts["bytes"] = (partial / "rows.arrow").stat().st_size
        (partial / "facts.json").write_text(json.dumps(facts))
        for path in partial.iterdir():
            records.flush(path)
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return _mapped(entry), facts

"""Finds the base model of a stored run by what it holds, wherever it lies now. Needs no torch."""

import functools
import hashlib
import os
import re
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from fa2_recipes.errors import InputError, refusing
from fa2_recipes.stored import records
from fa2_recipes.terminal import console

Record = dict[str, Any]


def recorded_base(
    folder: Path, record: Record, model: str | None = None, allow_changed: bool = False
) -> tuple[str, str | None]:
    """The name and the revision of the model that the run in `folder` began from.

    Args:
        folder: The run folder.
        record: Its run.json.
        model: The user's --model, which names a base that has moved.
        allow_changed: Only warn if the base is not the recorded one.

    Raises:
        InputError: The base is gone, has changed, or cannot be compared.
    """
    name = str(Path(model).expanduser()) if model else locate(folder, record)
    if Path(name).is_dir():
        name = str(Path(name).resolve())
    elif name.startswith(("/", ".")):
        raise InputError(f"There is no folder {name}.", "Check the path after --model.")
    if difference := compare(folder, record, name):
        refuse(difference, allow_changed)
    return name, commit(record) if name == record["base_model"] else None


def compare(folder: Path, record: Record, name: str) -> str:
    """A sentence on how the model `name` differs from the run's base, or "" if it is the same model."""
    recorded = record["base_model"]
    if is_same := matches(record, name):
        return ""
    if name == recorded:
        return f"The base model of {folder}, in {name}, has changed: the checksum of its files differs."
    finding = "cannot be compared with it" if is_same is None else "has changed or is another model"
    return f"{folder} was made for {recorded}, not for {name}, which {finding}."


def refuse(difference: str, allow_changed: bool, fix: str = "Name a copy of the original with --model. Or add") -> None:
    if not allow_changed:
        raise InputError(difference, f"{fix} --allow_changed_base to take this one.")
    console.warn(f"{difference} It is taken, as --allow_changed_base asks")


def matches(record: Record, name: str) -> bool | None:
    """Whether the model `name` has the recorded files. None if the record cannot tell."""
    if not Path(name).is_dir():
        return True if name == record["base_model"] else None
    if record.get("base_checksum"):
        return checksum(Path(name)) == record["base_checksum"]
    if commit(record):
        # A snapshot in the Hub's cache is named after its commit.
        return True if Path(name).resolve().name == commit(record) else None
    return sampled_checksum(Path(name)) == record["base_identity"] if record.get("base_identity") else None


def commit(record: Record) -> str | None:
    """The commit of a base on the Hub. None for a folder."""
    found = re.fullmatch("[0-9a-f]{40}", str(record.get("base_identity")))
    return found[0] if found and not Path(record["base_model"]).is_absolute() else None


def locate(folder: Path, record: Record) -> str:
    """The recorded base's name, or its place in a project that was moved or copied with the run in it."""
    recorded = Path(record["base_model"])
    if not recorded.is_absolute():
        return record["base_model"]
    tails = [Path(*recorded.parts[start:]) for start in range(1, len(recorded.parts))]
    # The name as it was typed may have been a link.
    tails += [Path(typed)] if (typed := record["config"].get("model")) else []
    homes = dict.fromkeys([*folder.absolute().parents, *folder.resolve().parents])
    found = (path.resolve() for path in (recorded, *(home / tail for home in homes for tail in tails)))
    others = (path for path in dict.fromkeys(found) if path != folder.resolve())
    places = [str(path) for path in others if os.path.isfile(path / "config.json")]  # noqa: PTH113 (never raises)
    if not places:
        fix = "Put it back, or name its new place with --model."
        raise InputError(f"The base model of {folder} was in {recorded}, which is gone.", fix)
    return next((place for place in places if len(places) == 1 or matches(record, place)), places[0])


def run_of(adapter: str) -> tuple[Path, Record] | None:
    """The folder and the record of the run that wrote an adapter, as its result or as a checkpoint."""
    folder = records.run_folder(adapter)
    with suppress(InputError):
        record = records.read_run(folder)
        if isinstance(record.get("base_model"), str):
            return folder, record
    return None


def checksum(model: Path) -> str:
    """A hash of every byte of a model folder's config and weights."""
    # Beside the files that transformers reads, a folder may hold the same weights in another form.
    weights = [path for path in model.glob("*.safetensors") if not path.name.startswith(("consolidated", "adapter_"))]
    files = [*model.glob("config.json"), *sorted(weights or model.glob("pytorch_model*.bin"))]
    with ThreadPoolExecutor(8) as pool:
        hashes = pool.map(lambda path: _hash(path, (stat := path.stat()).st_size, stat.st_ctime_ns), files)
        return xxhash.xxh3_128_hexdigest(b"".join(hashes))


def sampled_checksum(model: Path) -> str:
    """A checksum of a folder's config and of 16 pieces of each file of weights. Format 1 records only this."""
    crc = zlib.crc32(b"".join(path.read_bytes() for path in model.glob("config.json")))
    for weights in sorted([*model.glob("*.safetensors"), *model.glob("pytorch_model*.bin")]):
        with reading(weights) as file:
            for part in range(16):
                file.seek(weights.stat().st_size * part // 16)
                crc = zlib.crc32(file.read(2**16), crc)
    return f"{crc:08x}"


@functools.cache
def _hash(path: Path, _size: int, _changed_at: int) -> bytes:
    with reading(path) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).digest()  # type: ignore[call-overload]


@contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    """Opens a file of a model, and says what to do if it cannot be read."""
    fix = "Make the file readable, or name a copy of the model with --model."
    with refusing(f"Cannot read {path}", fix), path.open("rb") as file:
        yield file

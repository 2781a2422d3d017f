"""Reads and writes a run folder's run.json and metrics.jsonl, and lists its checkpoints. Needs no torch."""

import json
import math
import os
import platform
import re
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from fa2_recipes import __version__
from fa2_recipes.errors import InputError, first_line
from fa2_recipes.stored import migration

FORMAT_VERSION = migration.FORMAT_VERSION
RUN, METRICS, MANIFEST = "run.json", "metrics.jsonl", "manifest.json"
# The Hub's hash of each file that was uploaded from the run, by repository.
# Then the folder with the files for trying a failed upload again.
UPLOADS, RETRY = ".uploads.json", ".upload"
_SECTIONS = {"status": str, "task": str, "config": dict, "data": dict, "audit": list, "results": dict, "files": list}
_LIBRARIES = "torch transformers trl peft bitsandbytes accelerate datasets triton flash_attn deepspeed"


def versions() -> dict[str, str]:
    """Of what is installed. Read from the packages' records, which works also for one that cannot be imported."""
    found = {"fa2_recipes": __version__, "python": platform.python_version()}
    for name in _LIBRARIES.split():
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def read_run(folder: Path) -> dict[str, Any]:
    """The record of the run in `folder`, with all that today's format holds."""
    path = folder / RUN
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError) as error:
        cause = f"{folder} holds no {RUN}." if folder.is_dir() else f"There is no folder {folder}."
        raise InputError(cause, "Name the --output_dir of a training run.") from error
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}.", "Restore it from a copy.") from error
    version = record.get("format_version") if isinstance(record, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{folder} has format {version}, from a later release.", "Upgrade fa2_recipes.")
    if not isinstance(version, int) or not all(isinstance(record.get(key), kind) for key, kind in _SECTIONS.items()):
        raise InputError(f"{path} is not the record of a run.", "Name the --output_dir of a training run.")
    return migration.upgraded(record, lambda: read_metrics(folder))


def write_run(folder: Path, record: dict[str, Any]) -> None:
    """The record's `file_mode` is that of its data, and so of the other files that hold text of its rows."""
    text = json.dumps(_strict(record), indent=2, default=str) + "\n"
    write_whole(folder / RUN, text, record.get("file_mode", 0o666))


def read_optional(path: Path) -> dict[str, Any]:
    """The object in a JSON file that a run can do without. Empty if the file is absent or damaged."""
    try:
        return content if isinstance(content := json.loads(path.read_bytes()), dict) else {}
    except (OSError, ValueError):
        return {}


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return read_steps(folder / METRICS)


def read_steps(path: Path) -> list[dict[str, Any]]:
    """The whole lines of a JSON Lines file whose objects have a `step`. A killed run may have left half a line."""
    entries = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with suppress(ValueError):
            entries.append(json.loads(line))
    return [entry for entry in entries if isinstance(entry, dict) and isinstance(entry.get("step"), int)]


def append_step(path: Path, entry: dict[str, Any]) -> None:
    with path.open("a") as file:
        file.write(json.dumps(_strict(entry)) + "\n")


def rewind(path: Path, step: int | None) -> None:
    """Drops the lines after `step`, or all of them for None, because those steps will be run again."""
    kept = (entry for entry in read_steps(path) if step is not None and entry["step"] <= step)
    write_whole(path, "".join(json.dumps(entry) + "\n" for entry in kept))


def run_folder(name: str | Path) -> Path:
    """The real path of the folder `name`, or that of its run if it is a checkpoint."""
    folder = Path(os.path.realpath(os.path.expanduser(name)))  # noqa: PTH111 (Path's raises for an unknown user)
    return folder.parent if re.fullmatch(r"checkpoint-\d+", folder.name) else folder


def checkpoints(folder: Path) -> list[tuple[int, Path]]:
    """The steps and the folders of a run's checkpoints, newest first, whole or not."""
    named = ((re.fullmatch(r"checkpoint-(\d+)", path.name), path) for path in folder.iterdir())
    return sorted(((int(found[1]), path) for found, path in named if found), reverse=True)


def checkpoint_damage(checkpoint: Path) -> str | None:
    """What is wrong with a checkpoint's files, or None if all are as they were written."""
    try:
        expected = json.loads((checkpoint / MANIFEST).read_bytes())
        if not isinstance(expected, dict) or not expected:
            return f"{MANIFEST} is damaged"
        with ThreadPoolExecutor(8) as pool:
            found = dict(zip(expected, pool.map(checksum, map(checkpoint.joinpath, expected)), strict=True))
    except OSError as error:
        return f"{Path(error.filename or checkpoint).name} cannot be read"
    except ValueError:
        return f"{MANIFEST} is damaged"
    return next((f"{name} is not as it was written" for name in expected if found[name] != expected[name]), None)


def seal(path: Path) -> None:
    """Flushes a new file or folder. A file gets the mode that the umask allows, since safetensors makes it private."""
    umask = os.umask(0o077)
    os.umask(umask)
    # Some network drives have no modes.
    with suppress(PermissionError):
        if path.is_file():
            path.chmod(0o666 & ~umask)
    flush(path)


def write_whole(path: Path, text: str, mode: int = 0o666) -> None:
    """Writes `text` as `replacing` does."""
    with replacing(path, mode) as partial:
        partial.write_text(text, encoding="utf-8", errors="surrogateescape")


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yields the file to write. After a crash or on a full disk, `path` has its old content or all of the new one.

    It may hold text of a run's rows, so it is no more readable than `mode`, the old file, or the run.json beside it.
    """
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)
        partial.touch(mode & shared_mode(path, path.with_name(RUN)))
        yield partial
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def shared_mode(*paths: Path) -> int:
    """The widest mode that lets nobody read who cannot read all of `paths` that exist."""
    mode = 0o666
    for path in paths:
        with suppress(FileNotFoundError):
            mode &= path.stat().st_mode | 0o600
    return mode


def flush(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(path: Path) -> str:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            crc = zlib.crc32(block, crc)
    return f"{path.stat().st_size}:{crc:08x}"


def _strict(value: Any) -> Any:
    """JSON has no NaN, so what is not finite becomes null."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

"""Writes folders that appear whole or not at all, and checkpoints that can prove that they are whole."""

import errno
import itertools
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fa2_recipes.errors import GuardError, first_line
from fa2_recipes.stored import records
from fa2_recipes.system import processes

STAGING = ".staging"
_NO_ROOM = re.compile("No space left|quota exceeded|File too large|file write failed|unexpected pos|iostream error")


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Explains a failed write. Each library reports a full disk with an error of its own, some with a bare one."""
    try:
        yield
    except Exception as error:
        if not (isinstance(error, OSError) or _NO_ROOM.search(str(error))):
            raise
        full = getattr(error, "errno", None) in (None, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cause = f"Cannot write in {folder}: {'the disk is full' if full else first_line(error)}."
        fix = "Make room" if full else "Mend that"
        raise GuardError(cause, f"{fix}, then run the same command: it goes on from the last checkpoint.") from error


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """An empty folder for all processes to write in. It is removed afterwards, with whatever was not moved out."""
    path = folder / STAGING

    def clear() -> None:
        shutil.rmtree(path, ignore_errors=True)

    processes.on_first(clear)
    try:
        with writing(folder):
            path.mkdir(exist_ok=True)
            yield path
    finally:
        if processes.rank() == 0:
            clear()


@contextmanager
def staged_checkpoint(folder: Path, step: int, keep: int | None, spared: int | None) -> Iterator[Path]:
    """Yields the folder to write `checkpoint-STEP` in. Every process must enter.

    Once that is in place, all but the newest `keep` checkpoints are deleted, but never the one of step `spared`.
    As in transformers, a `keep` below 1 keeps all.
    """
    name = f"checkpoint-{step}"
    with staging(folder) as parent:
        yield parent
        processes.gather(None)
        files = sorted(path for path in (parent / name).rglob("*") if path.is_file())
        own = files[processes.rank() :: processes.count()]
        for path in own:
            records.seal(path)
        checksums = processes.gather({str(path.relative_to(parent / name)): records.checksum(path) for path in own})
        if processes.rank() == 0:
            _publish(parent / name, {file: value for some in checksums for file, value in some.items()}, folder)
            older = [(number, path) for number, path in records.checkpoints(folder) if number < step]
            for number, path in older[keep - 1 :] if keep and keep > 0 else ():
                if number != spared:
                    path.rename(parent / path.name)


def _publish(written: Path, checksums: dict[str, str], folder: Path) -> None:
    (written / records.MANIFEST).write_text(json.dumps(checksums))
    for path in (written / records.MANIFEST, written, folder / records.METRICS):
        records.flush(path)
    written.rename(folder / written.name)
    records.flush(folder)


def set_aside(checkpoint: Path) -> Path:
    """Renames a damaged checkpoint, so that no run reads or deletes it. Returns its new path."""
    names = (f"damaged-{checkpoint.name}" + (f"-{count}" if count > 1 else "") for count in itertools.count(1))
    return checkpoint.rename(next(path for path in map(checkpoint.with_name, names) if not path.exists()))

"""Writes folders that appear whole or not at all, and checkpoints that can prove that they are whole."""

import errno
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fa2_recipes import console, processes, records
from fa2_recipes.errors import GuardError, first_line

STAGING, MANIFEST = ".staging", "manifest.json"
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
def staged_checkpoint(folder: Path, keep: int | None, step: int) -> Iterator[Path]:
    """Yields the folder to write `checkpoint-STEP` in. Older checkpoints go only once this one is in place."""
    with staging(folder) as parent:
        yield parent
        processes.gather(None)
        if processes.rank() == 0:
            _publish(parent / f"checkpoint-{step}", folder)
            older = [path for number, path in checkpoints(folder) if number < step]
            for path in older[keep - 1 :] if keep else ():
                path.rename(parent / path.name)


def _publish(written: Path, folder: Path) -> None:
    files = sorted(path for path in written.rglob("*") if path.is_file())
    (written / MANIFEST).write_text(
        json.dumps({str(path.relative_to(written)): records.checksum(path) for path in files})
    )
    for path in (*files, written / MANIFEST, written, folder / records.METRICS):
        records.flush(path)
    target = folder / written.name
    if target.exists():
        target.rename(written.with_name("damaged"))
    written.rename(target)
    records.flush(folder)


def checkpoints(folder: Path) -> list[tuple[int, Path]]:
    """Steps and folders, newest first, whole or not."""
    named = ((re.fullmatch(r"checkpoint-(\d+)", path.name), path) for path in folder.iterdir())
    return sorted(((int(found[1]), path) for found, path in named if found), reverse=True)


def latest_checkpoint(folder: Path) -> tuple[int, Path] | None:
    for step, path in checkpoints(folder):
        if (damage := _damage(path)) is None:
            return step, path
        console.warn(f"{path} is ignored: {damage}")
    return None


def _damage(checkpoint: Path) -> str | None:
    try:
        for name, expected in json.loads((checkpoint / MANIFEST).read_bytes()).items():
            if records.checksum(checkpoint / name) != expected:
                return f"{name} is not as it was written"
    except OSError as error:
        return f"{Path(error.filename).name} cannot be read"
    except ValueError:
        return f"{MANIFEST} is damaged"
    return None

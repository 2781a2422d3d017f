"""The folder of the cache: where it is, and what is removed to keep it small. Only its owner can open an entry."""

import fcntl
import os
import shutil
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import datasets
from filelock import FileLock

PRIVATE = 0o700
MOST_BYTES, MOST_ENTRIES, MOST_DAYS = 10 * 2**30, 32, 30
# One run has two entries, for --data and for --eval_data.
_ALWAYS_KEPT = 2


def home() -> Path:
    """Beside the cache of `datasets`. The variables are read now, since that library reads them only at import."""
    hub_home = os.environ.get("HF_HOME")
    root = os.environ.get("HF_DATASETS_CACHE") or (hub_home and Path(hub_home) / "datasets")
    return Path(root or datasets.config.HF_DATASETS_CACHE).expanduser() / "fa2_recipes"


def lock(entry: Path, timeout: float = -1) -> FileLock:
    """Held while `entry`, or the partial folder beside it, is written or removed."""
    return FileLock(entry.with_suffix(".lock"), timeout=timeout)


def mark_used(entry: Path) -> None:
    with suppress(OSError):  # A cache that can only be read is still of use.
        os.utime(entry)


def image_store(digest: str) -> Path:
    """The folder for the images inside the data that has this digest. It is not trimmed while this process lives."""
    folder = home() / f"{digest[:32]}-{os.getuid()}-images"
    folder.mkdir(PRIVATE, parents=True, exist_ok=True)
    _hold(folder, folder.stat().st_ino)
    return folder


@cache
def _hold(folder: Path, inode: int) -> None:
    mark_used(folder)
    with suppress(OSError):  # Some network file systems have no such locks.
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)


def _is_held(folder: Path) -> bool:
    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(handle)
    return False


def trim() -> None:
    """Removes this user's entries that were used longest ago, until the rest is within the limits.

    A run that has mapped an entry's file keeps its rows. Entries that an earlier release left open become private.
    """
    entries = []
    for entry in home().iterdir():
        with suppress(OSError):  # Another process is trimming too.
            if entry.is_dir() and (found := entry.stat()).st_uid == os.getuid():
                entries.append((found.st_mtime, sum(file.stat().st_size for file in entry.rglob("*")), entry))
                entry.chmod(PRIVATE)
    total = 0
    for count, (used, size, entry) in enumerate(sorted(entries, reverse=True), 1):
        total += size
        is_over = total > MOST_BYTES or count > MOST_ENTRIES or time.time() - used > MOST_DAYS * 86400
        if entry.suffix == ".partial" or (is_over and count > _ALWAYS_KEPT):
            with suppress(OSError), lock(entry, timeout=0):  # Its Timeout is an OSError: the entry is being written.
                if not _is_held(entry):
                    shutil.rmtree(entry)
                entry.with_suffix(".lock").unlink()

"""A new folder that appears whole or not at all, and never in place of anything. Needs no torch."""

import os
import shutil
import signal
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from fa2_recipes.errors import GuardError, Stopped, first_line, refusing, require
from fa2_recipes.stored import records
from fa2_recipes.terminal import console

_LOCK = ".lock"
_ELSEWHERE = "Give another --output_dir."


@contextmanager
def new_folder(name: str) -> Iterator[Path]:
    """Yields a hidden folder beside `name`, and renames it if the block succeeds. `name` may be an empty folder."""
    target = Path(os.path.realpath(Path(name).expanduser()))
    hidden = target.parent / f".{target.name}.partial-{uuid.uuid4().hex[:8]}"
    staging, lock = hidden / "files", FileLock(hidden / _LOCK)
    with refusing(f"Cannot write in {target.parent}", _ELSEWHERE):
        _remove_abandoned(target.parent)
        is_free = not os.path.lexists(target) or (target.is_dir() and not any(target.iterdir()))
        require(is_free, f"{name} exists, and is not an empty folder.", f"{_ELSEWHERE} Nothing is ever replaced.")
        is_fixed = target.is_mount() or target == Path.cwd()
        require(not is_fixed, f"{name} is the working folder or a mount point.", "Name a new folder inside it.")
        hidden.mkdir(parents=True)
        lock.acquire()
        staging.mkdir()
    try:
        with _stopping_on_signals():
            yield staging
            for path in staging.iterdir():
                records.seal(path)
            # This fails if the target has been filled in the meantime.
            staging.rename(target)
            records.flush(target.parent)
    except (OSError, SafetensorError) as error:
        cause = f"Cannot write {name}: {getattr(error, 'strerror', None) or first_line(error)}."
        raise GuardError(cause, "Make room, or give another --output_dir. Nothing was left behind.") from error
    finally:
        lock.release()
        shutil.rmtree(hidden, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    """Removes the hidden folders of commands that were killed. One that is still at work holds its folder's lock."""
    for path in parent.glob(".*.partial-" + 8 * "[0-9a-f]"):
        with suppress(Timeout, OSError):
            # A command makes its folder, then takes the lock, and only then puts anything else in it.
            if not path.is_symlink() and any(inside.name != _LOCK for inside in path.iterdir()):
                with FileLock(path / _LOCK, timeout=0):
                    pass
                shutil.rmtree(path)
                console.say("clean-up", f"removed {path}, which a killed command had left")


@contextmanager
def _stopping_on_signals() -> Iterator[None]:
    """Left alone, SIGTERM or SIGHUP would end the process before it clears its gigabytes away."""

    def stop(number: int, _frame: object) -> None:
        raise Stopped("stopped before the end. Nothing was left behind.", 128 + number)

    is_main = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            # One that is ignored, as under nohup, stays so.
            if is_main and signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, stop))
        yield

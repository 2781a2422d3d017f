"""The process that imports users' files and runs their functions. `worker.py` starts it and talks to it."""

import dataclasses
import functools
import hashlib
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import util
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType

from fa2_recipes.rollouts import calls
from fa2_recipes.terminal import console


@dataclasses.dataclass(frozen=True)
class Target:
    """A function in a file."""

    file: Path
    name: str
    version: str
    """The file's checksum. Each version is imported once, so its functions share the module's state."""


@dataclasses.dataclass
class Description:
    """What importing a file has shown."""

    error: str = ""
    functions: list[str] = dataclasses.field(default_factory=list)
    parameters: calls.Parameters | None = None
    """None if the file lacks the function."""
    files: list[Path] = dataclasses.field(default_factory=list)
    """The file, and the neighbours that it imports."""


def serve(descriptor: int) -> None:
    """Answers each request with `(True, result)`, after any number of `(False, the calls under way)`."""
    os.set_inheritable(descriptor, False)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    with Connection(descriptor) as run, console.surviving("stdout", "stderr"), suppress(EOFError, ConnectionError):
        while True:
            request = run.recv()
            if isinstance(request, Target):
                run.send((True, _described(request)))
            else:
                asked, seed = request
                run.send((True, _called(asked, seed, lambda places: run.send((False, places)))))


def _end_with(parent: int) -> None:
    """Leaves no process behind if the run is killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


def _described(target: Target) -> Description:
    try:
        module = _imported(target.file, target.version)
        functions = {name: value for name, value in vars(module).items() if callable(value)}
        parameters = calls.Parameters.of(functions[target.name]) if target.name in functions else None
    except BaseException as error:  # noqa: BLE001 (the user's code may raise anything)
        return Description(calls.told(error, target.file))
    folder, files = target.file.parent, [target.file]
    for name, other in list(sys.modules.items()):
        stem, file = folder.joinpath(*name.split(".")), getattr(other, "__dict__", {}).get("__file__")
        if file in (f"{stem}.py", str(stem / "__init__.py")) and not name.startswith("fa2_recipes"):
            files.append(Path(file))
    return Description("", list(functions), parameters, files)


def _called(asked: Sequence[tuple[Target, bytes]], seed: int | None, busy: calls.Busy) -> list[calls.CallOutcome]:
    # Each function gets its own copy of the keywords.
    made = [
        calls.FunctionCall(getattr(_imported(one.file, one.version), one.name), pickle.loads(keywords), one.file)
        for one, keywords in asked
    ]
    return calls.run(made, seed, busy)


@functools.cache
def _imported(file: Path, version: str) -> ModuleType:
    """As for a script, the file's folder comes first on the path and stays there."""
    sys.path.insert(0, str(file.parent))
    # Under its own name if that is free, since a process that `multiprocessing` spawns imports it by name.
    is_free = file.stem.isidentifier() and file.stem not in {*sys.modules, *sys.stdlib_module_names}
    name = file.stem if is_free else f"_function_{hashlib.sha256(bytes(file) + version.encode()).hexdigest()[:12]}"
    spec = util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

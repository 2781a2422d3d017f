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
from multiprocessing.reduction import recv_handle
from pathlib import Path
from types import ModuleType
from typing import Any

from fa2_recipes.errors import InputError
from fa2_recipes.rollouts import calls, hosting
from fa2_recipes.rollouts.toolbox import Toolbox
from fa2_recipes.terminal import console

_set_aside: dict[Path, dict[str, ModuleType]] = {}
"""For the folder of each imported file: its modules whose names another folder is using. The last is in use."""
_hosts: set[hosting.Host] = set()
_SECONDS_BETWEEN_SIGNS = 0.5


@dataclasses.dataclass(frozen=True)
class Target:
    """A function, or an environment, in a file."""

    file: Path
    name: str
    version: str
    """The file's checksum. Each version is imported once, so its functions share the module's state."""


@dataclasses.dataclass(frozen=True)
class Files:
    """The tools and the environment of some episodes."""

    tools: tuple[Target, ...]
    environment: Target | None

    def toolbox(self) -> Toolbox:
        return Toolbox([resolved(one) for one in self.tools], self.environment and resolved(self.environment))


@dataclasses.dataclass
class Description:
    """What importing a file has shown."""

    error: str = ""
    functions: list[str] = dataclasses.field(default_factory=list)
    parameters: calls.Parameters | None = None
    """None if the file lacks the function."""
    files: list[Path] = dataclasses.field(default_factory=list)
    """The file, and the neighbours that it imports."""
    dicts: list[str] = dataclasses.field(default_factory=list)
    """The names of its dicts, one of which may hold several environments."""


def serve(descriptor: int) -> None:
    """Answers each request with `(True, result)`, after any number of `(False, the calls under way)`."""
    os.set_inheritable(descriptor, False)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    with Connection(descriptor) as run, console.surviving("stdout", "stderr"), suppress(EOFError, ConnectionError):
        while True:
            request = run.recv()
            if isinstance(request, Target):
                run.send((True, described(request)))
            elif isinstance(request, Files):
                run.send((True, _offers(request)))
            elif isinstance(request[0], Files):
                _begin_hosting(Connection(recv_handle(run)), *request)
            else:
                asked, seed = request
                run.send((True, _called(asked, seed, lambda places: run.send((False, places)))))


def _offers(files: Files) -> Any:
    try:
        return files.toolbox().offers()
    except InputError as error:
        return error


def _begin_hosting(link: Connection, files: Files, bounds: hosting.Bounds) -> None:
    """Episodes have a connection and a thread of their own, so they are closed even while a reward hangs."""
    sending = threading.Lock()

    def send(message: Any) -> None:
        with sending, suppress(OSError):
            link.send(message)

    def serve_orders() -> None:
        with suppress(EOFError, ConnectionError):
            send(None)
            while orders := link.recv():
                for order in orders:
                    host.take(order)
        send(host.close())
        _hosts.discard(host)
        with sending:
            link.close()

    def show_life() -> None:
        while not link.closed:
            time.sleep(_SECONDS_BETWEEN_SIGNS)
            send(None)

    _hosts.add(host := hosting.Host(files.toolbox(), bounds, send))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, functools.partial(_close_and_end, os.getpid()))
    # No daemon: the process does not exit before the environments are closed.
    threading.Thread(target=serve_orders).start()
    threading.Thread(target=show_life, daemon=True).start()


def _close_and_end(process: int, number: int, _frame: Any) -> None:
    """A scheduler signals every process of a job. A tool's forked child has no environments of its own."""
    for host in list(_hosts) if process == os.getpid() else ():
        host.close()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _end_with(parent: int) -> None:
    """Leaves no process behind if the run is killed."""
    while os.getppid() == parent:
        time.sleep(1)
    for host in list(_hosts):
        host.close()
    os.killpg(0, signal.SIGKILL)


def described(target: Target) -> Description:
    try:
        _enter(target.file.parent)
        module = _imported(target.file, target.version)
        functions = {name: value for name, value in vars(module).items() if callable(value)}
        parameters = calls.Parameters.of(functions[target.name]) if target.name in functions else None
    except BaseException as error:  # noqa: BLE001 (the user's code may raise anything)
        return Description(calls.told(error, target.file))
    dicts = [name for name, value in vars(module).items() if isinstance(value, dict)]
    return Description("", list(functions), parameters, [target.file, *_neighbours(target.file.parent).values()], dicts)


def resolved(target: Target) -> Any:
    _enter(target.file.parent)
    return getattr(_imported(target.file, target.version), target.name)


def _neighbours(folder: Path) -> dict[str, Path]:
    """The modules that were imported from `folder`, with their files."""
    found = {}
    for name, module in list(sys.modules.items()):
        stem, file = f"{folder}/{name.replace('.', '/')}", getattr(module, "__dict__", {}).get("__file__")
        if file in (f"{stem}.py", f"{stem}/__init__.py") and not name.startswith("fa2_recipes"):
            found[name] = Path(file)
    return found


def _enter(folder: Path) -> None:
    """As for a script, `folder` comes first on the path. Another's modules make way for those that it has too."""
    if list(_set_aside)[-1:] == [folder]:
        return
    sys.path[:] = [str(folder), *(one for one in sys.path if one != str(folder))]
    own = {path.stem for path in folder.iterdir() if path.suffix == ".py" or path.is_dir()}
    for other, kept in _set_aside.items():
        tops = {name.partition(".")[0] for name in _neighbours(other) if other != folder} & own
        kept |= {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in tops}
    sys.modules.update(_set_aside.pop(folder, {}))
    _set_aside[folder] = {}


def _called(asked: Sequence[tuple[Target, bytes]], seed: int | None, busy: calls.Busy) -> list[calls.CallOutcome]:
    for target, _ in asked:
        # A process that has replaced a crashed one imports first, as that may draw random numbers.
        _enter(target.file.parent)
        _imported(target.file, target.version)
    # Each function gets its own copy of the keywords.
    return calls.run([call_of(one, pickle.loads(given)) for one, given in asked], seed, busy)


def call_of(function: Any, keywords: dict[str, Any]) -> calls.FunctionCall:
    """The call of a function, or of a `Target`, in this process."""
    keywords = hosting.with_environments(keywords)
    if isinstance(function, Target):
        return calls.FunctionCall(lambda **given: resolved(function)(**given), keywords, function.file)
    return calls.FunctionCall(function, keywords)


@functools.cache
def _imported(file: Path, version: str) -> ModuleType:
    # Under its own name if that is free, since a process that `multiprocessing` spawns imports it by name.
    is_free = file.stem.isidentifier() and file.stem not in {*sys.modules, *sys.stdlib_module_names}
    name = file.stem if is_free else f"_function_{hashlib.sha256(bytes(file) + version.encode()).hexdigest()[:12]}"
    spec = util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

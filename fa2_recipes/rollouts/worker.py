"""Starts, asks and ends the processes that score answers: that of users' files, and that of Math-Verify.

Such a process has its own session, so Ctrl-C does not reach a checker that it started, and one signal ends them all.
"""

import atexit
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from typing import Any

from fa2_recipes.rollouts.calls import Busy
from fa2_recipes.rollouts.watch import TICK, Wait

# Not `multiprocessing`: a fork cannot use the GPU, and a spawned process runs the user's script again.
_START = "import sys; sys.path[:] = sys.argv[2:]; from {} import serve; serve(int(sys.argv[1]))"
# One of these is meant for the whole job, whichever of its processes it reaches.
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_SECONDS_TO_EXIT = 3


class Crashed(Exception):
    """The process has ended. The message says how, as in "with SIGSEGV"."""


class Worker:
    """A Python process that runs `serve(descriptor)` of `module`, with the interpreter's `options`."""

    def __init__(self, module: str, *options: str) -> None:
        self._command = [sys.executable, *options, "-c", _START.format(module)]
        self._running: dict[int, tuple[subprocess.Popen[bytes], Connection]] = {}
        """By the id of the process that started it, so that a fork starts its own."""

    def started(self) -> tuple[subprocess.Popen[bytes], Connection]:
        """The process and the connection to it. It is started if it is not running."""
        if os.getpid() not in self._running:
            ours, theirs = Pipe()
            with theirs:
                command = [*self._command, str(theirs.fileno()), *map(str, sys.path)]
                # What it prints goes to standard error, since standard output is kept for --json.
                process = subprocess.Popen(command, stdout=2, pass_fds=[theirs.fileno()], start_new_session=True)
            self._running[os.getpid()] = process, ours
            atexit.register(self.close)
        return self._running[os.getpid()]

    def close(self, seconds: float = _SECONDS_TO_EXIT) -> None:
        """Ends the process, after it has had `seconds` to exit by itself."""
        if running := self._running.pop(os.getpid(), None):
            process, connection = running
            connection.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            atexit.unregister(self.close)


# -B: Python would take a file that is edited within a second for unchanged, and run its cached code.
_OF_FILES = Worker("fa2_recipes.rollouts.serving", "-uB")
before_kill: list[Callable[[], Any]] = []
"""Each closes the environments that the process holds, and takes itself off the list."""


def close(seconds: float = _SECONDS_TO_EXIT) -> None:
    """Ends the process of users' files."""
    while before_kill:
        before_kill[-1]()
    _OF_FILES.close(seconds)


def link(request: Any) -> Connection:
    """A second connection to the process of users' files, which gets its end of it after `request`."""
    (process, connection), (ours, theirs) = _OF_FILES.started(), Pipe()
    # If the process has ended, the first use of the new connection shows that.
    with theirs, suppress(ConnectionError):
        connection.send(request)
        send_handle(connection, theirs.fileno(), process.pid)
    return ours


def how_it_ended(wait: Wait) -> str:
    """Waits for the end of the process of users' files. If a signal to the whole job caused that, it is raised here."""
    process, _ = _OF_FILES.started()
    while process.poll() is None:
        with suppress(subprocess.TimeoutExpired):
            process.wait(TICK)
        wait.check()
    if -process.returncode in _STOPS and not wait.watch.signalled():
        signal.raise_signal(-process.returncode)
    wait.check()
    code = process.returncode
    return f"with exit code {code}" if code >= 0 else f"by the signal {signal.strsignal(-code)!r}"


def ask(request: Any, wait: Wait, busy: Busy = lambda _: None) -> Any:
    """The answer of `serving.serve` to one request. If none comes, the process is ended with all that it started."""
    process, connection = _OF_FILES.started()
    is_answered = False
    try:
        with suppress(EOFError, ConnectionError):
            connection.send(request)
            while process.poll() is None or connection.poll():
                if connection.poll(TICK):
                    is_answered, message = connection.recv()
                    if is_answered:
                        return message
                    busy(message)
                wait.check()
        raise Crashed(how_it_ended(wait))
    finally:
        if not is_answered:
            close(seconds=0)

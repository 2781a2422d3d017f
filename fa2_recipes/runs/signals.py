"""Holds back the signals that would end the process, until the run has saved its work."""

import functools
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from fa2_recipes.system import processes

# A closed terminal, Ctrl-\, and the warnings that schedulers send before a job's time is up.
_OTHERS = ("SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM")

_replaced: dict[int, Any] = {}
"""The handlers that a run has set aside, by their signals."""


class Signals:
    def __init__(self) -> None:
        self.number = 0
        """The first signal that this process got, or 0."""
        self.has_unsaved_step = False

    @contextmanager
    def held(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        others = (getattr(signal, name) for name in _OTHERS if hasattr(signal, name))
        # One that is ignored, as SIGHUP is under nohup, or that the program handles, would not end the process.
        numbers = [signal.SIGTERM, signal.SIGINT, *(one for one in others if signal.getsignal(one) == signal.SIG_DFL)]
        _replaced.update({number: signal.signal(number, self._receive) for number in numbers})
        _spare_children()
        try:
            yield
        finally:
            _restore()

    def anywhere(self) -> int:
        """A signal that any process got, or 0. Every process must ask."""
        return max(processes.gather(self.number))

    def _receive(self, number: int, _frame: Any) -> None:
        # Launchers and `timeout` deliver Ctrl-C twice, so a second one quits at once only if that loses nothing.
        if self.number == number == signal.SIGINT and processes.count() == 1 and not self.has_unsaved_step:
            raise KeyboardInterrupt
        is_first, self.number = not self.number, self.number or number
        if is_first and processes.rank() == 0:
            # Not through the console, which the signal may have interrupted in the middle of a line.
            with suppress(OSError):
                line = f"\n{'run':<10} got {signal.Signals(number).name}: stopping as soon as the work is saved\n"
                os.write(2, line.encode())


def _restore() -> None:
    while _replaced:
        signal.signal(*_replaced.popitem())


@functools.cache
def _spare_children() -> None:
    """Gives a forked child the earlier handlers. With ours, `multiprocessing.Pool` could never end its workers."""
    forking = threading.local()

    def block() -> None:
        # A signal that reached the child before it has its handlers would be lost.
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_replaced))

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=_restore)
    os.register_at_fork(after_in_child=unblock)

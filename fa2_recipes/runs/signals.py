"""Holds back the signals that would end the process, until the run has saved its work."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fa2_recipes import processes

# A closed terminal, Ctrl-\, and the warnings that schedulers send before a job's time is up.
_OTHERS = ("SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM")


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
        handlers = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def anywhere(self) -> int:
        """A signal that any process got, or 0. Every process must ask."""
        return max(processes.gather(self.number))

    def _receive(self, number: int, _frame: Any) -> None:
        # Launchers and `timeout` deliver Ctrl-C twice, so a second one quits at once only if that loses nothing.
        if self.number == number == signal.SIGINT and processes.count() == 1 and not self.has_unsaved_step:
            raise KeyboardInterrupt
        self.number = self.number or number

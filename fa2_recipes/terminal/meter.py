"""Shows how far a long job has come: as a bar on a terminal, and as a line now and then in a pipe or a log."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from fa2_recipes.terminal import console

SECONDS_BETWEEN_LINES = 15.0


@contextmanager
def showing(label: str, total: int, unit: str = "answers") -> Iterator[Callable[[float], None]]:
    """Yields a function that takes how many of `total` are left.

    Example:
        with showing("held out", len(prompts)) as show:
            generate(model, tokenizer, prompts, 256, progress=show)
    """
    terminal = console.terminal()
    columns = (TextColumn("{task.description}"), BarColumn(20), TaskProgressColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=terminal, transient=True, refresh_per_second=2)
    task = bar.add_task(f"{label}: {total:,} {unit}", total=total)

    def line(seconds: float) -> None:
        console.say(label, f"{bar.tasks[0].percentage:.0f}% of {total:,} {unit} after {seconds:.0f} s")

    with console.drawing(bar) if terminal.is_terminal else _repeating(line):
        yield lambda left: bar.update(task, completed=total - left)


@contextmanager
def _repeating(line: Callable[[float], None]) -> Iterator[None]:
    """Calls `line` from a thread, so that one long forward pass is not silent either."""
    began, done = time.monotonic(), threading.Event()

    def repeat() -> None:
        while not done.wait(SECONDS_BETWEEN_LINES):
            line(time.monotonic() - began)

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()

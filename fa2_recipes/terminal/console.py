"""Everything a command tells the user. Messages go to standard error, from the first process only."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from rich.progress import Progress

# Control characters other than tab and newline, and the marks that reverse the direction of text.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


_drawing: list[Console] = []


class _Surviving:
    """A text stream that discards its output once writing fails, as on a closed pipe or terminal."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with self._discarding():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._discarding():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _discarding(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            # Also for libraries that hold the stream itself, and for Python's flush at exit.
            with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def surviving(*names: str) -> Iterator[None]:
    """Inside, the loss of `sys.stdout` or `sys.stderr` raises nothing. Example: `surviving("stdout", "stderr")`."""
    streams = {name: stream for name in names if (stream := getattr(sys, name))}
    for name, stream in streams.items():
        setattr(sys, name, _Surviving(stream))
    try:
        yield
    finally:
        for name, stream in streams.items():
            _Surviving(stream).flush()
            setattr(sys, name, stream)


@contextmanager
def drawing(progress: "Progress") -> Iterator[None]:
    """Shows a bar. Messages meanwhile go through the bar's own console, which puts them above it."""
    _drawing.append(progress.console)
    try:
        with progress:
            yield
    finally:
        _drawing.pop()


def plain(text: object) -> str:
    """`text` with terminal escapes spelled out, so that users' text cannot steer a terminal."""
    return _UNSAFE.sub(lambda found: found.group().encode("unicode_escape").decode(), str(text))


def terminal(*, stderr: bool = True) -> Console:
    """A console that reads no markup and is silent on every process but the first."""
    if stderr and _drawing:
        return _drawing[0]
    quiet = os.environ.get("RANK", "0") != "0"
    file: Any = _Surviving(sys.stderr) if stderr and sys.stderr else None
    return Console(file=file, stderr=stderr, markup=False, emoji=False, highlight=False, quiet=quiet)


def say(topic: str, message: str, style: str = "bold cyan") -> None:
    """One line: a topic, then what was chosen or found."""
    terminal().print(Text.assemble((f"{topic:<10} ", style), plain(message)), soft_wrap=True)


def warn(message: str) -> None:
    say("warning", message, "bold yellow")


def alert(title: str, *lines: str) -> None:
    """A warning that must not be missed, between two rules. Its lines stay whole, so that a command can be copied."""
    console = terminal()
    console.rule(Text(f"WARNING: {title}", "bold red"), characters="!", style="bold red")
    for line in lines:
        console.print(Text(plain(line), "bold"), soft_wrap=True)
    console.rule(characters="!", style="bold red")


def fail(message: str) -> None:
    """An error, shown by whichever process met it."""
    console = terminal()
    console.quiet = False
    console.print(Text.assemble(("Error: ", "bold red"), plain(message)), soft_wrap=True)


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]], *, stderr: bool = True) -> None:
    grid = Table(title=Text(plain(title), "bold"), title_justify="left", box=box.SIMPLE_HEAD, show_edge=False)
    for name in header:
        grid.add_column(Text(plain(name)), overflow="fold")
    for row in rows:
        grid.add_row(*(Text(plain(cell)) for cell in row))
    console = terminal(stderr=stderr)
    if not console.is_terminal:
        console.width = 120
    console.print(grid)

"""The errors that a command reports as a cause and a fix, without a traceback."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

__all__ = ["GuardError", "InputError", "RecipeError"]


class RecipeError(Exception):
    """A failure that the user can mend: `cause` says what is wrong, `fix` what to do."""

    exit_code = 1

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.cause}\nFix: {self.fix}" if self.fix else self.cause


class InputError(RecipeError):
    """A flag, a file or a model cannot be used."""

    exit_code = 2


class NoRoomError(InputError):
    """A loaded model ran out of the GPU's memory on the texts that it was given."""


class GuardError(RecipeError):
    """A check stopped a run that would have given a wrong model."""

    exit_code = 3


class DivergedError(GuardError):
    """The loss, a gradient or the model's scores are not finite."""


class Stopped(RecipeError):
    """The command ends early without a fault: a signal asked it to, or its work was done already."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.args = (message, exit_code)
        self.exit_code = exit_code


def require(holds: bool, cause: str, fix: str) -> None:
    if not holds:
        raise InputError(cause, fix)


def all_at_once(problems: Sequence[tuple[str, str]]) -> InputError:
    """One error for several causes, each with its fix, so that one more launch is enough."""
    if len(problems) == 1:
        return InputError(*problems[0])
    lines = "".join(f"\n  {cause} {fix}" for cause, fix in problems)
    return InputError(f"{len(problems)} settings cannot be used:{lines}", "Correct them, or leave them out.")


def did_you_mean(name: str, known: Iterable[str], prefix: str = "", cutoff: float = 0.6) -> str:
    """A question that offers the closest known name, or "" if none is close."""
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=cutoff)
    return f"Did you mean {prefix}{close[0]}?" if close else ""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)


@contextmanager
def refusing(cause: str, fix: str, kinds: tuple[type[Exception], ...] = (OSError,)) -> Iterator[None]:
    """Turns an error of these `kinds` into an InputError, which quotes it after `cause`."""
    try:
        yield
    except kinds as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"{cause}: {reason.rstrip('.')}.", fix) from error

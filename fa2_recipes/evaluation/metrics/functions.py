"""A user's function as a metric. It has the signature of TRL's reward functions."""

import asyncio
import copy
import hashlib
import inspect
import math
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from importlib import util
from pathlib import Path
from typing import Any

from fa2_recipes.config.model import require
from fa2_recipes.errors import InputError, did_you_mean, first_line
from fa2_recipes.evaluation.metrics.metric import Attempt, Metric, Scores

_SIGNATURE = "Write `def {}(prompts, completions, references, **columns)`, returning a number for each answer."
_NONE = {"metric": "None leaves a row out.", "reward": "None leaves a row to the other rewards."}
# What `completion[0]["content"]` and its like raise on a string.
_WANTS_MESSAGES = re.compile(r"string ind|'str' object has no attribute 'get'")


def from_file(file: str, name: str, flag: str) -> Metric:
    """Imports `file`, with its folder first on the path so that it can import its neighbours."""
    path = Path(file).expanduser().resolve()
    spec = util.spec_from_file_location(f"_metric_{hashlib.sha256(bytes(path)).hexdigest()[:12]}", path)
    if not (path.is_file() and spec and spec.loader):
        raise InputError(f"--{flag} names {file}, which is not a Python file.", f"Write --{flag} FILE.py:FUNCTION.")
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    try:
        with redirect_stdout(sys.stderr):
            spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"Importing {file} for --{flag} fails: {_told(error, path)}", "Mend the file.") from error
    finally:
        sys.path.remove(str(path.parent))
    known = [key for key, value in vars(module).items() if callable(value)]
    require(name in known, f"{file} has no function {name!r}.", did_you_mean(name, known) or _SIGNATURE.format(name))
    return of_function(getattr(module, name), name, flag, path)


def of_function(function: Callable[..., Any], name: str, flag: str, path: Path | None = None) -> Metric:
    """`flag` is what the messages call it: metric or reward."""
    own = _Function(function, name, flag, path)
    return Metric(name, own.score, check=own.check)


class _Function:
    def __init__(self, function: Callable[..., Any], name: str, flag: str, path: Path | None) -> None:
        self._function, self._name, self._path = function, name, path
        self._title = f"The {flag} {path.name}:{name}" if path else f"The {flag} {name}"
        self._none = _NONE[flag]
        self._takes_messages = False

    def score(self, attempts: Sequence[Attempt]) -> Scores:
        self.check(attempts)
        columns = _columns(attempts)
        result = self._outcome(attempts, columns)
        if isinstance(result, BaseException) and not self._takes_messages and _WANTS_MESSAGES.search(str(result)):
            # TRL passes text or messages, depending on the data set, so functions of both kinds exist.
            as_text, self._takes_messages = result, True
            result = self._outcome(attempts, columns)
            if isinstance(result, TypeError | AttributeError) and "list" in str(result):
                result, self._takes_messages = as_text, False
        if isinstance(result, BaseException):
            raise self._failure(result, attempts, columns) from result
        if not isinstance(result, list) or len(result) != len(attempts):
            given = f"a list of {len(result):,}" if isinstance(result, list) else f"{result!r:.60}"
            asked = f"{len(attempts):,} answers, the first to {attempts[0].question.where}"
            raise InputError(f"{self._title} gave {given} for {asked}.", _SIGNATURE.format(self._name))
        return [self._number(value, attempt) for value, attempt in zip(result, attempts, strict=True)]

    def _keywords(self, attempts: Sequence[Attempt], columns: list[str]) -> dict[str, list[Any]]:
        keywords = {name: [one.question.columns.get(name) for one in attempts] for name in columns}
        if self._takes_messages:
            keywords["prompts"] = [one.question.messages for one in attempts]
            keywords["completions"] = [[{"role": "assistant", "content": one.reply}] for one in attempts]
        else:
            asked = ([turn["content"] for turn in one.question.messages if turn["role"] == "user"] for one in attempts)
            keywords["prompts"] = ["".join(texts[-1:]) for texts in asked]
            keywords["completions"] = [one.reply for one in attempts]
        keywords["references"] = [one.reference for one in attempts]
        keywords["completion_ids"] = [one.ids for one in attempts]
        return keywords

    def _taken(self, keywords: dict[str, list[Any]]) -> dict[str, list[Any]]:
        parameters = inspect.signature(self._function).parameters
        takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        return {name: value for name, value in keywords.items() if takes_all or name in parameters}

    def check(self, attempts: Sequence[Attempt]) -> None:
        keywords = self._keywords(attempts[:1], _columns(attempts))
        try:
            inspect.signature(self._function).bind(**self._taken(keywords))
        except TypeError as error:
            cause = f"{self._title} cannot be called: {error}. It can take {', '.join(keywords)}."
            raise InputError(cause, _SIGNATURE.format(self._name)) from error

    def _outcome(self, attempts: Sequence[Attempt], columns: list[str]) -> Any:
        """What the function returns, as a list if it is a sequence of any kind, or else what it raises."""
        keywords = copy.deepcopy(self._taken(self._keywords(attempts, columns)))
        try:
            # Standard output is kept for --json.
            with redirect_stdout(sys.stderr):
                result = self._function(**keywords)
                if inspect.iscoroutine(result):
                    with ThreadPoolExecutor(1) as pool:  # A notebook's own thread has a running loop.
                        result = pool.submit(asyncio.run, result).result()
                is_sequence = hasattr(result, "__iter__") and not isinstance(result, str | bytes | dict)
                return list(result) if is_sequence else result
        except (Exception, SystemExit) as error:  # noqa: BLE001 (the user's code may raise anything)
            return error

    def _failure(self, error: BaseException, attempts: Sequence[Attempt], columns: list[str]) -> InputError:
        """Finds the row by calling the function on one at a time."""
        fix = f"Mend the function. {self._none}"
        for attempt in attempts:
            if isinstance(own := self._outcome([attempt], columns), type(error)):
                row = f"{attempt.question.where}, whose answer is {attempt.reply[:200]!r}"
                return InputError(f"{self._title} fails on {row}: {_told(own, self._path)}", fix)
        return InputError(
            f"{self._title} fails on all rows together, and on none alone: {_told(error, self._path)}", fix
        )

    def _number(self, value: Any, attempt: Attempt) -> float | None:
        if value is None:
            return None
        try:
            number = math.nan if isinstance(value, str | bytes) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        cause = f"{self._title} gave {value!r:.60} for {attempt.question.where}."
        require(abs(number) < 1e100, cause, f"Return a finite number. {self._none}")
        return number


def _columns(attempts: Sequence[Attempt]) -> list[str]:
    return list(dict.fromkeys(name for attempt in attempts for name in attempt.question.columns))


def _told(error: BaseException, path: Path | None) -> str:
    """The error, with the last line of the user's file that it passed through."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) == path]
    return f"{type(error).__name__}: {first_line(error)}" + (
        f" ({path.name} line {lines[-1]})" if path and lines else ""
    )

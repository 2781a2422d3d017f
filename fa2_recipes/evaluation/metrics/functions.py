"""A user's function as a metric or a reward. It gets what TRL gives its reward functions."""

import copy
import dataclasses
import inspect
import pickle
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from fa2_recipes.errors import InputError, did_you_mean, require
from fa2_recipes.evaluation.metrics.metric import Attempt, Metric, Scores
from fa2_recipes.rollouts import calls, hosting, importing, serving, watch, worker
from fa2_recipes.rollouts.serving import Target
from fa2_recipes.stored import records
from fa2_recipes.terminal import console

if TYPE_CHECKING:
    from fa2_recipes.data import Question

_SIGNATURE = "Write `def {}(prompts, completions, references, **columns)`, returning a number for each answer."
_NONE = {"metric": "None leaves a row out.", "reward": "None leaves an answer to the other rewards."}
_TRL_KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", *calls.LOGGERS)
_OWN_KEYWORDS = ("references", "replies", "environments", "image_files")
_MOST_ROWS_NAMED = 16


@dataclasses.dataclass
class Scored:
    """What one metric made of some answers."""

    scores: Scores
    metrics: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    """What a function gave to `log_metric`."""
    extras: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    """What it gave to `log_extra`."""


def from_file(file: str, name: str, flag: str) -> Metric:
    """The function `name` of `file`, which is imported and run in the worker process.

    `flag` is what the messages call it: metric or reward.
    """
    target, found = importing.imported(file, name, flag, f"Write --{flag} FILE.py:FUNCTION.")
    if found.parameters is None:
        fix = did_you_mean(name, found.functions) or _SIGNATURE.format(name)
        raise InputError(f"{file} has no function {name!r}.", fix)
    return _Function(target, name, flag, found.parameters, found.files).metric()


def of_function(function: Callable[..., Any], name: str, flag: str) -> Metric:
    """A function of this process. It runs here, since it may use what the recipe holds."""
    inner = function
    while isinstance(inner, partial):
        inner = inner.func
    name = getattr(inner, "__name__", type(inner).__name__) if inner is not function else name
    module = inspect.getmodule(inner)
    files = [path for path in [Path(getattr(module, "__file__", None) or "")] if path.is_file()]
    return _Function(function, name, flag, calls.Parameters.of(function), files).metric()


def score_all(metrics: Sequence[Metric], attempts: Sequence[Attempt]) -> list[Scored]:
    """Scores the same answers by each metric. Async functions run side by side."""
    own = [metric.score for metric in metrics if isinstance(metric.score, _Function)]
    theirs = iter(_scored(own, attempts))
    return [next(theirs) if one.score in own else Scored(one.score(attempts)) for one in metrics]


def completion_of(tokenizer: Any, question: "Question", ids: list[int]) -> Any:
    """An answer as TRL's trainer decodes it: text for a row of text, and a list of one message for a chat."""
    text = tokenizer.decode(ids, skip_special_tokens=True)
    if not question.is_chat:
        return text
    if getattr(tokenizer, "response_template", None) or getattr(tokenizer, "response_schema", None):
        from trl.chat_template_utils import parse_response

        return [parse_response(tokenizer, ids, prefix=question.prompt_ids, tools=question.tools)]
    return [{"role": "assistant", "content": text}]


class _Function:
    def __init__(self, target: Any, name: str, flag: str, parameters: calls.Parameters, files: Sequence[Path]) -> None:
        """`target` is a `Target` or a function."""
        self.target, self._name, self.parameters, self._none = target, name, parameters, _NONE[flag]
        self.title = f"{flag} {target.file.name}:{name}" if isinstance(target, Target) else f"{flag} {name}"
        self._checksums = {str(file.relative_to(files[0].parent)): records.checksum(file) for file in files}
        self._columns: dict[str, str] = {}
        """The keyword of each column that any row has had."""

    def metric(self) -> Metric:
        return Metric(self._name, self, check=self.check, reads=self.parameters.take, checksums=self._checksums.copy)

    def __call__(self, attempts: Sequence[Attempt]) -> Scores:
        return _scored([self], attempts)[0].scores

    def check(self, attempts: Sequence[Attempt]) -> None:
        for name in dict.fromkeys(name for attempt in attempts for name in attempt.question.columns):
            if name not in self._columns:
                self._columns[name] = f"{name}_column" if name in _TRL_KEYWORDS else name
                if name in (*_TRL_KEYWORDS, *_OWN_KEYWORDS) and self.parameters.take(name):
                    console.say("columns", f"the {self.title} gets the rows' {name!r} as {self._columns[name]}")
        known = dict.fromkeys([*_TRL_KEYWORDS, *_OWN_KEYWORDS, *self._columns.values()])
        for name in self.parameters.required:
            cause = f"The {self.title} cannot be called: missing a required argument: {name!r}."
            require(name in known, f"{cause} It can take {', '.join(known)}.", _SIGNATURE.format(self._name))

    def keywords(self, attempts: Sequence[Attempt], state: Any) -> dict[str, Any]:
        found: dict[str, Any] = {
            "prompts": [one.episode.prompt if one.episode else _prompt_of(one.question) for one in attempts],
            "completions": [one.reply if one.completion is None else one.completion for one in attempts],
            "completion_ids": [one.ids for one in attempts],
            "references": [one.reference for one in attempts],
            "image_files": [[picture.content for picture in one.question.pictures] for one in attempts],
            "replies": [one.reply for one in attempts],
            "trainer_state": state,
            **dict.fromkeys(calls.LOGGERS),
        }
        if keys := hosting.Keys(one.episode.key for one in attempts if one.episode and one.episode.environment):
            found["environments"] = keys
        # A column takes the place of one of our own keywords, since TRL would pass the column there.
        found |= {key: [one.question.columns.get(name) for one in attempts] for name, key in self._columns.items()}
        cause = f"The {self.title} needs `environments`, and the model has none."
        require("environments" in found or "environments" not in self.parameters.required, cause, "Add --environment.")
        # A function may change what it gets, and the answers to one row must not share that.
        return {
            name: list(map(copy.deepcopy, value)) if type(value) is list else value
            for name, value in found.items()
            if self.parameters.take(name)
        }

    def checked(self, outcome: calls.CallOutcome, attempts: Sequence[Attempt]) -> Scored:
        if outcome.error:
            raise self._failure(outcome.error, attempts)
        if isinstance(scores := outcome.scores, str) or len(scores) != len(attempts):
            given = scores if isinstance(scores, str) else f"a list of {len(scores):,}"
            asked = f"{len(attempts):,} answers, the first to {attempts[0].question.where}"
            raise InputError(f"The {self.title} gave {given} for {asked}.", _SIGNATURE.format(self._name))
        for value, attempt in zip(scores, attempts, strict=True):
            cause = f"The {self.title} gave {value} for {attempt.question.where}."
            fix = f"Return a finite number, below {calls.LARGEST:g} in size. {self._none}"
            require(not isinstance(value, str), cause, fix)
        numbers = [value for value in scores if not isinstance(value, str)]
        return Scored(numbers, outcome.metrics, outcome.extras)

    def _failure(self, error: str, attempts: Sequence[Attempt]) -> InputError:
        """Finds the row by calling the function on one at a time."""
        form = "lists of messages" if attempts[0].question.is_chat or attempts[0].episode else "text"
        fix = f"Mend the function. These rows' prompts are {form}, and so are its completions. {self._none}"
        with suppress(InputError):
            for attempt in attempts:
                if (own := _outcomes([self], [attempt])[0].error).partition(":")[0] == error.partition(":")[0]:
                    row = f"{attempt.question.where}, whose answer is {attempt.reply[:200]!r}"
                    return InputError(f"The {self.title} fails on {row}: {own}", fix)
        return InputError(f"The {self.title} fails on {_rows(attempts)} together, and on none alone: {error}", fix)


def _scored(functions: Sequence[_Function], attempts: Sequence[Attempt]) -> list[Scored]:
    for function in functions:
        function.check(attempts)
    outcomes = _outcomes(functions, attempts) if functions else []
    return [function.checked(outcome, attempts) for function, outcome in zip(functions, outcomes, strict=True)]


def _outcomes(functions: Sequence[_Function], attempts: Sequence[Attempt]) -> list[calls.CallOutcome]:
    """Calls each function once: those of files in the worker process, and the others here."""
    wait = watch.Wait()
    trainer = wait.watch.trainer
    found: dict[_Function, calls.CallOutcome] = {}
    state = trainer.state if trainer else SimpleNamespace(global_step=1, max_steps=1, epoch=1.0, log_history=[])
    seed = trainer and zlib.crc32(ascii((trainer.args.seed, state.global_step, attempts[0].ids)).encode())
    # A function that reads the environments runs where they are.
    are_here = bool(attempts[0].episode and attempts[0].episode.key in hosting.ENVIRONMENTS)
    follows = [one for one in functions if are_here and one.parameters.take("environments")]
    apart = [one for one in functions if isinstance(one.target, Target) and one not in follows]
    here = [one for one in functions if one not in apart]

    def note(some: list[_Function], places: list[int]) -> None:
        wait.busy = [some[at].title for at in places] or wait.busy

    try:
        if apart:
            # The class itself would have the worker import transformers.
            asked = [
                (one.target, pickle.dumps(one.keywords(attempts, SimpleNamespace(**vars(state))))) for one in apart
            ]
            wait.busy = [one.title for one in apart]
            found |= zip(apart, worker.ask((asked, seed), wait, partial(note, apart)), strict=True)
        if here:
            made = [serving.call_of(one.target, one.keywords(attempts, state)) for one in here]
            found |= zip(here, wait.interrupting(partial(calls.run, made, seed, partial(note, here))), strict=True)
    except watch.Overdue as error:
        cause = f"The {' and the '.join(wait.busy)} gave no scores in {wait.watch.seconds:g} s for {_rows(attempts)}."
        fix = "Give the function a time limit of its own for each answer, or raise --reward_timeout."
        raise InputError(cause, fix) from error
    except worker.Crashed as crash:
        cause = f"The {' or the '.join(wait.busy)} ended its process {crash}, while it scored {_rows(attempts)}."
        raise InputError(cause, "Mend the function. Run code that may crash or exit in a subprocess.") from crash
    # The signal may have ended a checker, whose scores are then wrong.
    if number := wait.watch.signalled():
        raise watch.Signalled(number)
    if not trainer and any(found[one].error.startswith("KeyboardInterrupt") for one in here):
        raise KeyboardInterrupt
    return [found[one] for one in functions]


def _prompt_of(question: "Question") -> Any:
    if question.is_chat:
        return question.messages
    return next((turn["content"] for turn in reversed(question.messages) if turn["role"] == "user"), "")


def _rows(attempts: Sequence[Attempt]) -> str:
    rows = list(dict.fromkeys(attempt.question.where for attempt in attempts))
    more = len(rows) - _MOST_ROWS_NAMED
    return ", ".join(rows[:_MOST_ROWS_NAMED]) + (f" and {more:,} more rows" if more > 0 else "")

"""Turns the words of --metric and --reward into metrics. Needs no torch, so a mistyped one is refused at once."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from fa2_recipes.config.objective import Objective
from fa2_recipes.config.recipes import SFT
from fa2_recipes.errors import InputError, did_you_mean, require
from fa2_recipes.evaluation.metrics import choices, formats, functions, json_data, maths, reward_run, text, tool_calls
from fa2_recipes.evaluation.metrics.metric import Metric, of_texts

Given = str | Callable[..., Any]

BUILT_IN: dict[str, Callable[[], list[Metric]]] = {
    # A model that was trained on a list writes all of it.
    "exact_match": lambda: [
        of_texts("exact_match", text.exact_match, "any text", lambda one: [one.reference, *one.references])
    ],
    "contains": lambda: [of_texts("contains", text.contains, "any text")],
    "number": lambda: [of_texts("number", maths.number, "a number")],
    "math": lambda: [of_texts("math", maths.math, "an answer")],
    "choice": lambda: [choices.metric()],
    "json": lambda: [
        of_texts(name, compare, "JSON alone", lambda one: [one.reference])
        for name, compare in (("json", json_data.equal), ("json_valid", json_data.valid))
    ],
    "tool_call": lambda: [tool_calls.METRIC],
}
_KINDS = f"{', '.join(BUILT_IN)}, the folder of a reward run, or FILE.py:FUNCTION"
# The names of the figures that stand beside a metric's, in `eval --json` or in metrics.jsonl.
_TAKEN = {"loss", "perplexity", "ends_by_itself", "answer_tokens", "entropy", "mean_token_accuracy", "num_tokens"}
_TAKEN |= {"runtime", "samples_per_second", "steps_per_second", "aux_loss"}


def load(given: Iterable[Given], objective: Objective = SFT, trust_remote_code: bool = False) -> list[Metric]:
    """Takes built-in names, reward runs, FILE.py:FUNCTION words and functions."""
    given = list(dict.fromkeys(given))
    cause = "--metric scores generated answers, and a reward model writes none."
    fix = "Leave it out: its accuracy on pairs is measured anyway."
    require(objective.head.writes_text or not given, cause, fix)
    metrics = [metric for one in given for metric in _loaded(one, "metric", trust_remote_code)]
    taken = _TAKEN | set(objective.figures)
    for metric in metrics:
        require(metric.name not in taken, f"The name {metric.name} is taken by another figure.", "Rename the function.")
        taken = taken | {metric.name}
    return metrics


def require_rewards(names: Sequence[Any]) -> None:
    fix = f"Add --reward with {_KINDS}. Or give an --environment that has get_reward."
    require(bool(names), "No reward is named, so nothing says which answers are better.", fix)


def load_rewards(given: Sequence[Given], trust_remote_code: bool = False) -> list[Metric]:
    """One metric for each of `given`, as each has one weight. For json that is equality."""
    rewards = [_loaded(one, "reward", trust_remote_code)[0] for one in given]
    names = [reward.name for reward in rewards]
    for name in names:
        require(names.count(name) == 1, f"Two rewards are called {name}.", "Leave one out, or rename one.")
    return rewards


def _loaded(given: Given, flag: str, trust_remote_code: bool) -> list[Metric]:
    if callable(given):
        return [functions.of_function(given, getattr(given, "__name__", type(given).__name__), flag)]
    if given in BUILT_IN:
        return BUILT_IN[given]()
    if given in formats.SCORERS:
        return [formats.metric(given)]
    if Path(given).expanduser().is_dir():
        return [reward_run.of_folder(given, flag, trust_remote_code)]
    file, colon, name = given.rpartition(":")
    if not colon:
        fix = f"{did_you_mean(given.lower(), [*BUILT_IN, *formats.SCORERS])} Give {_KINDS}."
        fix += " Put spaces between several." * ("," in given)
        raise InputError(f"--{flag} {given} is unknown{', and no folder' * ('/' in given)}.", fix.strip())
    return [functions.from_file(file, name, flag)]

"""Reads the keys of published configs: those of earlier TRL releases, of open-r1 and of the alignment handbook."""

import json
from pathlib import Path
from typing import Any

from fa2_recipes.config import fields, trl_fields
from fa2_recipes.config.porting import Flags, Given, Report, add_word
from fa2_recipes.errors import require

# What says more about the file's model or data, and so does not fit another.
_BELONGS_TO = {
    "model": ("revision", "trust_remote_code", "tokenizer_name_or_path"),
    "data": (
        *("data_weights", "dataset_config", "dataset_configs", "dataset_split", "dataset_splits"),
        *("dataset_test_split", "dataset_mixer", "dataset_mixture", "datasets"),
    ),
}
_ACCOUNTS = ("push_to_hub", "hub_model_id", "hub_private_repo", "hub_revision", "hub_model_revision", "report_to")
_COLUMNS = {"dataset_prompt_column": "prompt", "text_column": "text", "dataset_text_field": "text"}
_NAME_THE_DATA = "Name the rows with --data, and see --dataset_split, --eval_split and --data_weights."


def adopt(file: Given, command: Given, report: Report) -> None:
    """Takes from a TRL config what the command replaces, and what names its author's accounts. Then respells both."""
    replaced = _replaced(file, command) if file.trl else []
    for name in replaced:
        if keys := file.take(*_BELONGS_TO[name]):
            report.pass_over(f"--{name} replaces the file's", keys)
    if (replaced or file.is_published) and (keys := [key for key in _ACCOUNTS if file.is_on(key)]):
        file.take(*_ACCOUNTS)
        report.pass_over("they name the accounts of the file's author (give them as flags for yours)", keys)
    if file.is_published and (keys := file.take("log_level")):
        report.pass_over("transformers' messages would bury the run's own", keys)
    if "reward" in command.flags and "reward_funcs" in file.trl:
        report.pass_over("--reward replaces the file's", file.take("reward_funcs", "reward_weights"))
    if command.flags.get("eval_fraction") in (["0"], ["0.0"]) and file.is_on("eval_strategy"):
        report.pass_over("--eval_fraction is 0", file.take("eval_strategy", "eval_steps", "eval_on_start"))
    if "columns" in command.flags:
        file.take("dataset_prompt_column", "text_column")
    _columns(file, if_present="data" in replaced)
    _columns(command, if_present=False)
    for given in (file, command):
        for step in (_warmup, _rewards, _sources, _tokenizer):
            with report.noting():
                step(given, report)


def _replaced(file: Given, command: Given) -> list[str]:
    """Those of model and data that the file names, and for which the command names another."""
    mixes = file.trl.keys() & {"dataset_mixer", "dataset_mixture", "datasets"}
    named: Flags = file.flags | ({"data": []} if mixes else {})
    return [name for name in _BELONGS_TO if name in named and command.flags.get(name, named[name]) != named[name]]


def _columns(given: Given, if_present: bool) -> None:
    """Other data need not have the column that the file names."""
    for key in [key for key in _COLUMNS if key in given.trl]:
        if (column := given.trl.pop(key)) != "text" or key == "dataset_prompt_column":
            add_word(given.flags, "columns", _COLUMNS[key] + "?" * if_present, column)


def _warmup(given: Given, report: Report) -> None:
    """As in transformers 4, a warmup_steps above 0 wins."""
    if (text := given.trl.pop("warmup_ratio", None)) is None:
        return
    share = fields.convert("warmup_ratio", text, float)
    require(0 <= share <= 1, f"warmup_ratio is {text}.", "Give a share from 0 to 1.")
    if given.is_on("warmup_steps"):
        report.pass_over("warmup_steps takes its place", ["warmup_ratio"])
    else:
        # A warmup_steps below 1 is a share, which is rounded up to whole steps. 1 would be one step.
        given.trl["warmup_steps"] = str(min(share, 1 - 1e-9))


def _rewards(given: Given, report: Report) -> None:
    if "reward_funcs" not in given.trl:
        return
    names = _listed(given.trl.pop("reward_funcs"))
    require("reward" not in given.flags, "reward and reward_funcs are both given.", "Keep one of the two.")
    given.flags["reward"] = list(map(_reward, names))
    report.lines.append(f"--reward {' '.join(given.flags['reward'])} for reward_funcs")
    missing = [name for name in names if name in trl_fields.ABSENT_REWARDS]
    fix = "Name the rewards with --reward, where FILE.py:FUNCTION takes any function written for TRL."
    require(not missing, f"reward_funcs names {', '.join(missing)}, for which no reward is built in.", fix)


def _reward(name: str) -> str:
    """Our word for one of `reward_funcs`. TRL's script takes a function's dotted path from the current folder."""
    module, _, function = name.rpartition(".")
    if module in ("", "trl.rewards"):
        return "math" if function in ("accuracy", "accuracy_reward", "reasoning_accuracy_reward") else function
    return name if ":" in name or Path(name).exists() else f"{module.replace('.', '/')}.py:{function}"


def _sources(given: Given, report: Report) -> None:
    """Takes a mixture whose data sets are whole, and share their configuration and split."""
    parts: list[dict[str, Any]] = []
    if "dataset_mixer" in given.trl:
        parts += [{"id": name, "weight": weight} for name, weight in _mapping(given, "dataset_mixer").items()]
    if "dataset_mixture" in given.trl:
        mixture = _mapping(given, "dataset_mixture")
        listed = mixture.get("datasets")
        is_sound = isinstance(listed, list) and all(isinstance(part, dict) and "id" in part for part in listed)
        require(is_sound and bool(listed), "dataset_mixture lists no datasets, each with an id.", _NAME_THE_DATA)
        parts += mixture["datasets"]
        if held := mixture.get("test_split_size"):
            cause = f"dataset_mixture holds out {held} rows, and --eval_fraction takes a share."
            require(isinstance(held, float) and held < 1, cause, _NAME_THE_DATA)
            given.flags.setdefault("eval_fraction", [str(held)])
    splits = _listed(given.trl.pop("dataset_splits", ""))
    values: dict[str, list[Any]] = {
        "dataset_config": [*_listed(given.trl.pop("dataset_configs", "")), *(part.get("config") for part in parts)],
        "dataset_split": [*(split for split in splits if "test" not in split), *(part.get("split") for part in parts)],
        "eval_split": [split for split in splits if "test" in split],
    }
    for name, found in values.items():
        found = sorted({str(value) for value in found if value})
        cause = f"The data is mixed from {' and '.join(found)}, and --{name} takes one for all data sets."
        require(len(found) < 2, cause, _NAME_THE_DATA)
        given.flags |= {name: found} if found and name not in given.flags else {}
    for part in parts:
        cause = f"The mixture takes a share of {part.get('weight')} of {part['id']}, and a run leaves no rows out."
        require(part.get("weight") in (None, 1), cause, _NAME_THE_DATA)
    if parts:
        require("data" not in given.flags, "Both a data set and a mixture are named.", "Keep one of the two.")
        given.flags["data"] = [str(part["id"]) for part in parts]


def _tokenizer(given: Given, report: Report) -> None:
    name = given.trl.pop("tokenizer_name_or_path", None)
    fix = f"A run takes its model's tokenizer. For the other's template, give --chat_template {name}."
    require(not name or [name] == given.flags.get("model"), "tokenizer_name_or_path is refused.", fix)


def _listed(text: str) -> list[str]:
    """The items of a YAML list, which comes as JSON, or the words of a flag."""
    return [str(item) for item in found] if isinstance(found := _parsed(text), list) else text.split()


def _mapping(given: Given, key: str) -> dict[str, Any]:
    found = _parsed(given.trl.pop(key))
    require(isinstance(found, dict), f"{key} holds no keys.", _NAME_THE_DATA)
    return found


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text

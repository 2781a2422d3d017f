"""Turns the words of a `sweep` command into one checked Config for each trial. Needs no torch."""

import dataclasses
import importlib
import itertools
import math
import os
import sys
import typing
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fa2_recipes import cli
from fa2_recipes.config import TrainConfig, fields, recipes, trl_fields
from fa2_recipes.errors import InputError, RecipeError, did_you_mean, require

MOST_TRIALS = 64
_EXAMPLE = "--try learning_rate=1e-4,3e-4,1e-3 lora_r=8,32"
_FOR_ALL = {"config", "output_dir", "overwrite", "eval_data", "eval_split", "eval_fraction", "metric"}
_FOR_ALL |= {"metric_for_best_model", "greater_is_better"}
# Another value of one of these needs another load of the base, so they change least often.
_OF_THE_BASE = ("model", "revision", "adapter", "method", "precision", "frozen_products")


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    values: dict[str, str]
    """The value of each tried flag, as it was typed."""
    config: TrainConfig

    @property
    def name(self) -> str:
        return " ".join(f"{flag}={value}" for flag, value in self.values.items())

    @property
    def folder_name(self) -> str:
        """It needs no quotes in a shell, and is short enough for any file system."""
        name = quote(",".join(f"{flag}={value}" for flag, value in sorted(self.values.items())), safe="=,+")
        return name if len(name) <= 120 else f"{name[:110]}-{zlib.crc32(name.encode()):08x}"

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except RecipeError as error:
            raise type(error)(f"The trial {self.name} cannot run. {error.cause}", error.fix) from error


@dataclasses.dataclass(frozen=True)
class Grid:
    """All trials of one command."""

    recipe: str
    main: Callable[[Any], object]
    tried: dict[str, list[str]]
    trials: list[Trial]


def parse(words: Sequence[str]) -> Grid:
    """`words` are those after `sweep`, as in ["sft", "--model", "m", "--try", "lora_r=8,32"]."""
    recipe = _recipe(words[0])
    shared, tried = _split(words[1:])
    count = math.prod(map(len, tried.values()))
    require(count > 1, "--try gives only one trial.", f"Give a flag two values or more, as in {_EXAMPLE}.")
    require(count <= MOST_TRIALS, f"--try gives {count:,} trials.", f"Give at most {MOST_TRIALS} in one sweep.")
    require("LOCAL_RANK" not in os.environ, "A sweep runs in one process.", "Start it without a launcher.")
    order = sorted(tried, key=lambda flag: flag not in _OF_THE_BASE)
    trials: list[Trial] = []
    for combination in itertools.product(*(tried[flag] for flag in order)):
        values = {flag: combination[order.index(flag)] for flag in tried}
        own = [word for flag, value in values.items() for word in _words(flag, value)]
        trial = Trial(values, cli.parse(recipe.Config, [*shared, *own]))
        for twin in (one for one in trials if one.config == trial.config):
            raise InputError(f"{twin.name} and {trial.name} are the same run.", "Leave one of the values out.")
        trials.append(trial)
    for config in (trial.config for trial in trials):
        fix = 'Name it in the file, as in `class Config(TrainConfig, objective="sft")`.'
        require(bool(config.recipe_objective.name), f"The Config of {words[0]} names no objective.", fix)
        fix = "Leave it out, and then upload the best trial with `merge --push_to_hub` or `export --push_to_hub`."
        require(not config.push_to_hub, "With --push_to_hub each trial would replace the one before.", fix)
    return Grid(Path(words[0]).stem, recipe.main, tried, trials)


def _recipe(word: str) -> Any:
    """The module of one of our recipes, or of a copied one."""
    names = typing.get_args(recipes.Name)
    if word in names:
        return importlib.import_module(f"fa2_recipes.{word}")
    path = Path(word).expanduser().resolve()
    fix = f"{did_you_mean(word, names)} Begin with one of {', '.join(names)}, or with a copied recipe's file."
    require(path.suffix == ".py" and path.is_file(), f"{word!r} is no recipe.", fix.strip())
    require("." not in path.stem, f"Python cannot import {word} under that name.", "Rename it, without the first dot.")
    # As when the file is run, so that it finds the modules beside it.
    sys.path.insert(0, str(path.parent))
    module = importlib.import_module(path.stem)
    cause = f"{word} has the name of another module, {path.stem}."
    require(getattr(module, "__file__", None) == str(path), cause, "Rename the file.")
    is_recipe = issubclass(getattr(module, "Config", object), TrainConfig) and hasattr(module, "main")
    require(is_recipe, f"{word} has no `Config` and `main` of a recipe.", "Start from `fa2-recipes new sft FILE.py`.")
    return module


def _split(words: Sequence[str]) -> tuple[list[str], dict[str, list[str]]]:
    """The words for the recipe, and the values of each tried flag."""
    shared, pairs, is_tried = list[str](), list[str](), False
    for word in words:
        flag, _, value = word.partition("=")
        is_tried = flag == "--try" if word.startswith("--") else is_tried
        if flag == "--try":
            pairs += [value] * bool(value)
        else:
            (pairs if is_tried else shared).append(word)
    require(bool(pairs), "--try is missing or empty.", f"Name the flags and their values, as in {_EXAMPLE}.")
    given = {_our_name(word[2:].partition("=")[0]) for word in shared if word.startswith("--")}
    tried: dict[str, list[str]] = {}
    for pair in pairs:
        written, _, text = pair.partition("=")
        flag, values = _our_name(written), [value.strip() for value in text.split(",")]
        require(bool(flag) and all(values), f"--try got {pair!r}.", f"Write no space beside a comma, as in {_EXAMPLE}.")
        require(flag not in given | tried.keys(), f"--{flag} is tried, and is given again.", "Give it once, in --try.")
        require(flag not in _FOR_ALL, f"--{flag} cannot be tried: all trials share it.", "Give it outside --try.")
        tried[flag] = values
    return shared, tried


def _our_name(written: str) -> str:
    name = written.replace("-", "_")
    return "teacher" if name == trl_fields.TEACHER else trl_fields.RENAMED.get(name, name)


def _words(flag: str, value: str) -> list[str]:
    return [f"--{flag}={item}" for item in fields.as_items(flag, value)]

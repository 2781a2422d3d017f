"""Turns a dataclass into a command: its fields are the flags and the YAML keys, their docstrings the help."""

import dataclasses
import json
import logging
import os
import re
import sys
import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import tyro
import yaml

from fa2_recipes import console
from fa2_recipes.errors import InputError, RecipeError, Stopped, did_you_mean, first_line

__all__ = ["parse", "run"]

C = TypeVar("C")
Flags = dict[str, list[str]]

ALIASES = {"model_name_or_path": "model", "dataset_name": "data"}
# What other tools call it, where the meaning differs too much for an alias.
_ELSEWHERE = {"lr": "learning_rate", "bf16": "precision", "fp16": "precision", "model": "run"}
_ELSEWHERE |= dict.fromkeys(("per_device_train_batch_size", "gradient_accumulation_steps"), "batch_size")
# Their words are KEY=VALUE, and a flag replaces only the keys that it names.
_BY_KEY = {"trainer_args", "columns"}
# Their values hold no spaces, so YAML may list them on one line as a flag does. Paths and column names may hold some.
_SPACED = ("lora_target_modules", "lora_modules_to_save", "loss_type", "report_to", "trainer_args")
_FLAG = re.compile(r"--([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)


def run(main: Callable[[C], object], config_class: type[C], argv: Sequence[str] | None = None) -> None:
    """Calls `main` with the parsed flags. Our own errors become a message and an exit code."""
    with reporting():
        main(parse(config_class, argv, description=main.__globals__.get("__doc__")))


@contextmanager
def reporting() -> Iterator[None]:
    """Wraps a whole command."""
    # On a CPU, importing bitsandbytes asks for an inference kernel from the Hub that training must not use anyway.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    try:
        yield
    except Stopped as stop:
        console.say("run", stop.cause)
        sys.exit(stop.exit_code)
    except RecipeError as error:
        console.fail(str(error))
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        # The reader (`| head`) has left. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)


def parse(config_class: type[C], argv: Sequence[str] | None = None, description: str | None = None) -> C:
    """Builds `config_class` from `argv` and from the YAML file that `--config` names. Flags win."""
    words = list(sys.argv[1:] if argv is None else argv)
    types = typing.get_type_hints(config_class)
    names = [field.name for field in dataclasses.fields(config_class)]  # type: ignore[arg-type]
    if {"-h", "--help"} & set(words):
        words = ["--help"]
    else:
        lists = {name for name in names if _is_list(types[name])}
        flags = _read_flags(words, [*names, "config"], lists)
        if "config" in flags:
            stored = _read_yaml(flags.pop("config"), names)
            for name in _BY_KEY & stored.keys() & flags.keys():
                flags[name] = list({word.partition("=")[0]: word for word in stored[name] + flags[name]}.values())
            flags = stored | flags
        words = [word for name, values in flags.items() for word in _spell(name, values, types[name])]
    return tyro.cli(
        config_class,
        args=words,
        description=f"{description or ''}\n\n--config FILE.yaml holds the same keys as the flags, and flags win.",
        use_underscores=True,
        config=(tyro.conf.FlagConversionOff,),
    )


def _known_name(name: str, names: Sequence[str], what: str, prefix: str) -> str:
    key = name.replace("-", "_")
    key = key if key in names else ALIASES.get(key, key)
    if key not in names:
        if (ours := _ELSEWHERE.get(key)) in names:
            raise InputError(f"{what} is unknown.", f"Use {prefix}{ours}.")
        fix = did_you_mean(key, names, prefix) or "--help lists the ones that exist."
        if "trainer_args" in names:
            fix += " Other fields of TRL's config go in --trainer_args KEY=VALUE."
        raise InputError(f"{what} is unknown.", fix)
    return key


def _is_list(kind: Any) -> bool:
    return any(typing.get_origin(one) in (tuple, list) for one in (kind, *typing.get_args(kind)))


def _read_flags(words: Sequence[str], names: Sequence[str], lists: set[str]) -> Flags:
    flags: Flags = {}
    values = None
    for word in words:
        if found := _FLAG.fullmatch(word):
            name = _known_name(found[1], names, f"The flag --{found[1]}", "--")
            # Given again, a list goes on and any other flag is replaced.
            values = flags[name] = flags.get(name, []) if name in lists else []
            values += [] if found[2] is None else [found[2]]
        elif values is None:
            raise InputError(f"{word!r} follows no flag.", "Write --NAME VALUE; --help lists the names.")
        else:
            values.append(word)
    return flags


def _read_yaml(paths: list[str], names: Sequence[str]) -> Flags:
    if len(paths) != 1:
        raise InputError("--config takes one file.", "Write --config FILE.yaml.")
    try:
        content = yaml.safe_load(Path(paths[0]).read_bytes()) or {}
    except OSError as error:
        raise InputError(f"Cannot read {paths[0]}: {error.strerror}.", "Check the path after --config.") from error
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", None) or first_line(error)
        raise InputError(f"{paths[0]}{where} is not valid YAML: {cause}.", "Write one `key: value` a line.") from error
    if not isinstance(content, dict):
        raise InputError(f"{paths[0]} holds no keys.", "Write one `key: value` a line.")
    flags: Flags = {}
    for key, value in content.items():
        name = _known_name(str(key), names, f"The key {key!r} in {paths[0]}", "")
        # Values go through the flags' parser, which also reads `5e-6`: PyYAML takes that for a string.
        if isinstance(value, dict):
            flags[name] = [f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in value.items()]
        elif isinstance(value, list):
            flags[name] = [str(item) for item in value]
        elif value is not None:
            flags[name] = str(value).split() if name in _SPACED else [str(value)]
    return flags


def _spell(name: str, values: list[str], kind: Any) -> list[str]:
    """One flag as tyro wants it."""
    if kind in (bool, bool | None):
        value = " ".join(values).capitalize() or "True"
        if value not in ("True", "False"):
            raise InputError(f"--{name} got {' '.join(values)!r}.", f"Write --{name} true or --{name} false.")
        return [f"--{name}", value]
    if len(values) == 1 and values[0].startswith("-"):
        return [f"--{name}={values[0]}"]
    return [f"--{name}", *values]


def key_values(flag: str, pairs: Sequence[str]) -> dict[str, str]:
    """The KEY=VALUE words of one flag."""
    for pair in pairs:
        if "=" not in pair.lstrip("="):
            raise InputError(f"--{flag} got {pair!r}.", f"Write --{flag} KEY=VALUE KEY=VALUE.")
    return dict(pair.split("=", 1) for pair in pairs)

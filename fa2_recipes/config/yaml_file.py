"""Reads the file that --config names. A value stays as it was typed until the type of its field is known."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from fa2_recipes.config import fields, trl_fields
from fa2_recipes.errors import InputError, first_line
from fa2_recipes.terminal import console

_FORM = "Write one `key: value` a line, and indent with spaces."
# What text brings along when it is copied from a web page or a chat.
_FENCED = re.compile(r"\A((?:\s|#[^\n]*\n)*)(?:```|~~~)[^\n]*(\n.*\n)[ \t]*(?:```+|~~~+)\s*\Z", re.DOTALL)
_AROUND_KEY = re.compile(r"^[^\S\n\t]*(-[^\S\n]+)?([\w.-]+[^\S\n]*:[^\S\n]*)?|[^\S\n]+(?=#|$)", re.MULTILINE)
_SPACES = str.maketrans("\u00a0\u2007\u202f\t", "    ")


class _Bare(str):
    """Unquoted text, such as `1.10` or `no`, that YAML would read as a number or a boolean."""

    meaning: Any


class _Loader(yaml.SafeLoader):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        kind = node.tag.rpartition(":")[2]
        if isinstance(node, yaml.ScalarNode) and kind == "timestamp":
            return node.value
        value = super().construct_object(node, deep=True)
        if kind not in ("int", "float", "bool"):
            return value
        bare = _Bare(node.value)
        # YAML 1.1 takes a leading zero for octal.
        bare.meaning = int(bare) if bare.isdigit() else value
        return bare

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        lines: dict[str, int] = {}
        values: dict[str, Any] = {}
        for key, value in node.value:
            # The same plain value twice leaves no doubt. Lists and mappings never compare equal here.
            if values.setdefault(name := str(key.value), value.value) != value.value:
                problem = f"the key {name!r} is repeated from line {lines[name]}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark, note="Keep one of the two.")
            lines[name] = key.start_mark.line + 1
            if value.value == "" and value.tag.endswith(":null") and name != "data":  # That one is refused.
                console.warn(f"The key {name!r} on line {lines[name]} has no value, so it keeps its default.")
        return super().construct_mapping(node, deep)


def read(path: str) -> dict[str, Any]:
    """The file's keys, with values for `flag_words` or `trl_word`."""
    try:
        raw = Path(path).read_bytes()
        text = _FENCED.sub(r"\1\2", raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n"))
        content = yaml.load(_AROUND_KEY.sub(lambda found: found[0].translate(_SPACES), text), _Loader)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path after --config.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text: {error}.", "Save it as UTF-8.") from error
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        if "simple key" in str(getattr(error, "context", "")):  # A missing colon is noticed only on the next line.
            mark = getattr(error, "context_mark", mark)
        where = f", line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", None) or first_line(error)
        raise InputError(f"{path}{where} is not valid YAML: {cause}.", getattr(error, "note", None) or _FORM) from error
    if not content:
        console.warn(f"{path} sets nothing.")
        return {}
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no keys.", _FORM)
    return {str(key): value for key, value in content.items()}


def flag_words(name: str, value: Any, kind: Any) -> list[str]:
    """`value` as the words after the flag `name`, whose field has the type `kind`."""
    if isinstance(value, dict):
        if not fields.is_list(kind):
            raise InputError(f"{name} got the keys {', '.join(map(str, value))}.", "Give it one value.")
        if name == "trainer_args":
            return [f"{key}={trl_word(key, item)}" for key, item in value.items()]
        return fields.as_items(name, value if name == "columns" else _meant(value))
    if {int, float, bool} & set(fields.options(kind)) and not isinstance(value, list):
        return [str(_meant(value))]
    items = value if isinstance(value, list) else fields.as_items(name, value) if fields.is_list(kind) else [value]
    if any(isinstance(item, list | dict) for item in items):
        raise InputError(f"{name} got {value}.", "List plain values, in quotes if they hold brackets or colons.")
    return [str(item) for item in items]


def trl_word(key: str, value: Any) -> str:
    """`value` as --trainer_args takes it for the field `key` of TRL's config."""
    if key.endswith("_strategy") and _meant(value) is False:  # A program that rewrites the file makes false of no.
        return "no"
    word = fields.as_word(value if key in trl_fields.TEXT else _meant(value))
    # YAML 1.1 reads 1e-6 as text, and the values in this mapping have no field whose type would mend that.
    return re.sub(r'"(\d+(\.\d+)?[eE][-+]?\d+)"', r"\1", word) if key == "lr_scheduler_kwargs" else word


def _meant(value: Any) -> Any:
    """`value` with its numbers and booleans read as such."""
    if isinstance(value, dict):
        return {str(key): _meant(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_meant(item) for item in value]
    return value.meaning if isinstance(value, _Bare) else value

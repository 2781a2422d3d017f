"""Checks a value against the annotation of its field, whether it comes from a flag, a YAML file or Python."""

import dataclasses
import json
import math
import numbers
import os
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from fa2_recipes.errors import InputError, did_you_mean

# Their values hold no spaces, so one string may list several. Paths and column names may hold spaces.
_SPACED = {
    *("lora_target_modules", "lora_modules_to_save", "loss_type", "report_to", "trainer_args"),
    *("chat_template_kwargs", "data_weights", "special_tokens"),
}
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def check(config: Any, names: Collection[str] | None = None) -> None:
    """Converts the fields of the dataclass `config` in place, or only those in `names`. Raises on a wrong value."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name, field.default)
        if (names is None or field.name in names) and value is not field.default and is_plain(field.type):
            setattr(config, field.name, convert(field.name, value, field.type))


def convert(name: str, value: Any, kind: Any) -> Any:
    """`value` as the type `kind`, which `is_plain`. Choices ignore case, and a lone value may stand for a tuple."""
    kinds = options(kind)
    if value is None and types.NoneType in kinds:
        return None
    if not is_list(kind):
        return _scalar(name, value, kinds)
    item_kind = next(typing.get_args(one)[0] for one in kinds if is_list(one))
    items = () if value is None else as_items(name, value)
    return tuple(_scalar(name, item, options(item_kind)) for item in items)


def as_items(name: str, value: Any) -> list[Any]:
    """The items of a list flag. A mapping gives KEY=VALUE words."""
    if isinstance(value, Mapping):
        return [f"{key}={as_word(item)}" for key, item in value.items()]
    if isinstance(value, str):
        return [*value.split()] if name in _SPACED else [value]
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return list(value) if isinstance(value, Collection) else [value]


def as_word(value: Any) -> str:
    """The VALUE of a KEY=VALUE word: text as it is, and anything else as JSON."""
    if isinstance(value, str | os.PathLike):
        return str.__str__(os.fspath(value))
    return json.dumps(value, default=lambda other: other.tolist() if hasattr(other, "tolist") else str(other))


def key_values(flag: str, pairs: Sequence[str]) -> dict[str, str]:
    """The KEY=VALUE words of one flag."""
    for pair in pairs:
        if "=" not in pair.lstrip("="):
            raise InputError(f"--{flag} got {pair!r}.", f"Write --{flag} KEY=VALUE KEY=VALUE.")
    return dict(pair.split("=", 1) for pair in pairs)


def options(kind: Any) -> tuple[Any, ...]:
    """The members of a union, or else `kind` alone."""
    return typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, types.UnionType) else (kind,)


def is_list(kind: Any) -> bool:
    return any(typing.get_origin(one) in (tuple, list) for one in options(kind))


def is_plain(kind: Any) -> bool:
    """Whether `kind` is text, a number, a boolean, a choice of words, or a tuple of any length of these."""
    kinds = [one for one in options(kind) if one is not types.NoneType]
    if len(kinds) == 1 and typing.get_origin(kinds[0]) is tuple:
        return typing.get_args(kinds[0])[1:] == (...,) and is_plain(typing.get_args(kinds[0])[0])
    return all(one in (str, int, float, bool) or _choices([one]) for one in kinds)


def _choices(kinds: Sequence[Any]) -> list[str]:
    values = [value for kind in kinds if typing.get_origin(kind) is typing.Literal for value in typing.get_args(kind)]
    return values if all(isinstance(value, str) for value in values) else []


def _scalar(name: str, value: Any, kinds: Sequence[Any]) -> Any:
    choices = _choices(kinds)
    if isinstance(value, str):
        for choice in [value] if value in choices else choices:
            if choice.lower() == value.lower():
                return choice
    for kind in kinds:
        with suppress(ValueError, OverflowError):
            if (converted := _as(kind, value)) is not None:
                return converted
    shown = repr(value) if len(repr(value)) < 80 else f"a {type(value).__name__}"
    if choices:
        fix = f"{did_you_mean(str(value).lower(), choices)} Give one of: {', '.join(choices)}.".strip()
    elif bool in kinds:
        fix = f"Write --{name} true or --{name} false."
    else:
        fix = "Give a number." if float in kinds else "Give a whole number." if int in kinds else "Give a string."
    raise InputError(f"--{name} got {shown}.", fix)


def _as(kind: Any, value: Any) -> Any:
    """`value` as one of the four simple types, or None if it is of another sort."""
    if kind is bool:
        return _BOOLEANS.get(str(value).lower())
    if kind is str:
        return as_word(value) if isinstance(value, str | os.PathLike) else None
    if kind not in (int, float) or isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        return None
    if kind is float:
        return float(value)
    with suppress(ValueError):
        return int(str(value))
    return int(float(value)) if math.isfinite(float(value)) and float(value).is_integer() else None

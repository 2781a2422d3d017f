"""The metrics json and json_valid."""

import json
from decimal import Decimal
from typing import Any

_INVALID = object()


def equal(reply: str, reference: str) -> bool | None:
    """The whole reply is JSON, with the reference's data. Spacing and the order of keys do not count."""
    wanted = _parsed(reference)
    return None if wanted is _INVALID else same(_parsed(reply), wanted)


def valid(reply: str, reference: str) -> bool | None:
    return None if _parsed(reference) is _INVALID else _parsed(reply) is not _INVALID


def same(one: Any, other: Any) -> bool:
    """Equality as in JSON, where 1 is 1.0 but is not true."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same, one, other))
    return isinstance(one, bool) == isinstance(other, bool) and bool(one == other)


def _parsed(text: str) -> Any:
    try:
        # Python's reader would take NaN and Infinity, which `int` refuses.
        return json.loads(text.strip(), parse_float=Decimal, parse_constant=int)
    except (ValueError, ArithmeticError, RecursionError):
        return _INVALID

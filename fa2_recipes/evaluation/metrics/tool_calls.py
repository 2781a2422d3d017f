"""The metric tool_call: the answer calls the reference's tools with the reference's arguments, in any order.

Each family of models spells calls in its own way. An answer is read by the parser that can read its reference.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

from fa2_recipes.evaluation.metrics.json_data import same
from fa2_recipes.evaluation.metrics.metric import Attempt, Metric

Calls = list[tuple[str, Any]]
"""The name and the arguments of each call."""
Parser = Callable[[str], Calls]

_NAME_BEFORE = re.compile(r"\[TOOL_CALLS\]([^\[\s]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\Z")  # Mistral


def _is_right(attempt: Attempt) -> bool:
    reply = attempt.reply or attempt.last_call
    if parse := _parser_for(attempt):
        left = parse(reply)
        for name, arguments in parse(attempt.reference):
            at = next((at for at, call in enumerate(left) if call[0] == name and same(call[1], arguments)), None)
            if at is None:
                return False
            del left[at]
        return not left
    if "tool_calls" in attempt.question.reference:
        return reply.split() == attempt.reference.split()
    # The reference answers in words, so any call is wrong.
    return not has_call(reply)


def has_call(text: str) -> bool:
    """Whether `text` holds a call in any known spelling."""
    return any(parse(text) for parse in _parsers())


def _parser_for(attempt: Attempt) -> Parser | None:
    known = [call["function"] for call in attempt.question.reference.get("tool_calls", ())]
    for parse in _parsers():
        calls = parse(attempt.reference)
        if calls and (not known or _outline(calls) == _outline([(one["name"], one["arguments"]) for one in known])):
            return parse
    return None


def _outline(calls: Calls) -> list[tuple[str, Any]]:
    """The names of the tools and of their arguments. Some spellings do not keep the types of the values."""
    return [(name, sorted(arguments) if isinstance(arguments, dict) else None) for name, arguments in calls]


@cache
def _parsers() -> list[Parser]:
    from trl import chat_template_utils

    templates = (value for value in vars(chat_template_utils).values() if isinstance(value, dict))
    return [_json_calls, *(partial(_by_template, one) for one in templates if "tool_calls" in one.get("fields", ()))]


def _by_template(template: dict[str, Any], text: str) -> Calls:
    """The calls that transformers finds with one of TRL's response templates."""
    from transformers.utils.chat_parsing import parse_response

    try:
        calls = parse_response(text, template, prefix="").get("tool_calls") or ()
        return [(call["function"]["name"], call["function"].get("arguments") or {}) for call in calls]
    except (ValueError, TypeError, KeyError, RecursionError):
        return []


def _json_calls(text: str) -> Calls:
    """The JSON objects with a name and arguments, whatever stands around them."""
    calls, decoder, at = [], json.JSONDecoder(), 0
    while (start := text.find("{", at)) >= 0:
        try:
            found, at = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            at = start + 1
            continue
        if named := _NAME_BEFORE.search(text, 0, start):
            calls.append((named[1], found))
            continue
        found = inner if isinstance(inner := found.get("function"), dict) else found
        arguments = found.get("arguments", found.get("parameters"))
        if isinstance(found.get("name"), str) and arguments is not None:
            with suppress(ValueError, TypeError):
                arguments = json.loads(arguments)  # OpenAI's format has them as a string.
            calls.append((found["name"], arguments))
    return calls


METRIC = Metric(
    "tool_call",
    lambda attempts: [float(_is_right(attempt)) for attempt in attempts],
    needs="a tool call",
    fits=lambda attempt: "tool_calls" in attempt.question.reference or _parser_for(attempt) is not None,
)

"""Brings the many spellings of a message into the one that chat templates read."""

import ast
import datetime
import decimal
import json
import math
import re
import warnings
from typing import Any

from fa2_recipes.data.layouts.columns import fold
from fa2_recipes.data.readers import json_rows
from fa2_recipes.data.rows import MAX_CHARACTERS, MAX_DEPTH, MAX_MESSAGES, BadRow, Message, too_deep, too_large

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "functioncall"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "functionresponse"), "tool"),
}
_CONTENT = ("content", "value", "text", "parts")
_REASONING = ("reasoningcontent", "reasoning", "thinking")
_OTHER_KEYS = {"role", "from", "weight", "name", "toolcalls", "functioncall", "toolcallid", *_REASONING}
_SURROGATE = re.compile("[\ud800-\udfff]")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def text(value: Any, what: str) -> str:
    """A cell as the text that was typed. An absent one is empty."""
    if isinstance(value, str):
        if len(value) > MAX_CHARACTERS:
            raise too_large()
        if not value.isascii() and (found := _SURROGATE.search(value)):
            near = value[max(0, found.start() - 20) : found.start()]
            cause = f"{what} holds a damaged character, or one in another encoding, after {near!r}"
            raise BadRow(cause, "Mend the character, and save the file as UTF-8.")
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    if isinstance(value, bytes):
        return text(value.decode("utf-8", "surrogateescape"), what)
    kind = "an object" if isinstance(value, dict) else f"a {type(value).__name__}"
    raise BadRow(f"{what} holds {kind}, not text or messages", "Write it as a string, or as messages with roles.")


def checked(value: Any, what: str, depth: int = 0) -> Any:
    """Free-form JSON, such as a tool's schema, within the limits."""
    if depth > MAX_DEPTH:
        raise too_deep()
    if isinstance(value, dict):
        return {text(key, what): checked(item, what, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [checked(item, what, depth + 1) for item in value]
    return value if value is None or isinstance(value, int | float) else text(value, what)


def unspell(cell: str, what: str) -> Any:
    """The list or object in a cell, written as JSON or as Python prints it."""
    try:
        return json_rows.parse(cell)
    except BadRow as error:
        # NumPy prints an array of objects without commas.
        spelled = cell.strip().replace("}\n {", "}, {")
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(spelled)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise BadRow(f"in {what}, {error.cause}", error.fix) from error


def conversation(value: Any, what: str) -> list[Message]:
    """A list of messages, from a list, a single message, or either one spelled out in a cell."""
    if isinstance(value, str):
        value = (transcript(value, what) or unspell(value, what)) if value.strip() else None
    if value is None:
        return []
    items = [value] if isinstance(value, dict) else value
    if not isinstance(items, list):
        raise BadRow(f"{what} holds no list of messages", 'Write [{"role": "user", "content": "..."}, ...].')
    if len(items) > MAX_MESSAGES:
        raise BadRow(f"{what} has more than the limit of {MAX_MESSAGES:,} messages", "Split it into several rows.")
    messages = [_message(item, f"message {number} of {what}") for number, item in enumerate(items, 1)]
    return [message for message in messages if message["role"] != "system" or message["content"].strip()]


def transcript(value: str, what: str) -> list[Message]:
    """The turns of "Human: ... Assistant: ..." text, or none if `value` is not such text."""
    if not value.lstrip().startswith("Human:") or "\n\nAssistant:" not in value:
        return []
    parts = _SPEAKER.split(value)[1:]
    return conversation([{"role": r, "content": c} for r, c in zip(parts[::2], parts[1::2], strict=True)], what)


def _message(item: Any, what: str) -> Message:
    if not isinstance(item, dict):
        raise BadRow(f"{what} is not an object", 'Write each message as {"role": "user", "content": "..."}.')
    fields = {fold(str(key)): value for key, value in item.items() if value is not None}
    speaker = text(fields.get("role", fields.get("from")), what)
    if not speaker:
        raise BadRow(f"{what} has no role; its keys are {', '.join(map(repr, item))}", "Give it a `role`.")
    if (role := _ROLES.get(fold(speaker))) is None:
        raise BadRow(f"{what} has the unknown role {speaker[:40]!r}", "Use system, user, assistant or tool.")
    content = next((fields[key] for key in _CONTENT if key in fields), None)
    calls = fields.get("toolcalls") or fields.get("functioncall")
    if content is None and not calls and fields.keys() - _OTHER_KEYS and "content" not in item:
        raise BadRow(f"{what} has no content; its keys are {', '.join(map(repr, item))}", "Name its text `content`.")
    if fold(speaker) == "functioncall":
        content, calls = None, content
    message: Message = {"role": role, "content": ""}
    if role == "tool" and isinstance(content, dict | list) and not _is_parts(content):
        message["content"] = json.dumps(checked(content, what), ensure_ascii=False)
    elif isinstance(content, list):
        _join_parts(message, content, what)
    else:
        message["content"] = text(content, what)
    if len(fields) > 2 or calls or content is None:
        _add_extras(message, fields, calls, what)
    return message


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content)


def _join_parts(message: Message, parts: list[Any], what: str) -> None:
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        kind = part.get("type") or ("text" if "text" in part else ", ".join(map(str, part)))
        if kind in ("text", "input_text", "output_text") and part.keys() & {"text", "value", "content"}:
            key, value = "content", part.get("text", part.get("value", part.get("content")))
        elif kind in ("thinking", "reasoning"):
            key, value = "reasoning_content", part.get(kind) or part.get("text")
        else:
            raise BadRow(f"{what} has a part of type {str(kind)[:40]!r} and no text in it", "Keep only text parts.")
        message[key] = message.get(key, "") + text(value, what)


def _add_extras(message: Message, fields: dict[str, Any], calls: Any, what: str) -> None:
    for key, name in (("name", "name"), ("toolcallid", "tool_call_id")):
        if value := text(fields.get(key), what):
            message[name] = value
    if message["role"] != "assistant":
        return
    if reasoning := text(next((fields[key] for key in _REASONING if key in fields), None), what):
        message["reasoning_content"] = reasoning
    if calls:
        calls = unspell(calls, what) if isinstance(calls, str) else calls
        message["tool_calls"] = [_call(call, what) for call in (calls if isinstance(calls, list) else [calls])]
    weight = text(fields.get("weight", 1), what)
    if weight in ("0", "0.0", "false"):
        message["weight"] = 0
    elif weight not in ("1", "1.0", "true"):
        raise BadRow(f"{what} has the weight {weight[:40]}", "Give 0 to leave a turn out of the loss, or 1.")


def _call(call: Any, what: str) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise BadRow(f"{what} has a tool call without a name", 'Write {"function": {"name": ..., "arguments": ...}}.')
    arguments = function.get("arguments") or function.get("parameters") or {}
    if isinstance(arguments, str):
        # OpenAI's format spells the arguments out, and templates would quote that string a second time.
        arguments = unspell(arguments, f"the arguments of {what}")
    function = {"name": text(function["name"], what), "arguments": checked(arguments, what)}
    return {"type": "function", "function": function} | ({"id": text(call["id"], what)} if call.get("id") else {})

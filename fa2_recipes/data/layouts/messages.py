"""Brings the many spellings of a message into one form: a role, text, reasoning and tool calls."""

import re
from typing import Any

from fa2_recipes.data.layouts import labels, masks, media, parts, tools
from fa2_recipes.data.layouts.cells import fold, folded, text, unspell
from fa2_recipes.data.rows import MAX_MESSAGES, BadRow, Findings, Message

# All names here are folded.
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "chatbot", "bot", "model", "ai", *parts.CALL, *parts.REASONING), "assistant"
    ),
    **dict.fromkeys(("tool", "function", "observation", "ipython", *parts.RESULT), "tool"),
}
_CONTENT = ("content", "value", "text", "parts", "message")
_ROLE_KEYS = ("role", "from", "author", "speaker")
_REASONING = ("reasoningcontent", "reasoning", "thinking", "thought", "think", "thoughts", "reasoningdetails")
_KEYS = {"role", "from", "name", "toolcalls", "functioncall", "toolcallid", "channel", "image", "images"}
_KEYS |= {*_REASONING, *masks.KEYS}
# The keys of an exchange, which holds a question and its answer in one object.
_EXCHANGE = {
    "system": ("system",),
    "user": ("human", "user", "question", "prompt", "query", "instruction", "input"),
    "assistant": ("assistant", "gpt", "bot", "answer", "response", "output"),
}
_AS_STRING = "JSON that the model is to read or write goes into a string."
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def conversation(value: Any, what: str, found: Findings) -> list[Message]:
    """A list of messages, from a list, a single message, or either one spelled out in a cell."""
    if isinstance(value, str):
        value = (transcript(value, what) or _spelled(value, what)) if value.strip() else None
    if value is None:
        return []
    items = [value] if isinstance(value, dict) else value
    if not isinstance(items, list):
        raise BadRow(f"{what} holds no list of messages", 'Write [{"role": "user", "content": "..."}, ...].')
    if len(items) > MAX_MESSAGES:
        raise BadRow(f"{what} has more than the limit of {MAX_MESSAGES:,} messages", "Split it into several rows.")
    chat: list[Message] = []
    for number, item in enumerate(items, 1):
        _add(chat, item, f"message {number} of {what}", found)
    return [message for message in chat if message["role"] != "system" or message["content"].strip()]


def _spelled(cell: str, what: str) -> Any:
    if not cell.lstrip().startswith(("[", "{", "(")):
        fix = "Write messages with a role and a content. If the text is the question, give --columns prompt=COLUMN."
        raise BadRow(f"{what} holds plain text, and no list of messages", fix)
    return unspell(cell, what)


def transcript(value: str, what: str) -> list[Message]:
    """The turns of "Human: ... Assistant: ..." text, or none if `value` is not such text."""
    if not value.lstrip().startswith("Human:") or "\n\nAssistant:" not in value:
        return []
    said = _SPEAKER.split(value)[1:]
    turns = [{"role": role, "content": content} for role, content in zip(said[::2], said[1::2], strict=True)]
    return conversation(turns, what, Findings())


def _add(chat: list[Message], item: Any, what: str, found: Findings) -> None:
    """Appends the messages that `item` stands for."""
    if not isinstance(item, dict):
        fix = 'Write each message as {"role": "user", "content": "..."}.'
        raise BadRow(f"{what} is not an object", f"{fix} {_AS_STRING}")
    is_plain = len(item) == 2 and isinstance(item.get("content"), str) and item.get("role") in ("user", "assistant")
    if is_plain:
        _append(chat, {"role": item["role"], "content": text(item["content"], what)})
        return
    fields = folded(item)
    content_key = next((key for key in _CONTENT if key in fields), "content")
    # Beside an exchange, `author` names a person.
    role_key = next((key for key in _ROLE_KEYS[: 4 if content_key in fields else 2] if key in fields), "role")
    if not (speaker := text(fields.get(role_key), what)):
        for turn in _with_roles(item, fields, what):
            _add(chat, turn, what, found)
        return
    if (role := _ROLES.get(kind := fold(speaker))) is None:
        raise BadRow(f"{what} has the unknown role {speaker[:40]!r}", "Use system, user, assistant or tool.")
    content, calls = fields.get(content_key), fields.get("toolcalls") or fields.get("functioncall")
    unknown = [str(key) for key in item if fold(str(key)) in fields.keys() - _KEYS - {role_key, content_key}]
    if content is None and not calls and unknown and "content" not in item:
        raise BadRow(f"{what} has no content; its keys are {', '.join(map(repr, item))}", "Name its text `content`.")
    found.unused_keys += [key for key in unknown if not masks.may_judge(key) or labels.meaning(item[key]) is None]
    if kind in parts.CALL:
        content, calls = None, calls or content
    elif kind in parts.REASONING or (role == "assistant" and fields.get("channel") == "analysis" and not calls):
        content = [{"reasoning": content}]

    message: Message = {"role": role, "content": ""}
    results = []
    if role == "tool" and not _has_typed_parts(content):
        message["content"] = tools.result_text(content, what)
    elif isinstance(content, list):
        results = parts.read(message, content, what, found)
    else:
        message["content"] = text(content, what)
    media.of_message(fields, message, what)
    _add_extras(message, fields, calls, what)
    if role == "assistant":
        if masks.is_masked(item, what, found):
            message["weight"] = 0
        _append(chat, message, continues=kind in parts.CALL)
        chat += results
    else:  # Anthropic, Bedrock and Vertex send tool results as parts of a user's message.
        chat += results + [message] * bool(message["content"] or not results)


def _has_typed_parts(content: Any) -> bool:
    """Whether a tool's message holds parts, and not a result that happens to be a list."""
    return isinstance(content, list) and all(
        isinstance(part, dict)
        and (parts.kind_of(part) in (*parts.TEXT, *parts.RESULT) or media.is_part(part, strictly=True))
        for part in content
    )


def _with_roles(item: dict[str, Any], fields: dict[str, Any], what: str) -> list[Message]:
    """The messages behind an object without a role: an item of OpenAI's Responses format, or an exchange."""
    if "type" in fields and (kind := parts.kind_of(item)) in (*parts.CALL, *parts.RESULT, *parts.REASONING):
        return [{"role": kind, "content": item if kind in parts.REASONING else [item]}]
    if "parts" in fields:  # Vertex may leave out the role of a question or of a tool's result.
        return [item | {"role": "user"}]
    keys = {role: [key for key in names if key in fields] for role, names in _EXCHANGE.items()}
    is_one_turn = len(fields.keys() - masks.KEYS) == 1 and any(keys.values())
    if not (is_one_turn or len(keys["user"]) == len(keys["assistant"]) == 1):
        fix = f"Give it a `role`. {_AS_STRING}"
        raise BadRow(f"{what} has no role; its keys are {', '.join(map(repr, item))}", fix)
    turns = [{"role": role, "content": fields[key]} for role, names in keys.items() for key in names]
    taken = {key for names in keys.values() for key in names} | {"role", "from"}
    turns[-1] = {key: value for key, value in item.items() if fold(str(key)) not in taken} | turns[-1]
    return turns


def _add_extras(message: Message, fields: dict[str, Any], calls: Any, what: str) -> None:
    for key, name in (("name", "name"), ("toolcallid", "tool_call_id")):
        if value := text(fields.get(key), what):
            message[name] = value
    if message["role"] != "assistant":
        return
    thoughts = (fields[key] for key in _REASONING if key in fields and not isinstance(fields[key], bool))
    if reasoning := next(filter(None, (parts.reasoning(thought, what) for thought in thoughts)), ""):
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = tools.calls(calls, what)


def _append(chat: list[Message], message: Message, continues: bool = False) -> None:
    """Some formats give an answer's reasoning, its words and each of its calls a message. They make one turn."""
    last = chat[-1] if chat and chat[-1]["role"] == "assistant" == message["role"] else None
    if last and (continues or ("reasoning_content" in last and not last["content"] and "tool_calls" not in last)):
        keys = message.keys() & last.keys() & {"content", "reasoning_content", "tool_calls"}
        last |= message | {key: last[key] + message[key] for key in keys}
    else:
        chat.append(message)

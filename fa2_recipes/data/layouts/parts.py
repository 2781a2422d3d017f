"""Reads content that is a list of typed parts, as OpenAI, Anthropic, Bedrock and Vertex write it."""

from typing import Any

from fa2_recipes.data.layouts import masks, media, tools
from fa2_recipes.data.layouts.cells import first, fold, folded, text
from fa2_recipes.data.rows import MAX_DEPTH, BadRow, Findings, Message

# Folded names, which stand as a part's `type` or as its one key.
TEXT = ("text", "inputtext", "outputtext")
REASONING = ("reasoningcontent", "reasoning", "thinking", "thought", "think", "reasoningtext")
CALL = ("toolcall", "toolcalls", "tooluse", "functioncall")
RESULT = ("toolresult", "toolresponse", "functionresponse", "functioncalloutput")
_UNREADABLE = ("redactedthinking", "cachepoint")
_VALUE = ("text", "value", "content")


def kind_of(part: Any) -> str:
    fields = folded(part) if isinstance(part, dict) else {"text": part}
    if "type" in fields:
        return fold(str(fields["type"]))
    if "text" in fields and fields.get("thought") is True:  # Vertex
        return "thought"
    return next((key for key in (*TEXT, *CALL, *RESULT, *REASONING, *_UNREADABLE) if key in fields), "")


def read(message: Message, parts: list[Any], what: str, found: Findings) -> list[Message]:
    """Adds the text, images, reasoning and calls in `parts` to `message`. Returns the tool results among them."""
    results = []
    for part in parts:
        kind, fields = kind_of(part), folded(part) if isinstance(part, dict) else {"text": part}
        inner = first(fields, kind, "value")
        if kind in TEXT and (not isinstance(part, dict) or part.keys() & _VALUE or "text" in fields):
            message["content"] += text(first(fields, *_VALUE), what)
        elif media.is_part(part):
            media.add_part(message, part, found)
        elif kind in REASONING:
            message["reasoning_content"] = message.get("reasoning_content", "") + reasoning(part, what)
        elif kind in CALL and message["role"] == "assistant":
            call = part if fields.keys() & {"name", "toolname", "function"} else first(fields, kind, *_VALUE)
            message["tool_calls"] = [*message.get("tool_calls", ()), *tools.calls(call, what)]
        elif kind in RESULT:
            results.append(
                _result(folded(inner) if kind in fields and isinstance(inner, dict) else fields, what, found)
            )
        elif kind not in _UNREADABLE:
            name = str(fields.get("type") or ", ".join(map(str, part)))
            raise BadRow(
                f"{what} has a part of type {name[:40]!r} and no text in it", "Keep only text and image parts."
            )
        if message["role"] == "assistant" and isinstance(part, dict) and masks.is_masked(part, what, found):
            message["weight"] = 0
            found.notes.add("a part of an answer is marked as not to be trained, so that whole answer is not")
    return results


def _result(fields: dict[str, Any], what: str, found: Findings) -> Message:
    content = first(fields, "content", "output")
    if not (isinstance(content, list) and any(media.is_part(part, strictly=True) for part in content)):
        return tools.result(fields, what)
    message = tools.result(fields | {"content": ""}, what)
    read(message, content, what, found)
    return message


def reasoning(value: Any, what: str, depth: int = 0) -> str:
    """The text of a reasoning part, which Bedrock, Mistral and OpenAI each nest in their own way."""
    if isinstance(value, list) and depth < MAX_DEPTH:
        return "".join(reasoning(item, what, depth + 1) for item in value)
    if isinstance(value, dict) and depth < MAX_DEPTH:
        candidates = map(folded(value).get, (*REASONING, *_VALUE, "summary"))
        return reasoning(next((one for one in candidates if one and one is not True), None), what, depth + 1)
    return text(value, what)

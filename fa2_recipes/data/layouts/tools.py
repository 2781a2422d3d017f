"""Reads tool schemas, calls and results in each vendor's spelling, and gives them OpenAI's."""

import json
from typing import Any

from fa2_recipes.data.layouts.cells import checked, first, folded, text, unspell
from fa2_recipes.data.rows import BadRow, Message

_IDS = ("callid", "toolcallid", "tooluseid", "id")


def schemas(cell: Any) -> list[Any] | None:
    """The tools that a row offers."""
    if isinstance(cell, str):
        cell = unspell(cell, "the tools") if cell.strip() else None
    if isinstance(cell, dict):  # One tool, or Bedrock's toolConfig.
        cell = cell.get("tools", [cell] if cell else [])
    if not cell:
        return None
    if not isinstance(cell, list) or not all(isinstance(tool, dict) for tool in cell):
        raise BadRow("the tools are not a list of JSON schemas", 'Write [{"type": "function", "function": {...}}].')
    declared = (one for tool in cell for one in folded(tool).get("functiondeclarations", [tool]))  # Vertex
    return checked([_schema(tool) for tool in declared], "the tools")


def _schema(tool: Any) -> Any:
    if not isinstance(tool, dict) or "function" in tool:
        return tool
    function = dict(spec if isinstance(spec := tool.get("toolSpec"), dict) else tool)
    for key in function.keys() & {"inputSchema", "input_schema"}:  # Bedrock and Anthropic
        schema = function.pop(key)
        function["parameters"] = schema.get("json", schema) if isinstance(schema, dict) else schema
    return {"type": "function", "function": function}


def calls(value: Any, what: str) -> list[dict[str, Any]]:
    """One call or a list of them, which may be spelled out as JSON."""
    if isinstance(value, str):
        value = unspell(value.strip().removeprefix("<tool_call>").removesuffix("</tool_call>"), what)
    return [_call(call, what) for call in (value if isinstance(value, list) else [value])]


def _call(call: Any, what: str) -> dict[str, Any]:
    fields = folded(call) if isinstance(call, dict) else {}
    function = folded(inner) if isinstance(inner := fields.get("function"), dict) else fields
    if not (name := first(function, "name", "toolname")):
        raise BadRow(f"{what} has a tool call without a name", 'Write {"function": {"name": ..., "arguments": ...}}.')
    arguments: Any = next(filter(None, map(function.get, ("arguments", "parameters", "args", "input"))), {})
    if isinstance(arguments, str):
        # OpenAI's format spells the arguments out, and templates would quote that string a second time.
        arguments = unspell(arguments, f"the arguments of {what}")
    function = {"name": text(name, what), "arguments": checked(arguments, what)}
    identifier = text(first(fields, *_IDS), what)
    return {"type": "function", "function": function} | ({"id": identifier} if identifier else {})


def result(fields: dict[str, Any], what: str) -> Message:
    """The tool message for a result that came as a part of another message. `fields` has folded keys."""
    content = result_text(first(fields, "content", "response", "output", "result", "value", "text"), what)
    about = {"name": text(fields.get("name"), what), "tool_call_id": text(first(fields, *_IDS), what)}
    return {"role": "tool", "content": content} | {key: value for key, value in about.items() if value}


def result_text(content: Any, what: str) -> str:
    """What a tool gave back: text, parts that hold text or JSON, or any other JSON."""
    if isinstance(content, list) and all(isinstance(part, dict) and part.keys() & {"text", "json"} for part in content):
        return "".join(result_text(first(part, "text", "json"), what) for part in content)
    if isinstance(content, dict | list):
        return json.dumps(checked(content, what), ensure_ascii=False)
    return text(content, what)

"""Turns a row of any layout into a chat, a pair or raw text."""

import re
from typing import Any

from fa2_recipes.data.layouts import messages
from fa2_recipes.data.layouts.columns import Columns, Layout, example, is_answer
from fa2_recipes.data.readers.json_rows import is_message
from fa2_recipes.data.rows import BadRow, Chat, Dropped, Example, Message, Pair, Row

_SPELLED_MESSAGES = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|from|content|value|messages)["']\s*:""")
_HAS_SPEAKER = re.compile(r"""["'](role|from)["']\s*:""")


def recognise(row: Row, columns: Columns) -> tuple[Layout, dict[str, Any]]:
    """A row's layout, and its cell for each role."""
    value = row.value
    if isinstance(value, BadRow):
        raise value
    if isinstance(value, list) and value and is_message(value[0]):
        value = {"messages": value}
    if not isinstance(value, dict):
        raise BadRow("the row is not an object with named columns", 'Write it as {"prompt": "...", "answer": "..."}.')
    try:
        # A table that mixes layouts has nulls in the columns of the others.
        layout = columns.layout(tuple(name for name, cell in value.items() if cell is not None))
    except BadRow:
        layout = columns.layout(tuple(value))
    if columns.task == "sft" and "messages" in layout.columns and any(map(is_answer, layout.unused)):
        name = layout.columns["messages"]
        if [turn["role"] for turn in messages.conversation(value[name], repr(name))[-1:]] != ["assistant"]:
            layout = columns.layout(tuple(value), True)
    cells = {role: value[name] for role, name in layout.columns.items()}
    if row.flat:
        for role in cells.keys() & {"prompt", "input", "answer", "chosen", "rejected"}:
            if _SPELLED_MESSAGES.match(cells[role]) and _HAS_SPEAKER.search(cells[role]):
                cells[role] = messages.unspell(cells[role], repr(layout.columns[role]))
    return layout, cells


def build(layout: Layout, cells: dict[str, Any]) -> Example:
    """Raises BadRow or Dropped."""
    names = {role: repr(name) for role, name in layout.columns.items()}
    if "text" in cells:
        if not (text := messages.text(cells["text"], names["text"])).strip():
            raise Dropped("empty text")
        return text
    for role in ("prompt", "input"):
        if isinstance(request := cells.get(role), dict) and "messages" in request:  # OpenAI's preference format
            cells = {"tools": request.get("tools")} | cells | {role: request["messages"]}
    prompt = _prompt(cells, names)
    tools = _tools(cells.get("tools"))
    if "messages" in cells and cells.keys() & {"answer", "chosen"} and prompt and prompt[-1]["role"] == "assistant":
        prompt.pop()  # The answer's own column takes the place of the one in the chat.
    if "chosen" in cells:
        return _pair(prompt, cells, names, layout, tools)
    chat = prompt
    if "answer" in cells:
        chat = _continued(prompt, cells, names, "answer", layout)
        if reasoning := messages.text(cells.get("reasoning"), "the reasoning"):
            chat[-1]["reasoning_content"] = reasoning
    chat = _with_system(chat, cells, names)
    _require_substance(chat)
    return Chat(chat, tools)


def _prompt(cells: dict[str, Any], names: dict[str, str]) -> list[Message]:
    if "messages" in cells:
        return messages.conversation(cells["messages"], names["messages"])
    turns = _history(cells["history"], names["history"]) if cells.get("history") else []
    parts = []
    for role in ("prompt", "input", "context"):
        if isinstance(cell := cells.get(role), list | dict):
            turns += messages.conversation(cell, names[role])
        elif (part := messages.text(cell, names.get(role, ""))).strip():
            if part.rstrip().endswith("\n\nAssistant:") and (spoken := messages.transcript(part, names[role])):
                turns += spoken[:-1]
            else:
                parts.append(part)
    if parts and turns and turns[-1]["role"] == "user":
        turns[-1]["content"] = "\n\n".join([turns[-1]["content"], *parts])
    elif parts:
        turns.append({"role": "user", "content": "\n\n".join(parts)})
    return turns


def _history(cell: Any, what: str) -> list[Message]:
    """Earlier turns, as messages or as [question, answer] lists."""
    cell = messages.unspell(cell, what) if isinstance(cell, str) else cell
    if isinstance(cell, list) and all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in cell):
        cell = [{"role": r, "content": c} for turn in cell for r, c in zip(("user", "assistant"), turn, strict=True)]
    return messages.conversation(cell, what)


def _tools(cell: Any) -> list[Any] | None:
    if isinstance(cell, str):
        cell = messages.unspell(cell, "the tools") if cell.strip() else None
    if not cell:
        return None
    tools = [cell] if isinstance(cell, dict) else cell
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("the tools are not a list of JSON schemas", 'Write [{"type": "function", "function": {...}}].')
    tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return messages.checked(tools, "the tools")


def _continued(
    prompt: list[Message], cells: dict[str, Any], names: dict[str, str], role: str, layout: Layout
) -> list[Message]:
    """The whole chat that ends in the answer in `role`, which may repeat the prompt."""
    cell, what = cells[role], names[role]
    if isinstance(cell, list | dict):
        turns = messages.conversation(cell, what) or [{"role": "assistant", "content": ""}]
    else:
        answer = messages.text(cell, what)
        turns = [] if prompt and not answer.startswith("\n\nHuman:") else messages.transcript(answer, what)
        turns = turns or [{"role": "assistant", "content": answer}]
    if turns[0]["role"] == "assistant":
        if not cells.keys() & {"messages", "prompt", "input", "context"}:
            fix = f"Name it, as in: {example(['prompt'], layout.unused)}."
            others = f" (the other columns: {', '.join(map(repr, layout.unused[:20]))})" if layout.unused else ""
            raise BadRow(f"{what} holds only an answer, and no column is known to hold the question{others}", fix)
        if not prompt:
            raise Dropped("empty question")
        return prompt + turns
    asked = [turn["content"].strip() for turn in turns if turn["role"] == "user"]
    if not all(any(turn["content"].strip() in one for one in asked) for turn in prompt if turn["role"] == "user"):
        raise BadRow(f"{what} is a whole chat, but its question is not the row's prompt", "Keep the question once.")
    system = prompt[:1] if prompt and prompt[0]["role"] == "system" != turns[0]["role"] else []
    return system + turns


def _with_system(chat: list[Message], cells: dict[str, Any], names: dict[str, str]) -> list[Message]:
    system = messages.text(cells.get("system"), names.get("system", ""))
    if not system.strip():
        return chat
    if not chat or chat[0]["role"] != "system":
        return [{"role": "system", "content": system}, *chat]
    if chat[0]["content"].strip() != system.strip():
        raise BadRow(f"{names['system']} and the first message give different system prompts", "Keep one of them.")
    return chat


def _require_substance(chat: list[Message]) -> None:
    answers = [at for at, turn in enumerate(chat) if turn["role"] == "assistant" and "weight" not in turn]
    if not answers:
        raise Dropped("no answer")
    if not all(chat[at]["content"].strip() or "tool_calls" in chat[at] for at in answers):
        raise Dropped("empty answer")
    before = chat[: answers[-1]]
    if all(turn["role"] == "assistant" for turn in before) or not all(
        turn["content"].strip() for turn in before if turn["role"] == "user"
    ):
        raise Dropped("empty question")


def _pair(
    prompt: list[Message], cells: dict[str, Any], names: dict[str, str], layout: Layout, tools: list[Any] | None
) -> Pair:
    chosen, rejected = (
        _with_system(_continued(prompt, cells, names, role, layout), cells, names) for role in ("chosen", "rejected")
    )
    for chat in (chosen, rejected):
        if chat[-1]["role"] != "assistant":
            raise Dropped("no answer")
        _require_substance([turn | {"weight": 0} for turn in chat[:-1]] + [chat[-1]])
    if _gist(chosen) == _gist(rejected):
        raise Dropped("chosen equals rejected")
    if _gist(chosen[:-1]) != _gist(rejected[:-1]):
        raise Dropped("chosen and rejected differ before the last answer")
    return Pair(chosen[:-1], chosen[-1], rejected[-1], tools)


def _gist(chat: list[Message]) -> list[Message]:
    return [turn | {"content": turn["content"].strip()} for turn in chat]

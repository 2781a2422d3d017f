"""Compares messages with their rendered text, and says what the template has left out."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from fa2_recipes.data.rows import IMAGE, Message
from fa2_recipes.data.tokens.marks import escaped

LOST_CALL, LOST_RESULT = "drops tool calls", "drops or changes tool turns"


def of_answer(answer: Message, text: str) -> Iterator[str]:
    """Each part of `answer` that its own `text` lacks, as what "the chat template" does."""
    if "reasoning_content" in answer and _lacks(text, answer["reasoning_content"]):
        yield "drops reasoning"
    if _lacks(text, answer["content"]):
        yield "drops the words beside a tool call" if "tool_calls" in answer else "drops or changes assistant turns"
    if _lacks_calls(answer, text):
        yield LOST_CALL


def of_prompt(history: list[Message], tools: list[Any] | None, text: str) -> Iterator[str]:
    """The same for a prompt. Reasoning and the words beside a call do not count: inference leaves them out too."""
    for turn in history:
        if "tool_calls" in turn:
            yield from [LOST_CALL] * _lacks_calls(turn, text)
        elif _lacks(text, turn["content"].rpartition("</think>")[2]):
            yield f"drops or changes {turn['role']} turns"
    if tools and any(_lacks(text, name) for name in _names(tools)):
        yield "drops the list of tools"


def is_shown(answer: Message, text: str) -> bool:
    """False for a bare tool call that the template leaves out: the turn would teach an empty reply."""
    if answer["content"].strip() or "tool_calls" not in answer:
        return bool(text)
    return any(name in text for name in _names(answer["tool_calls"]))


def _lacks(text: str, part: str) -> bool:
    part = part.rpartition(IMAGE)[2].strip()[-200:]
    return part not in text and escaped(part) not in text


def _lacks_calls(answer: Message, text: str) -> bool:
    if "tool_calls" not in answer:
        return False
    # The answer's own words may name the tool.
    for words in (answer["content"], answer.get("reasoning_content", "")):
        text = text.replace(words.strip(), "", 1)
    return any(text.count(name) < count for name, count in Counter(_names(answer["tool_calls"])).items())


def _names(functions: list[Any]) -> list[str]:
    inner = (item.get("function") for item in functions if isinstance(item, dict))
    return [str(function.get("name", "")) for function in inner if isinstance(function, dict)]

"""How a chat template writes tool calls, found by rendering probes, and how to give it calls that it can write."""

import json
import re
from contextlib import suppress
from itertools import chain, groupby, repeat
from operator import itemgetter
from typing import Any

from fa2_recipes.data.layouts import tools
from fa2_recipes.data.rows import BadRow, Message
from fa2_recipes.data.tokens.marks import JOIN, MARK, marked, shared_start
from fa2_recipes.data.tokens.reasoning import Probe

_INLINE = re.compile(r"\s*<tool_call>(.*?)</tool_call>\s*", re.DOTALL)
_WRAPPED_RESULT = re.compile(r"\A\s*<tool_response>\n?((?:(?!</tool_response>).)*?)\n?</tool_response>\s*\Z", re.DOTALL)


class Calls:
    """Brings tool calls into the form that a chat template can write.

    A chat passes through `read` once. Each rendering then calls `written` on its answers, and `joined` on its text.
    """

    def __init__(self, probe: Probe) -> None:
        # Most templates take the arguments as an object, and a few only as a string.
        self._spells_arguments = False
        self._spells_arguments = not probe([self._turn([MARK])])
        rendered = probe([self._turn([MARK])])
        self.rendered = rendered if MARK in rendered else ""
        """A turn that calls the tool named MARK, or "" if the template writes no calls."""
        result = {"role": "tool", "tool_call_id": "call00000", "name": "first", "content": "Result"}
        answered = probe([self._turn(["first"], "Words"), result, {"role": "assistant", "content": "Answer"}])
        writes = bool(self.rendered)
        self.tails = self.rendered.partition(MARK)[2], probe([self._turn([MARK]), result]).partition(MARK)[2]
        """What follows a call's name: in a last answer, and where the result comes next."""
        self._is_one_a_turn = writes and MARK not in probe([self._turn(["first", MARK])])
        self._words_hide_calls = writes and MARK not in probe([self._turn([MARK], "Words")])
        both = self._turn([MARK], "Words") | {"thinking": "Thought"}
        self._joins_thought = writes and not self._words_hide_calls and not probe([both])
        self._wraps_results = "<tool_response>" in answered
        self._reads_inline = writes and not re.search(rf'<tool_call>\s*\{{"name": "{MARK}', self.rendered)
        self._between: str | None = None
        """Where words would follow the tool's result, they get a message of their own, and this is cut out after it."""
        if writes and answered.rfind("Words") > answered.rfind("Result") >= 0:
            plain = probe([{"role": "assistant", "content": "Answer"}])
            call_start = self.rendered[len(shared_start(plain, self.rendered)) :].partition(MARK)[0]
            apart = probe([{"role": "assistant", "content": JOIN}, self._turn([MARK])])
            self._between = apart.partition(JOIN)[2].partition(MARK)[0].removesuffix(call_start)

    def _turn(self, names: list[str], words: str = "") -> Message:
        arguments = '{"a": 1}' if self._spells_arguments else {"a": 1}
        calls = [
            {"id": f"call{at:05}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for at, name in enumerate(names)
        ]
        return {"role": "assistant", "content": words, "tool_calls": calls}

    def read(self, chat: list[Message]) -> list[Message]:
        """`chat` with each call in `tool_calls` and with an id, and with one call a turn if the template wants that."""
        # A prompt that asks for <tool_call> tags means them, whatever the model's own format is.
        if self._reads_inline and not any(
            "<tool_call>" in turn["content"] for turn in chat if turn["role"] == "system"
        ):
            chat = [_with_inline_calls(turn) if turn["role"] == "assistant" else turn for turn in chat]
        done: list[Message] = []
        for role, run in groupby(chat, itemgetter("role")):
            turns = list(run)
            if role == "tool" and self._wraps_results:
                turns = [turn | {"content": _WRAPPED_RESULT.sub(r"\1", turn["content"])} for turn in turns]
            if role == "tool" and done and "tool_calls" in done[-1]:
                answer, results = _with_ids(done.pop(), turns, len(done))
                turns = _one_by_one(answer, results) if self._is_one_a_turn else [answer, *results]
            done += turns
        return [_with_ids(turn, [], at)[0] if "tool_calls" in turn else turn for at, turn in enumerate(done)]

    def written(self, answer: Message) -> list[Message]:
        """An answer with calls, as the messages from which the template writes the most of it."""
        calls, words = answer["tool_calls"], answer["content"]
        if self._spells_arguments:
            calls = [call | {"function": _spelled(call["function"])} for call in calls]
        bare = answer | {"tool_calls": calls, "content": ""}
        if not words or self._words_hide_calls:
            return [bare]
        if self._joins_thought and "reasoning_content" in answer:
            return [bare | {"reasoning_content": f"{answer['reasoning_content']}\n\n{words}"}]
        if self._between is not None:
            bare.pop("reasoning_content", None)
            return [
                {key: answer[key] for key in answer.keys() - {"tool_calls"}} | {"content": marked(words, JOIN)},
                bare,
            ]
        return [bare | {"content": words}]

    def joined(self, text: str) -> str:
        """Rendered text in which each answer that `written` gave as two messages is one turn again."""
        return text if self._between is None else text.replace(JOIN + self._between, "").replace(JOIN, "")


def _spelled(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}


def _with_inline_calls(answer: Message) -> Message:
    """`answer` with the <tool_call> blocks that end its text as calls. Blocks that hold no JSON call stay text."""
    words, tag, rest = answer["content"].partition("<tool_call>")
    if tag and "tool_calls" not in answer and not _INLINE.sub("", tag + rest):
        with suppress(BadRow):
            calls = [call for block in _INLINE.findall(tag + rest) for call in tools.calls(block, "an answer")]
            return answer | {"content": words.rstrip(), "tool_calls": calls} if calls else answer
    return answer


def _with_ids(answer: Message, results: list[Message], number: int) -> tuple[Message, list[Message]]:
    """Gives ids to calls that lack them, and pairs such calls with their results in order."""
    calls = [
        call if "id" in call else call | {"id": result.get("tool_call_id", f"c{number % 10_000:04}n{at:03}")}
        for at, (call, result) in enumerate(zip(answer["tool_calls"], chain(results, repeat({})), strict=False))
    ]
    paired = [{"tool_call_id": call["id"]} | result for call, result in zip(calls, results, strict=False)]
    return answer | {"tool_calls": calls}, paired + results[len(paired) :]


def _one_by_one(answer: Message, results: list[Message]) -> list[Message]:
    """Parallel calls as a turn each, followed by its result. Without a result for each call, they stay as they are."""
    by_id = {result.get("tool_call_id"): result for result in results}
    if len(results) != len(by_id) or by_id.keys() != {call["id"] for call in answer["tool_calls"]}:
        return [answer, *results]
    later = {key: answer[key] for key in answer.keys() & {"role", "weight"}} | {"content": ""}
    return [
        turn
        for at, call in enumerate(answer["tool_calls"])
        for turn in ((later if at else answer) | {"tool_calls": [call]}, by_id[call["id"]])
    ]

"""Reads the tool calls in a turn of the model, with transformers' parser. Nothing that the model writes is run."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.content_parsers import parse_content
from transformers.utils.chat_parsing.response_templates import ResponseTemplate, load_response_template

from fa2_recipes.data.layouts.cells import checked
from fa2_recipes.data.rows import BadRow, Chat, Dropped, Findings, Message
from fa2_recipes.data.tokens.encode import encode
from fa2_recipes.data.tokens.render import Rendering
from fa2_recipes.data.tokens.template import Template
from fa2_recipes.errors import InputError, first_line
from fa2_recipes.rollouts.hosting import ToolCall

OTHER_TEMPLATE = "Take a model that can call tools, or give such a model's template with --chat_template."
_UNREADABLE = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
_PROBE = {"name": "look_up", "arguments": {"count": 2, "words": "two words"}}
_PROBE_TYPES = {"count": {"type": "integer", "description": "A"}, "words": {"type": "string", "description": "B"}}
_PROBE_TOOL = {"name": "look_up", "description": "C", "parameters": {"type": "object", "properties": _PROBE_TYPES}}
# gpt-oss names the tool before or after the channel. Its template, and so TRL's description, has only the first.
_HARMONY = (
    r"to=functions\.(?P<name>[^\s<]+)\s*(?:<\|channel\|>commentary\s*)?(?:<\|constrain\|>)?(?:json)?<\|message\|>"
)
# TRL describes neither of these. OLMo 3 writes a call on each line, as in Python.
_OLMO = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "call_lines": {"open": "<function_calls>", "close": "</function_calls>", "repeats": True, "join": "\n"},
        "content": {"close": "<|im_end|>"},
    },
}
_MISTRAL = {
    "defaults": {"role": "assistant"},
    "start_anchor": ["[/INST]", "[/TOOL_RESULTS]"],
    "fields": {
        "reasoning_content": {"open": "[THINK]", "close": "[/THINK]"},
        "tool_calls": {
            "open_pattern": r"\[TOOL_CALLS\](?P<name>[^\[]+)\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\]|</s>)",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "</s>"},
    },
}


class ReplyReader:
    """Takes the tokenizer's own description of replies, or else the first known one that reads the template's calls."""

    def __init__(self, template: Template) -> None:
        self._template, self._tokenizer = template, template.tokenizer
        if not template.calls.rendered:
            fix = f"{OTHER_TEMPLATE} An environment without tools works with any template."
            raise InputError("The chat template cannot write tool calls.", fix)
        for self._format in map(load_response_template, _formats(self._tokenizer)):  # noqa: B020
            if self._reads_probes():
                return
        fix = f"{OTHER_TEMPLATE} Or describe its calls under `response_template` in tokenizer_config.json."
        raise InputError("The chat template writes tool calls in a form that no known parser reads.", fix)

    def begun(self, text: str) -> str:
        """The part of the next turn that the template has written at the end of `text`, such as an open thought."""
        return self._format.truncate_past_last_anchor(text)

    def read(self, ids: list[int], begun: str, tools: list[Any]) -> tuple[Message, list[ToolCall]]:
        """The message that `ids` spell, and its calls. If those cannot be read, there is one with that `problem`."""
        tokenizer = self._tokenizer
        try:
            message = parse_response(ids, self._format, prefix=begun, tools=tools, tokenizer=tokenizer)
            message["content"] = (message.get("content") or "").removesuffix(tokenizer.eos_token)
            if lines := message.pop("call_lines", None):
                listed = parse_content("[" + re.sub(r"\)\s*\n", "),", lines) + "]", "python-call-list", {})
                message["tool_calls"] = [{"type": "function", "function": one} for one in listed]
            calls = [_call(one["function"]) for one in message.get("tool_calls", ())]
            if calls or not self._opens_call(tokenizer.decode(ids)):
                return message, calls
            problem = "it is not in the form of a call"
        except _UNREADABLE as error:
            problem = first_line(error)[:200]
        message = {"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)}
        return message, [ToolCall("unknown", {}, f"The tool call cannot be read: {problem}")]

    def _opens_call(self, text: str) -> bool:
        """Whether the reply has a mark that only a call has. The parser takes some broken calls for plain words."""
        said = self._template.reasoning.split(text)[1]
        return any(mark in said for mark in self._template.controls if "call" in mark.lower())

    def _reads_probes(self) -> bool:
        tools, asked = [{"type": "function", "function": _PROBE_TOOL}], {"role": "user", "content": "Question"}
        call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": _PROBE}]}
        found = []
        with suppress(BadRow, Dropped):
            for answer in (call, {"role": "assistant", "content": "Answer"}):
                prompt, text = Rendering(self._template, Chat([asked, answer], tools), Findings()).exchange(1)
                message, calls = self.read(encode(self._tokenizer, [[prompt, text]])[0][1], self.begun(prompt), tools)
                found.append(calls or message["content"].strip())
        return found == [[_call(_PROBE)], "Answer"]


def _call(function: Any) -> ToolCall:
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("it has no name")
    if function.get("arguments") is None:
        function["arguments"] = {}
    if not isinstance(function["arguments"], dict) or not all(isinstance(key, str) for key in function["arguments"]):
        raise ValueError("its arguments are not an object")
    try:
        checked(function, "it")
    except BadRow as error:
        raise ValueError("it is nested too deeply, or is no valid text") from error
    return ToolCall(function["name"], function["arguments"])


def _formats(tokenizer: Any) -> Iterator[dict[str, Any] | ResponseTemplate]:
    if own := getattr(tokenizer, "response_template", None):
        yield own
    from trl import chat_template_utils as known

    fields = known.gptoss_template["fields"]
    yield known.gptoss_template | {"fields": fields | {"tool_calls": fields["tool_calls"] | {"open_pattern": _HARMONY}}}
    yield from (one for one in vars(known).values() if isinstance(one, dict) and "tool_calls" in one.get("fields", ()))
    yield from (_MISTRAL, _OLMO)

"""A chat template, and what rendering a few probes shows about the way it ends a turn."""

import datetime
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import jinja2

from fa2_recipes.data.layouts import messages as spelling
from fa2_recipes.data.rows import BadRow, Message
from fa2_recipes.data.tokens.encode import BREAK, encode
from fa2_recipes.errors import InputError, first_line

# Stands for a place in a message, to find that place in the rendered text. No row can hold a lone surrogate.
MARK = "\ud801"

# The model has to write these itself, so in an answer they are the tokens. So are the tags of a leading thought.
_CALL_TAGS = {"<tool_call>", "</tool_call>"}
_THOUGHT = re.compile(r"(\s*<think>)?(.*?)</think>", re.DOTALL)
_QUESTION = {"role": "user", "content": "Question"}
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_ATOM = re.compile(rf"{_TAG.pattern}|.", re.DOTALL)
# Some templates print today's date. The rows of a run must be the same when it is resumed tomorrow.
_TODAY = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")
_DATE = datetime.datetime(2025, 1, 1)


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._source = _undated(tokenizer.get_chat_template())
        self._tool_source = _undated(tokenizer.get_chat_template(tools=[]))
        self._spells_arguments = False
        self._bos = tokenizer.bos_token or ""
        self.controls = {
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.special or (_TAG.fullmatch(token.content) and token.content in self._source + self._tool_source)
        }
        self._control = _any_of(self.controls)
        try:
            self.ends = self._probe_ends()
            self.opens_thought = self.render([_QUESTION], prompt=True).rstrip().endswith("<think>")
            thinking = {"role": "assistant", "content": "Answer", "reasoning_content": MARK}
            self._wants_reasoning_apart = self.opens_thought and MARK in self.render([_QUESTION, thinking])
        except BadRow as error:
            fix = "Give another one with --chat_template."
            raise InputError(f"Even on a plain question and answer, {error.cause}.", fix) from error
        self.end = _any_of(self.ends)
        # Templates cut an answer at </think>, whether or not that is a token.
        typed = self.controls | set(self.ends) | ({"</think>"} if "</think>" in self._source else set())
        self._typed, self._typed_in_answer = _any_of(typed), _any_of(typed - _CALL_TAGS)

    def render(self, messages: Sequence[Message], tools: list[Any] | None = None, *, prompt: bool = False) -> str:
        """The text of `messages`, with the opening of the next answer if `prompt`. Raises BadRow."""
        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self._tool_source if tools else self._source,
                add_generation_prompt=prompt,
                tokenize=False,
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            fix = "Change the row to fit the template, or give another one with --chat_template."
            raise BadRow(f"the chat template fails: {first_line(error).rstrip('.')}", fix) from error
        while self._bos and text.startswith(self._bos * 2):
            text = text.removeprefix(self._bos)
        return text

    def protect(self, value: Any) -> Any:
        """Messages or tools in which each typed control token is broken, so that it stays text."""
        if isinstance(value, str):
            return _broken(self._typed, value)
        if isinstance(value, dict):
            return {self.protect(key): self.protect(item) for key, item in value.items()}
        return [self.protect(item) for item in value] if isinstance(value, list) else value

    def adapt(self, messages: Sequence[Message]) -> list[Message]:
        """Protected messages, with thoughts and tool calls in the form that this template reads."""
        return [self._answer(turn) if turn["role"] == "assistant" else self.protect(turn) for turn in messages]

    def _answer(self, turn: Message) -> Message:
        content = turn["content"]
        answer = self.protect(turn | {"content": ""})
        found = _THOUGHT.match(content) if "</think>" in content and "reasoning_content" not in turn else None
        if not found or not (found[1] or self.opens_thought):
            answer["content"] = _broken(self._typed_in_answer, content)
        else:
            thought, said = (_broken(self._typed_in_answer, part) for part in (found[2], content[found.end() :]))
            if self._wants_reasoning_apart:
                answer |= {"reasoning_content": thought.strip("\n"), "content": said.lstrip("\n")}
            else:
                answer["content"] = f"{found[1] or ''}{thought}</think>{said}"
        for call in answer.get("tool_calls", ()) if self._spells_arguments else ():
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return answer

    def stop_token_ids(self) -> list[int]:
        tokens = [end for end in self.ends[:1] if end in self.controls] + [self.tokenizer.eos_token]
        return list(dict.fromkeys(self.tokenizer.convert_tokens_to_ids(tokens)))

    def _probe_ends(self) -> list[str]:
        """What ends the last answer, then anything else that ends an earlier answer or a tool call."""
        question, answer = _QUESTION, {"role": "assistant", "content": f"Answer{MARK}"}
        whole = self.render([question, answer])
        if MARK not in whole or "Question" not in whole:
            raise BadRow("the chat template does not show both")
        last = whole.rpartition(MARK)[2]
        earlier = self.render([question, answer, question], prompt=True).partition(MARK)[2].partition("Question")[0]
        if self.tokenizer.eos_token in shared_start(last, earlier):
            ends = [self.tokenizer.eos_token]
        elif found := self._control.search(last):
            ends = [found[0]]
            if found[0] not in earlier and (other := self._control.match(earlier)):
                ends.append(other[0])
        else:
            return [found[0]] if (found := _TAG.search(last)) else []
        closing = self._control.findall(self._probe_call().partition(MARK)[2])
        return ends if set(closing) & set(ends) else ends + closing[-1:]

    def _probe_call(self) -> str:
        """A rendered tool call, or "". Most templates take its arguments as an object, and a few only as a string."""
        for arguments in ({"a": 1}, '{"a": 1}'):
            call = {"id": "call12345", "type": "function", "function": {"name": f"tool{MARK}", "arguments": arguments}}
            with suppress(BadRow):
                text = self.render([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}])
                self._spells_arguments = isinstance(arguments, str)
                return text
        return ""


def _undated(source: str) -> str:
    return _TODAY.sub(lambda found: repr(_DATE.strftime(found[2])), source)


def _broken(tokens: re.Pattern[str], text: str) -> str:
    while tokens.search(text):  # Again, since one token may lie inside another.
        text = tokens.sub(lambda found: found[0][0] + BREAK + found[0][1:], text)
    return text


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted((token for token in tokens if len(token.strip()) > 1), key=lambda t: (-len(t), t))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def shared_start(opening: str, text: str, at: int = 0) -> str:
    """As much of `opening` as `text` has at `at`, without cutting a tag in two."""
    if text.startswith(opening, at):
        return opening
    first_other = next(atom for atom in _ATOM.finditer(opening) if not text.startswith(atom[0], at + atom.start()))
    return opening[: first_other.start()]


def stop_token_ids(tokenizer: Any) -> list[int]:
    """The template's end-of-turn token and EOS."""
    return Template(tokenizer).stop_token_ids()


def prompt_ids(tokenizer: Any, messages: Sequence[Message]) -> list[int]:
    """The ids after which the model answers `messages`, rendered as in training."""
    template = Template(tokenizer)
    try:
        text = template.render(template.adapt(spelling.conversation(list(messages), "the chat")), prompt=True)
    except BadRow as error:
        raise InputError(f"Cannot render the chat: {error.cause}.", error.fix) from error
    return encode(tokenizer, [[text]])[0][0]

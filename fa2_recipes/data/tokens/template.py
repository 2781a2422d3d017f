"""A chat template, with what a few probes show about the way it writes reasoning, calls and the end of a turn."""

import datetime
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import jinja2

from fa2_recipes.data.rows import IMAGE, BadRow, Findings, Message
from fa2_recipes.data.tokens import variables as template_variables
from fa2_recipes.data.tokens.added import named
from fa2_recipes.data.tokens.call_rendering import Calls
from fa2_recipes.data.tokens.encode import BREAK
from fa2_recipes.data.tokens.ends import Ends
from fa2_recipes.data.tokens.image_parts import as_parts
from fa2_recipes.data.tokens.marks import MARK, TAG, any_of, marked, shared_start
from fa2_recipes.data.tokens.reasoning import Reasoning
from fa2_recipes.errors import InputError, first_line

# The model has to write these itself, so in an answer they are the tokens. So are the tags of a leading thought.
_CALL_TAGS = {"<tool_call>", "</tool_call>"}
_THOUGHT = re.compile(r"(\s*<think>)(.*?)</think>(.*)", re.DOTALL)
# Some templates print today's date. The rows of a run must be the same when it is resumed tomorrow.
_TODAY = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")
_DATE = datetime.datetime(2025, 1, 1)


class Setting(NamedTuple):
    """What a template gets beside the messages."""

    tools: list[Any] | None = None
    variables: dict[str, Any] | None = None


class Template:
    """Renders messages in our one form. They pass through `read`, then `protect`, then `render`."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._source = undated(tokenizer.get_chat_template())
        self._tool_source = undated(tokenizer.get_chat_template(tools=[]))
        self._bos = tokenizer.bos_token or ""
        sources, allowed = self._source + self._tool_source, named(tokenizer)
        self.controls = {
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.special
            or ((TAG.fullmatch(token.content) or token.content in allowed) and token.content in sources)
        }
        self.reasoning = Reasoning(self.probe, self._source)
        self.calls = Calls(self.probe)
        try:
            self.ends = Ends(self.probe, any_of(self.controls), tokenizer.eos_token, *self.calls.tails)
        except BadRow as error:
            fix = "Give another one with --chat_template."
            raise InputError(f"Even on a plain question and answer, {error.cause}.", fix) from error
        # Templates cut an answer at </think>, whether or not that is a token.
        typed = {*self.controls, *self.ends.tokens, *["</think>"] * ("</think>" in self._source)} - {*allowed}
        self._typed, self._typed_in_answer = any_of(typed), any_of(typed - _CALL_TAGS)
        self.rewrites: dict[tuple[Any, ...], bool] = {}
        """For each kind of earlier answer met so far, whether it is written otherwise than it is generated."""

    @cached_property
    def _variables(self) -> set[str]:
        return template_variables.read_by(self.tokenizer)

    @cached_property
    def _frame(self) -> tuple[str, tuple[str, ...], str]:
        """The BOS that a prompt starts with, the tags that may come first after it, and an answer's header."""
        plain, system = self.probe([], prompt=True), ""
        with suppress(BadRow):
            system = self._apply(
                [{"role": role, "content": "Question"} for role in ("system", "user")], Setting(), True
            )
        # SmolLM2's BOS is the tag that opens each turn.
        bos = self._bos * (plain.startswith(self._bos) and plain.count(self._bos) == 1)
        starts = (TAG.match(text.removeprefix(bos).lstrip()) for text in (plain, system))
        answered = self.probe([{"role": "assistant", "content": "Answer"}])
        header = shared_start(plain.rpartition("Question")[2], answered.rpartition("Question")[2])
        header = header.partition(self.reasoning.markers.start.strip())[0] if self.reasoning.markers else header
        return bos, tuple(tag[0] for tag in starts if tag), header.strip()

    def as_prompt(self, text: str) -> str:
        """`text` with the template's BOS if it is a whole prompt in the template's format already, and else "".

        Such a prompt starts as the template does, and ends in an answer that is still open.
        """
        bos, starts, header = self._frame
        text = text.removeprefix(bos)
        if not (header and text.startswith(starts) and header in text):
            return ""
        return "" if self.ends.first(text, text.rindex(header) + len(header), len(text)) else bos + text

    def open_answer(self, prompt: str) -> str:
        """What `prompt` has after the header of the answer that it asks for."""
        header = self._frame[2]
        return prompt.rpartition(header)[2] if header else ""

    def probe(self, turns: list[Message], *, prompt: bool = False, variables: Any = None, strict: bool = False) -> str:
        """The text of a question and then `turns`, given to the template as they are. It is "" if that fails."""
        try:
            return self._apply([{"role": "user", "content": "Question"}, *turns], Setting(None, variables), prompt)
        except BadRow:
            if strict:
                raise
            return ""

    def read(self, chat: list[Message]) -> list[Message]:
        """`chat` with the reasoning and the calls that its answers hold as text moved to their keys."""
        if self.reasoning.markers:
            chat = [self.reasoning.read(turn, chat) if turn["role"] == "assistant" else turn for turn in chat]
        return self.calls.read(chat) if self.calls.rendered else chat

    def ordered(self, turn: Message) -> Message:
        """A turn without its list of images. One image after the text goes before it, if the template puts it there.

        Mistral's does so only for exactly two parts, and our marks after the image would make a third.
        """
        if "images" not in turn:
            return turn
        said = turn["content"]
        said = IMAGE + said[:-1] if said.find(IMAGE) == len(said) - 1 and self._puts_image_first else said
        return {key: value for key, value in turn.items() if key != "images"} | {"content": said}

    @cached_property
    def _puts_image_first(self) -> bool:
        one, other = ([{"role": "user", "content": said}] for said in (f"Question{IMAGE}", f"{IMAGE}Question"))
        return self._apply(one, Setting(), True) == self._apply(other, Setting(), True)

    def protect(self, value: Any, found: Findings) -> Any:
        """Messages or other JSON in which each typed control token is broken, so that it stays text."""
        if isinstance(value, str):
            return _broken(self._typed, value, found)
        if isinstance(value, dict):
            return {self.protect(key, found): self.protect(item, found) for key, item in value.items()}
        return [self.protect(item, found) for item in value] if isinstance(value, list) else value

    def protect_turn(self, turn: Message, found: Findings) -> Message:
        safe = self.protect(turn | {"content": ""}, found) if len(turn) > 2 else dict(turn)
        content = turn["content"]
        if turn["role"] != "assistant":
            safe["content"] = _broken(self._typed, content, found)
        elif not self.reasoning.markers and "reasoning_content" not in turn and (block := _THOUGHT.match(content)):
            thought, said = (_broken(self._typed_in_answer, part, found) for part in block.group(2, 3))
            safe["content"] = f"{block[1]}{thought}</think>{said}"
        else:
            safe["content"] = _broken(self._typed_in_answer, content, found)
        return safe

    def setting(self, tools: list[Any] | None, variables: dict[str, Any], found: Findings) -> Setting:
        """A row's tools and chat_template_kwargs, protected."""
        if not variables:
            return Setting(self.protect(tools, found))
        for name in variables.keys() - self._variables:
            found.notes.add(f"chat_template_kwargs sets {name[:40]!r}, which the chat template does not take")
        taken = {name: value for name, value in variables.items() if name in self._variables}
        try:
            taken = template_variables.with_switch(taken)
        except InputError as error:
            raise BadRow(error.cause.rstrip("."), error.fix) from error
        return Setting(self.protect(tools, found), self.protect(taken, found))

    def thinking(self, setting: Setting) -> Setting:
        """`setting` with thinking turned on, if it is off only by the template's own default."""
        switch, variables = self.reasoning.switch, setting.variables or {}
        if not switch or switch in variables or template_variables.has_default(self._source, switch):
            return setting
        return Setting(setting.tools, variables | {switch: True})

    def render(self, messages: Sequence[Message], setting: Setting, *, prompt: bool = False) -> str:
        """The text of `messages`, with the opening of the next answer if `prompt`. Raises BadRow."""
        turns = [
            self.reasoning.written(part)
            for turn in messages
            for part in (self.calls.written(turn) if "tool_calls" in turn else (turn,))
        ]
        return self.calls.joined(self._apply(turns, setting, prompt))

    def opening(self, history: list[Message], setting: Setting) -> str:
        """What stands between the last message of `history` and the first token that the model writes."""
        last = history[-1] | {"content": marked(history[-1]["content"])}
        return self.render([*history[:-1], last], setting, prompt=True).rpartition(MARK)[2]

    def _apply(self, messages: list[Message], setting: Setting, prompt: bool) -> str:
        try:
            text = self.tokenizer.apply_chat_template(
                list(map(as_parts, messages)),
                tools=setting.tools,
                chat_template=self._tool_source if setting.tools else self._source,
                add_generation_prompt=prompt,
                tokenize=False,
                **setting.variables or {},
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            fix = "Change the row to fit the template, or give another one with --chat_template."
            raise BadRow(f"the chat template fails: {first_line(error).rstrip('.')}", fix) from error
        while self._bos and text.startswith(self._bos * 2):
            text = text.removeprefix(self._bos)
        return text

    def stop_token_ids(self) -> list[int]:
        tokens = [end for end in self.ends.tokens[:1] if end in self.controls] + [self.tokenizer.eos_token]
        tokens += [self.ends.of_call] * (self.ends.of_call in self.controls)
        return list(dict.fromkeys(self.tokenizer.convert_tokens_to_ids(tokens)))


def undated(source: str, date: Callable[[str], str] = _DATE.strftime) -> str:
    """A template's text with the date of training in place of today's, or with what `date` makes of its layout."""
    return _TODAY.sub(lambda found: repr(date(found[2])), source)


def _broken(tokens: re.Pattern[str], text: str, found: Findings) -> str:
    while typed := tokens.findall(text):  # Again, since one token may lie inside another.
        found.typed += typed
        text = tokens.sub(lambda token: token[0][0] + BREAK + token[0][1:], text)
    return text

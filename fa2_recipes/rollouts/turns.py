"""Writes the tokens around the model's turns: an episode's prompt, and what stands between two turns.

The history is never rendered again. A made-up chat that ends in the new messages shows what the template writes there.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fa2_recipes.data.questions import Question, rendered_again
from fa2_recipes.data.rows import BadRow, Dropped, Findings, Message
from fa2_recipes.data.tokens import omissions
from fa2_recipes.data.tokens.encode import BREAK, encode
from fa2_recipes.data.tokens.marks import TAG, any_of
from fa2_recipes.data.tokens.template import Template
from fa2_recipes.errors import InputError, require
from fa2_recipes.rollouts.replies import OTHER_TEMPLATE

_PLACE = "place7c1f09e4"


class TurnWriter:
    def __init__(self, template: Template) -> None:
        self._template, self._tokenizer = template, template.tokenizer
        added = self._tokenizer.added_tokens_decoder.values()
        self._tags = any_of({*template.controls, *(one.content for one in added if TAG.fullmatch(one.content))})

    def question(self, question: Question, tools: list[Any], observation: str) -> Question:
        """`question` rendered with `tools`, and with `observation` at the end of its last message."""
        *earlier, last = question.messages
        last = last | {"content": last["content"] + self._as_text(observation)}
        fix = "Give the row a prompt, or return one from `reset`."
        require(bool(earlier or last["content"].strip()), f"{question.where} has no prompt.", fix)
        try:
            asked = replace(question, messages=[*earlier, last], tools=tools or question.tools)
            asked = rendered_again(asked, self._template)
        except (BadRow, Dropped) as error:
            cause = f"The prompt of {question.where} cannot be written: {getattr(error, 'cause', error)}."
            raise InputError(cause, OTHER_TEMPLATE) from error
        if tools and any(omissions.of_prompt([], tools, self._tokenizer.decode(asked.prompt_ids))):
            is_ready = self._template.as_prompt(question.messages[0]["content"])
            cause = "is in the model's chat format already" if is_ready else "has a template that lists no tools"
            fix = "Give it as plain text or as messages." if is_ready else OTHER_TEMPLATE
            raise InputError(f"The model would not see the tools: the prompt of {question.where} {cause}.", fix)
        return asked

    def between(self, messages: Sequence[Message], stop: int | None, variables: dict[str, Any]) -> tuple[str, str]:
        """The end of turn that the model's last token stands for, or "", and the text from there to its next turn.

        Args:
            messages: The results of the turn's calls, or one message of the user.
            stop: The token with which the model ended its turn. None if that was cut off, so the template ends it.
            variables: The row's own for the template.
        """
        template, found = self._template, Findings()
        given = [{key: self._as_text(value) for key, value in one.items()} for one in messages]
        given, setting = template.protect(given, found), template.setting(None, variables, found)
        text = ""
        for turn in _turns_before(given):
            with suppress(BadRow):
                chat = [{"role": "user", "content": "Question"}, turn, *given]
                if text := template.render(chat, setting, prompt=True).partition(_PLACE)[2]:
                    break
        if not text:
            cause = f"The chat template cannot write a {given[0]['role']}'s turn after an answer."
            raise InputError(cause, "Give another one with --chat_template.")
        start = template.ends.first(text, 0, len(text))
        end = max((token for token in template.ends.tokens if text[:start].endswith(token)), key=len, default="")
        # Where a turn ends by opening the next, only the right token opens it.
        is_other = template.ends.is_next_role and stop != self._tokenizer.convert_tokens_to_ids(end)
        return ("", end + text[start:]) if stop is None or is_other else (end, text[start:])

    def ends_of_calls(self) -> list[int]:
        """The token that ends a turn whose call is answered, if there is one. OLMo 3 ends a last turn otherwise."""
        end, _ = self.between([{"role": "tool", "name": "tool", "content": "Result"}], -1, {})
        return self._tokenizer.convert_tokens_to_ids([end] * (end in self._template.controls))

    def encode(self, texts: Sequence[tuple[str, str]]) -> list[list[int]]:
        """The ids of several results of `between`."""
        return [ids for _, ids in encode(self._tokenizer, texts)]

    def _as_text(self, text: str) -> str:
        """Unlike the rows of a data set, this text may not even hold the tokens of --special_tokens."""
        while self._tags.search(text):
            text = self._tags.sub(lambda tag: tag[0][0] + BREAK + tag[0][1:], text)
        return text


def _turns_before(messages: list[Message]) -> list[Message]:
    """Made-up turns of the model that `messages` could answer. The second is for templates of one call a turn."""
    if messages[0]["role"] != "tool":
        return [{"role": "assistant", "content": _PLACE}]
    calls = []
    for at, result in enumerate(messages):
        result["tool_call_id"] = f"call{at:05}"
        function = {"name": result["name"], "arguments": {"a": _PLACE if result is messages[-1] else 1}}
        calls.append({"id": result["tool_call_id"], "type": "function", "function": function})
    return [{"role": "assistant", "content": "", "tool_calls": some} for some in (calls, calls[-1:])]

"""How a chat template ends an answer, found by rendering probes."""

import re
from itertools import takewhile

from fa2_recipes.data.rows import BadRow
from fa2_recipes.data.tokens.marks import MARK, TAG, any_of, shared_start
from fa2_recipes.data.tokens.reasoning import Probe

_ANSWER = {"role": "assistant", "content": f"Answer{MARK}"}
_QUESTION = {"role": "user", "content": "Question"}


class Ends:
    """The tokens with which a chat template ends an answer.

    Args:
        probe: Renders messages after a question.
        control: Matches the tokenizer's control tokens.
        eos: The EOS token.
        call: The text after a tool's name, in a call that ends the chat.
        answered_call: The same, where the tool's result follows.
    """

    def __init__(self, probe: Probe, control: re.Pattern[str], eos: str, call: str, answered_call: str) -> None:
        whole = probe([_ANSWER], strict=True)
        if MARK not in whole or "Question" not in whole:
            raise BadRow("the chat template does not show both")
        last = whole.rpartition(MARK)[2]
        earlier = probe([_ANSWER, _QUESTION], prompt=True, strict=True).partition(MARK)[2].partition("Question")[0]
        self.tokens: list[str] = []
        """What ends the last answer, then anything else that ends an earlier answer or a tool call."""
        self.is_next_role = False
        """The template writes nothing after an answer. The model stops by opening the next turn, as GLM does."""
        if eos in shared_start(last, earlier):
            self.tokens = [eos]
        elif found := control.search(last):
            # Of several tokens that close the turn, the last one stops. Those that open the next turn do not count.
            header = control.findall(whole.rpartition("Question")[2].partition("Answer")[0])[1:]
            closing = list(takewhile(lambda token: token not in header, control.findall(shared_start(last, earlier))))
            self.tokens = closing[-1:] or [found[0]]
            if found[0] not in earlier and (other := control.match(earlier)):
                self.tokens.append(other[0])
        elif found := TAG.search(last):
            self.tokens = [found[0]]
        elif not last.strip() and (found := control.match(earlier.lstrip())):
            self.is_next_role = True
            after_call = control.match(answered_call.removeprefix(call.rstrip()).lstrip())
            self.tokens = [found[0], (after_call or found)[0]]
        closing = control.findall(call)
        if self.tokens and control.fullmatch(self.tokens[0]) and not self.is_next_role:
            self.tokens += closing[-1:] * (not set(closing) & set(self.tokens))
        self._pattern = any_of(self.tokens)
        self.of_call = "".join(self.tokens[1:] if self.is_next_role else self._pattern.findall(call)[-1:])
        """The token at which an answer with tool calls stops, or ""."""

    def first(self, text: str, start: int, stop: int) -> int:
        """The place after the first end token in `text[start:stop]`, or 0."""
        return found.end() if (found := self._pattern.search(text, start, stop)) else 0

    def last(self, text: str, start: int, stop: int) -> int:
        """The place after the last end token in `text[start:stop]`, or 0."""
        return max((found.end() for found in self._pattern.finditer(text, start, stop)), default=0)

    def finished(self, answer: str, has_calls: bool) -> str:
        """The text of a last answer, up to and with the token at which generation stops."""
        if self.is_next_role:
            return answer + self.tokens[has_calls]
        return answer[: self.last(answer, 0, len(answer)) or len(answer)]

"""How a chat template writes reasoning, found by rendering probes, and how to read reasoning out of an answer."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from fa2_recipes.data.rows import Message
from fa2_recipes.data.tokens.marks import MARK, TAG, shared_start

Probe = Callable[..., str]
"""Renders messages after a question, as `Template.probe` does."""


class Markers(NamedTuple):
    """What stands before and after the reasoning, with its usual white space."""

    start: str
    end: str

    def opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.start.strip())

    def is_open_in(self, text: str) -> bool:
        return text.rfind(self.start.strip()) > text.rfind(self.end.strip())

    def closed_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.end.strip())


THINK = Markers("<think>\n", "\n</think>\n\n")
_KNOWN = (
    THINK,
    Markers("<|channel>thought\n", "\n<channel|>"),
    Markers("[THINK]", "[/THINK]"),
    Markers("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
)
_OTHER_TAGS = re.compile(r"\s*(<(think|thinking|thought)>)(.*?)</\2>", re.DOTALL | re.IGNORECASE)
# A whole answer as gpt-oss generates it, with the header of its reply and its end token.
_HARMONY = re.compile(
    r"\s*(?:<\|channel\|>final<\|message\|>|(?=<\|channel\|>))(.*?)(?:<\|(?:return|end)\|>\s*)?", re.S
)
_KEYS = ("reasoning_content", "thinking", "reasoning")
_SWITCHES = ("enable_thinking", "thinking")


class Reasoning:
    """Reads and writes the reasoning of an answer as the chat template with the text `source` expects it."""

    def __init__(self, probe: Probe, source: str) -> None:
        self.markers = next((one for one in _KNOWN if one.start.strip() in source or one.end.strip() in source), None)
        """None where the model knows no reasoning."""
        on = {name: True for name in _SWITCHES if name in source}
        shown = {key: probe([{"role": "assistant", "content": "Answer", key: MARK}], variables=on) for key in _KEYS}
        self._key = next((key for key in _KEYS if MARK in shown[key]), "")
        if self._key and not self.markers:
            self.markers = _own_markers(shown[self._key], probe([], prompt=True, variables=on))
        self._is_inline = False
        self.switch = ""
        """The variable that turns thinking on, where the prompt closes an empty block without it."""
        if markers := self.markers:
            inline = {"role": "assistant", "content": f"{markers.start}{MARK}{markers.end}Answer"}
            self._is_inline = not self._key and MARK in probe([inline], variables=on)
            if markers.closed_by(probe([], prompt=True)):
                opening = (name for name in on if not markers.closed_by(probe([], prompt=True, variables={name: True})))
                self.switch = min(opening, default="")
        self._spellings = [self.markers, *_KNOWN] if self.markers else []
        self._is_opened = bool(self.markers and self.markers.opened_by(probe([], prompt=True)))

    def split(self, content: str) -> tuple[str, str]:
        """The reasoning that opens `content`, and the rest. A model that knows no reasoning keeps it as text."""
        for markers in self._spellings:
            start, end = markers.start.strip(), markers.end.strip()
            thought, closed, said = content.partition(end)
            if closed and thought.lstrip().startswith(start):
                return thought.lstrip().removeprefix(start).strip("\n"), said.lstrip("\n")
            # Data from a model whose prompt opens the block has the closing tag alone. A sentence about it does not.
            is_mention = thought.endswith(("`", '"', "'")) and said.startswith(thought[-1])
            is_mention |= not self._is_opened and thought.endswith(" ") and bool(re.match(r" |[.,;:?]|$", said))
            if closed and start not in thought and (thought + said).strip() and not is_mention:
                return thought.strip("\n"), said.lstrip("\n")
        return "", content

    def read(self, answer: Message, chat: list[Message]) -> Message:
        """`answer` with all its reasoning in `reasoning_content`, and without that key if it has none."""
        content = found[1] if (found := _HARMONY.fullmatch(answer["content"])) else answer["content"]
        # A prompt that asks for <thinking> tags means them, whatever the model's own markers are.
        if (found := _OTHER_TAGS.match(content)) and not any(
            found[1] in turn["content"] for turn in chat if turn["role"] != "assistant"
        ):
            content = f"<think>{found[3]}</think>{content[found.end() :]}"
        inline, said = self.split(content)
        field = answer.get("reasoning_content", "")
        thought = "\n".join(part for part in (field, inline * (inline.strip() != field.strip())) if part.strip())
        rest = {key: value for key, value in answer.items() if key != "reasoning_content"}
        return rest | {"content": said} | ({"reasoning_content": thought} if thought else {})

    def is_unfinished(self, answer: Message) -> bool:
        """Whether an answer from `read` stops inside its reasoning or right after it, as one that was cut off does."""
        said = answer["content"].strip()
        if not said:
            return "reasoning_content" in answer and "tool_calls" not in answer
        return any(said.startswith(one.start.strip()) and one.end.strip() not in said for one in self._spellings)

    def written(self, answer: Message) -> Message:
        """`answer` with its reasoning where the template looks for it."""
        if "reasoning_content" not in answer:
            return answer
        rest: dict[str, Any] = {key: value for key, value in answer.items() if key != "reasoning_content"}
        if self._is_inline and self.markers and "tool_calls" not in answer:
            block = self.markers.start + answer["reasoning_content"].strip("\n") + self.markers.end
            return rest | {"content": block + answer["content"]}
        return rest | {self._key or _KEYS[0]: answer["reasoning_content"]}

    def completed(self, prompt: str, text: str, thought: str) -> str:
        """The answer `text` as the model generates it after `prompt`.

        `thought` is reasoning that the template has left out: many write it for no turn, as servers remove it.
        """
        if not (markers := self.markers):
            return text
        start, end = markers.start.strip(), markers.end.strip()
        if not markers.opened_by(prompt):
            return markers.start + thought.strip("\n") + markers.end + text if thought and end not in text else text
        if end not in text:
            return thought.strip("\n") + markers.end + text
        return thought + (text.lstrip().removeprefix(start).lstrip("\n") if text.lstrip().startswith(start) else text)


def _own_markers(rendered: str, prompt: str) -> Markers | None:
    """The markers around the reasoning in a rendered probe."""
    before, _, after = rendered.partition(MARK)
    start = before[len(shared_start(prompt, before)) :].strip() or "".join(TAG.findall(before)[-1:])
    end = after.partition("Answer")[0]
    return Markers(start, end) if start and TAG.search(end) else None

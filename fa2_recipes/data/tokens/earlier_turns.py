"""Finds the earlier answers of a chat in its rendered text, with or without generation markers in the template."""

from collections.abc import Iterator
from typing import NamedTuple

from fa2_recipes.data.rows import BadRow, Dropped, Message
from fa2_recipes.data.tokens.marks import MARK, escaped, marked, shared_start
from fa2_recipes.data.tokens.template import Setting, Template

# Stands for the white space that ends a message, which a template may keep, trim or escape.
_SPACE = "\t\r\t"


class Span(NamedTuple):
    at: int
    """The index of the answer among the messages."""
    after: int
    """Where the message before it ends."""
    start: int
    end: int


def answers(template: Template, history: list[Message], setting: Setting, text: str) -> Iterator[Span]:
    """Where each answer of `history` stands in `text`, from the end of its header through its end-of-turn token."""
    places, ends = _places(template, history, setting, text), template.ends
    openings: dict[str, str] = {}
    cursor = 0
    for at, turn in enumerate(history):
        if turn["role"] != "assistant":
            cursor = places.get(at, cursor)
            continue
        stop = next((places[later] for later in range(at + 1, len(history)) if later in places), len(text))
        start = after = cursor
        if at:
            before = history[at - 1]["role"]
            if before != "assistant" and at - 1 not in places:
                raise Dropped("the chat template leaves out a turn before an answer")
            said = history[at - 1]["content"].rstrip()
            if before not in openings:
                opening = template.opening([*history[: at - 1], history[at - 1] | {"content": said + _SPACE}], setting)
                openings[before] = opening[ends.last(opening, 0, len(opening)) if before == "assistant" else 0 :]
            space = history[at - 1]["content"][len(said) :]
            opening = openings[before].replace(_SPACE, space).replace(escaped(_SPACE), escaped(space))
            start += len(shared_start(opening, text, cursor))
        said = turn["content"].rpartition("</think>")[2].strip()
        said_end = found + len(said) if (found := text.find(said, start, stop)) >= 0 else start
        cursor = (ends.last(text, start, stop) if at + 1 in places else ends.first(text, said_end, stop)) or said_end
        yield Span(at, after, start, cursor)


def _places(template: Template, history: list[Message], setting: Setting, text: str) -> dict[int, int]:
    """Where in `text` each message ends that is not an answer."""
    numbered = [
        turn if turn["role"] == "assistant" else turn | {"content": marked(turn["content"], f"{MARK}{at}{MARK}")}
        for at, turn in enumerate(history)
    ]
    parts = template.render(numbered, setting, prompt=True).split(MARK)
    if "".join(parts[::2]) != text:
        fix = "Give another template with --chat_template, or try --train_on turns."
        raise BadRow("the chat template changes the turns so that the earlier answers cannot be found", fix)
    places, size = {}, 0
    for part, number in zip(parts[::2], parts[1::2], strict=False):
        size += len(part)
        places[int(number)] = size
    # A template may move the system prompt into a later turn.
    if history[0]["role"] == "system" and places.get(0, 0) > min(places.values(), default=0):
        del places[0]
    return places

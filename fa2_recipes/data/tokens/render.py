"""Renders a chat and finds its answers in the text, with or without generation markers in the template.

The text is the prompt of the last answer, exactly as at inference, and then that answer. Earlier answers are found
inside that prompt, so it does not matter that a template writes them differently once they are history.
"""

import json
from collections.abc import Iterator
from typing import Any

from fa2_recipes.data.rows import BadRow, Chat, Dropped, Message, Pair
from fa2_recipes.data.tokens.template import MARK, Template, shared_start

Tools = list[Any] | None
_UNSHOWN = "the chat template cannot show the answer"
# Stands for the white space that ends a message, which a template may keep, trim or escape.
_SPACE = "\t\r\t"


def chat_pieces(template: Template, chat: Chat, notes: set[str]) -> list[str]:
    """The text in pieces, of which every second one is an answer to train on. Adds to `notes` what is left out."""
    messages, tools = template.adapt(chat.messages), template.protect(chat.tools)
    trained = [at for at, turn in enumerate(messages) if turn["role"] == "assistant" and "weight" not in turn]
    last = trained[-1]
    if trained[0] == 0:
        notes.add("an answer that opens a chat has no prompt, so it is not trained")
    if last < len(messages) - 1:
        notes.add("the turns after the last trained answer are left out")
    history = messages[:last]
    prompt = template.render(history, tools, prompt=True)
    pieces, done = [], 0
    if len(trained) > 1:
        for start, end in _earlier_answers(template, history, tools, prompt):
            pieces += [prompt[done:start], prompt[start:end]]
            done = end
        if len(pieces) // 2 < len(trained) - 1 - (trained[0] == 0):
            notes.add("the chat template shows no whole turn for an earlier answer, so that one is not trained")
    answer = _answer(template, history, messages[last], tools, prompt)
    notes.update(_losses(messages[: last + 1], tools, prompt + answer))
    return [*pieces, prompt[done:], answer]


def pair_pieces(template: Template, pair: Pair, notes: set[str]) -> tuple[str, str, str]:
    """The text of the prompt, of the chosen answer and of the rejected one."""
    history, tools = template.adapt(pair.prompt), template.protect(pair.tools)
    prompt = template.render(history, tools, prompt=True)
    notes.update(_losses(history, tools, prompt))
    texts = []
    for answer in template.adapt([pair.chosen, pair.rejected]):
        texts.append(_answer(template, history, answer, tools, prompt))
        notes.update(_losses([answer], None, texts[-1]))
    return prompt, texts[0], texts[1]


def _answer(template: Template, history: list[Message], answer: Message, tools: Tools, prompt: str) -> str:
    """What the model has to write after `prompt`, up to its end-of-turn token."""
    whole = template.render([*history, answer], tools)
    if whole.startswith(prompt):
        text = whole[len(prompt) :]
    else:
        marked = [*history[:-1], _marked(history[-1])]
        _, found, turn = template.render([*marked, answer], tools).rpartition(MARK)
        if not found:
            raise Dropped(_UNSHOWN)
        text = turn[len(shared_start(_opening(template, history, tools), turn)) :]
    if template.opens_thought and prompt.rstrip().endswith("<think>"):
        text = _close_thought(text, answer)
    text = text[: _last_end(template, text, 0, len(text)) or len(text)]
    if not _shows(answer, text):
        raise Dropped(_UNSHOWN)
    return text


def _close_thought(text: str, answer: Message) -> str:
    """The prompt has opened a thinking block. Some templates then write the answer with no block at all."""
    if "</think>" in text:
        return text.lstrip().removeprefix("<think>").lstrip("\n") if text.lstrip().startswith("<think>") else text
    inline = answer["content"].rpartition("</think>")[0].strip().removeprefix("<think>")
    thought = (answer.get("reasoning_content") or inline).strip("\n")
    return f"{thought}\n</think>\n\n" + (text.lstrip("\n") if inline else text)


def _shows(answer: Message, text: str) -> bool:
    """False for a bare tool call that the template leaves out: the turn would teach an empty reply."""
    if answer["content"].strip() or "tool_calls" not in answer:
        return bool(text)
    return all(name in text for name in _names(answer["tool_calls"]))


def _marked(message: Message) -> Message:
    """The mark goes before the closing white space, which the template may trim."""
    content = message["content"]
    size = len(content.rstrip())
    return message | {"content": content[:size] + MARK + content[size:]}


def _opening(template: Template, history: list[Message], tools: Tools) -> str:
    """What the template writes between the last message of `history` and the first token that the model writes."""
    return template.render([*history[:-1], _marked(history[-1])], tools, prompt=True).rpartition(MARK)[2]


def _last_end(template: Template, text: str, start: int, stop: int) -> int:
    return max((found.end() for found in template.end.finditer(text, start, stop)), default=0)


def _earlier_answers(template: Template, history: list[Message], tools: Tools, text: str) -> Iterator[tuple[int, int]]:
    """The span in `text` of each answer in `history` that is trained."""
    places = _places(template, history, tools, text)
    openings: dict[str, str] = {}
    cursor = 0
    for at, turn in enumerate(history):
        if turn["role"] != "assistant":
            cursor = places.get(at, cursor)
            continue
        stop = next((places[later] for later in range(at + 1, len(history)) if later in places), len(text))
        start = cursor
        if at:
            before = history[at - 1]["role"]
            if before != "assistant" and at - 1 not in places:
                raise Dropped("the chat template leaves out a turn before an answer")
            said = history[at - 1]["content"].rstrip()
            if before not in openings:
                opening = _opening(template, [*history[: at - 1], history[at - 1] | {"content": said + _SPACE}], tools)
                skip = _last_end(template, opening, 0, len(opening)) if before == "assistant" else 0
                openings[before] = opening[skip:]
            space = history[at - 1]["content"][len(said) :]
            opening = openings[before].replace(_SPACE, space).replace(_escaped(_SPACE), _escaped(space))
            start += len(shared_start(opening, text, cursor))
        said = turn["content"].rpartition("</think>")[2].strip()
        said_end = found + len(said) if (found := text.find(said, start, stop)) >= 0 else start
        if at + 1 in places:
            cursor = _last_end(template, text, start, stop) or said_end
        else:
            cursor = end.end() if (end := template.end.search(text, said_end, stop)) else said_end
        if at and "weight" not in turn and cursor > start and _shows(turn, text[start:cursor]):
            yield start, cursor


def _places(template: Template, history: list[Message], tools: Tools, text: str) -> dict[int, int]:
    """Where in `text` each message ends that is not an answer."""
    marked = [
        turn if turn["role"] == "assistant" else turn | {"content": _numbered(turn, at)}
        for at, turn in enumerate(history)
    ]
    parts = template.render(marked, tools, prompt=True).split(MARK)
    if "".join(parts[::2]) != text:
        fix = "Give another template with --chat_template."
        raise BadRow("the chat template changes the turns so that the earlier answers cannot be found", fix)
    places, size = {}, 0
    for part, number in zip(parts[::2], parts[1::2], strict=False):
        size += len(part)
        places[int(number)] = size
    # A template may move the system prompt into a later turn.
    if history[0]["role"] == "system" and places.get(0, 0) > min(places.values(), default=0):
        del places[0]
    return places


def _numbered(message: Message, number: int) -> str:
    return _marked(message)["content"].replace(MARK, f"{MARK}{number}{MARK}")


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _names(functions: Tools) -> list[str]:
    return [str(item["function"].get("name", "")) for item in functions or () if isinstance(item["function"], dict)]


def _losses(messages: list[Message], tools: Tools, text: str) -> Iterator[str]:
    """A note for each kind of thing that the row holds and the text does not."""

    def lost(part: str) -> bool:
        part = part.strip()[-200:]
        return part not in text and _escaped(part) not in text

    for turn in messages:
        thought, _, said = turn["content"].rpartition("</think>")
        if lost(said):
            yield f"the chat template drops or changes {turn['role']} turns"
        if (thought or "reasoning_content" in turn) and lost(
            turn.get("reasoning_content") or thought.rpartition("<think>")[2]
        ):
            yield "the chat template drops reasoning"
        if any(map(lost, _names(turn.get("tool_calls")))):
            yield "the chat template drops tool calls"
    if any(map(lost, _names(tools))):
        yield "the chat template drops the list of tools"

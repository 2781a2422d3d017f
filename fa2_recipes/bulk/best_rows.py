"""Makes the rows of --keep best and --keep pairs, which `sft` and `dpo` train on."""

import base64
import json
from contextlib import suppress
from pathlib import Path

from fa2_recipes.bulk.asking import InputRow, Survey
from fa2_recipes.bulk.result_rows import CALLS, NO_DIFFERENCE, NO_GOOD, AllAnswers, Cells, Judged, free_names
from fa2_recipes.data.images.picture import Picture
from fa2_recipes.data.layouts.cells import fold
from fa2_recipes.data.layouts.columns import Columns
from fa2_recipes.data.rows import BadRow, Chat, Dropped, Findings, Message
from fa2_recipes.data.shapes import SHAPES
from fa2_recipes.data.tokens.image_parts import as_parts
from fa2_recipes.data.tokens.render import Rendering


class BestAnswers(AllAnswers):
    """TRL's layout of a `prompt` and a `completion`, as messages. The columns that made the prompt are left out."""

    _columns: tuple[str, ...] = ("completion",)

    def _names(self, survey: Survey) -> tuple[dict[str, str], dict[str, str]]:
        """A column that a recipe would read, such as the reference, takes another name."""
        own = ["prompt", *self._columns, *(f"reward_{name}" for name in self._columns if self._flags.reward)]
        own = ["reward" if name == "reward_completion" else name for name in own]
        own += [*["images"] * survey.has_images, "input", "tools", "chat_template_kwargs"]
        readers = [Columns(SHAPES[task].wanted, ()) for task in ("sft", "dpo")]
        others = [name for name in survey.names if name not in survey.asking]
        read = [name for name in others if fold(name) in map(fold, own) or any(one.used(name) for one in readers)]
        renamed = free_names(read, "original", others)
        return {name: renamed.get(name, name) for name in others}, {name: name for name in own}

    def _made(self, row: InputRow, answers: list[Judged], counts: Cells) -> list[Cells]:
        ranked = sorted(answers, key=lambda one: -(one.verdict.total or 0))
        trainable = ((one, turn) for one in ranked if one.verdict.is_good and (turn := self._turn(row, one)))
        if not (best := next(trainable, None)):
            counts[NO_GOOD] = 1
            return []
        kept = self._kept(row, ranked, *best)
        counts |= {CALLS: int(best[0].is_call)} if kept else {NO_DIFFERENCE: 1}
        return kept

    def _kept(self, row: InputRow, ranked: list[Judged], best: Judged, turn: Message) -> list[Cells]:
        reward = {"reward": best.verdict.total} if self._flags.reward else {}
        return [self._prompt(row, {"weight": 0}) | {"completion": [turn]} | reward]

    def _failed(self, row: InputRow) -> list[Cells]:
        return []

    def _prompt(self, row: InputRow, mask: Cells) -> Cells:
        """`mask` is added to the earlier answers of a chat. What has no fixed shape is JSON text, as Parquet needs."""
        assert row.example is not None
        history, example = _history(row), row.example
        turns = [_portable(turn | mask if turn["role"] == "assistant" else turn) for turn in history]
        cells: Cells = {"prompt": list(map(_in_parts, turns)) if self._has_images else turns}
        if row.question and row.question.pictures:
            cells["images"] = [_image(one, self._folder) for one in row.question.pictures]
        elif self._rows.is_formatted(history):
            # As a message, the text would be put in the chat format a second time.
            cells = {"input": history[0]["content"]}
        settings = {"tools": example.tools, "chat_template_kwargs": example.variables}
        return cells | {name: json.dumps(value, ensure_ascii=False) for name, value in settings.items() if value}

    def _turn(self, row: InputRow, one: Judged) -> Message | None:
        """The answer as a message. None if it cannot be trained: it is cut off, empty, or unfit for the template."""
        assert row.example is not None
        example, history, template = row.example, _history(row), self._rows.template
        thought = {"reasoning_content": one.reasoning} if one.reasoning else {}
        turn: Message = {"role": "assistant", "content": one.reply} | thought
        if begun := example.messages[len(history) :]:
            turn = begun[0] | {"content": begun[0]["content"] + one.answer.text}
        elif example.tools and row.question and self._reader:
            message, calls = self._read(row.question, one.answer)
            offered = [tool["function"].get("name") for tool in example.tools]
            if any(call.problem or call.name not in offered for call in calls):
                return None
            made = [{"type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in calls]
            turn |= {"content": message["content"].strip(), "tool_calls": made} if calls else {}
        with suppress(BadRow, Dropped):
            chat = Chat([*history, turn], example.tools, example.variables, is_text=True)
            rendering, found = Rendering(template, chat, Findings()), Findings()
            rendering.exchange(len(rendering.read) - 1)
            # A control token that is left in its text would be trained as plain characters.
            template.protect_turn(turn := rendering.read[-1], found)
            is_said = (turn["content"].strip() or "tool_calls" in turn) and not template.reasoning.is_unfinished(turn)
            return _portable(turn) if one.answer.ended and is_said and not found.typed else None
        return None


class BestAndWorst(BestAnswers):
    """The best good answer as `chosen`, and the worst whole answer as `rejected`."""

    _columns = ("chosen", "rejected")

    def _kept(self, row: InputRow, ranked: list[Judged], best: Judged, turn: Message) -> list[Cells]:
        for worst in reversed(ranked):
            is_worse = worst.verdict.total is not None and worst.verdict.total < (best.verdict.total or 0)
            if is_worse and (other := self._turn(row, worst)) and _gist(other) != _gist(turn):
                rewards = {"reward_chosen": best.verdict.total, "reward_rejected": worst.verdict.total}
                return [self._prompt(row, {}) | {"chosen": [turn], "rejected": [other]} | rewards]
        return []


KEEPS = {"all": AllAnswers, "best": BestAnswers, "pairs": BestAndWorst}


def _history(row: InputRow) -> list[Message]:
    """The prompt's messages, without an answer that it has begun."""
    assert row.example is not None
    *earlier, last = messages = row.example.messages
    return earlier if last["role"] == "assistant" and "tool_calls" not in last else messages


def _portable(turn: Message) -> Message:
    """With the arguments of its calls as JSON text, which is OpenAI's spelling."""
    calls = [
        call
        | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}}
        for call in turn.get("tool_calls", ())
    ]
    return turn | {"tool_calls": calls} if calls else turn


def _in_parts(turn: Message) -> Message:
    """With a list of parts as its content, which holds the place of each image."""
    content = as_parts(turn)["content"]
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    return {key: value for key, value in turn.items() if key != "images"} | {"content": parts}


def _image(picture: Picture, folder: Path) -> str:
    """Its path from `folder` if it lies in there, and else its bytes, since rows may not read files elsewhere."""
    if isinstance(picture.content, str) and Path(picture.content).is_relative_to(folder):
        return f"./{Path(picture.content).relative_to(folder)}"
    return f"data:application/octet-stream;base64,{base64.b64encode(picture.read()).decode()}"


def _gist(turn: Message) -> Message:
    return turn | {"content": turn["content"].strip()}

"""Reads the turns of a chat out of a row of any layout."""

import re
from typing import Any

from fa2_recipes.data import corrections
from fa2_recipes.data.layouts import messages, parts, preferences, tools
from fa2_recipes.data.layouts.cells import checked, fold, folded, text, unspell
from fa2_recipes.data.layouts.columns import Columns, Layout, example, is_answer
from fa2_recipes.data.readers.shapes import is_chat
from fa2_recipes.data.rows import BadRow, Chat, Dropped, Findings, Message, Row

_SPELLED_MESSAGES = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|from|content|value|messages)["']\s*:""")
_HAS_SPEAKER = re.compile(r"""["'](role|from)["']\s*:""")


def record(row: Row) -> dict[str, Any]:
    """A row's cells by the name of their column. Raises BadRow."""
    if isinstance(row.value, BadRow):
        raise row.value
    if isinstance(row.value, dict):
        return row.value
    if is_chat(row.value):
        return {"messages": row.value}
    raise BadRow("the row is not an object with named columns", 'Write it as {"prompt": "...", "answer": "..."}.')


class Reading:
    """One row and its layout, from which a shape makes its example. Raises BadRow, and its methods also Dropped."""

    def __init__(self, row: Row, columns: Columns, found: Findings) -> None:
        self.found = found
        self.record = preferences.as_columns(record(row)) if columns.wanted.takes_pairs else record(row)
        self.layout = self._recognise(columns)
        self.cells = {role: self.record[name] for role, name in self.layout.columns.items()}
        """The cell for each role."""
        for role in self.cells.keys() & {"prompt", "input", "answer", "chosen", "rejected"} if row.flat else ():
            cell = self.cells[role]
            if isinstance(cell, str) and _SPELLED_MESSAGES.match(cell) and _HAS_SPEAKER.search(cell):
                self.cells[role] = unspell(cell, self.name(role))

    def _recognise(self, columns: Columns) -> Layout:
        try:
            # A table that mixes layouts has nulls in the columns of the others.
            layout = columns.layout(tuple(name for name, cell in self.record.items() if cell is not None))
        except BadRow:
            layout = columns.layout(tuple(self.record))
        is_chat_alone = "messages" in layout.columns and "rejected" not in layout.columns
        if is_chat_alone and any(map(is_answer, layout.unused)):
            name = layout.columns["messages"]
            chat = messages.conversation(self.record[name], repr(name), Findings())
            if not chat or chat[-1]["role"] != "assistant":
                layout = columns.layout(tuple(self.record), True)
        return layout

    def name(self, role: str) -> str:
        """The name of the role's column, quoted for an error message."""
        return repr(self.layout.columns.get(role, role))

    def text(self, role: str) -> str:
        return text(self.cells[role], self.name(role)) if role in self.cells else ""

    def _messages(self, role: str) -> list[Message]:
        return messages.conversation(self.cells[role], self.name(role), self.found)

    def start(self) -> Chat:
        """The row's messages, or else its question. Without the columns of answers and of the system prompt."""
        cells = self.cells
        for role in ("prompt", "input"):
            if isinstance(request := cells.get(role), dict) and "messages" in request:  # OpenAI's preference format
                cells |= {"tools": cells.get("tools", request.get("tools")), role: request["messages"]}
        turns = self._messages("messages") if "messages" in cells else self._question()
        return Chat(turns, tools.schemas(cells.get("tools")), self._variables())

    def answered(self) -> Chat:
        """`start`, with the answer's column if the row has one."""
        chat = self.start()
        if "answer" in self.cells:
            chat.messages = self.continued(chat.messages, "answer")
            if reasoning := self.text("reasoning"):
                chat.messages[-1]["reasoning_content"] = reasoning
        return chat

    def _question(self) -> list[Message]:
        """The earlier turns, then one user turn made of the prompt, the input and the context."""
        turns = self._history() if self.cells.get("history") else []
        asked = []
        for role in ("prompt", "input", "context"):
            if isinstance(self.cells.get(role), list | dict):
                turns += self._messages(role)
            elif (part := self.text(role)).strip():
                if part.rstrip().endswith("\n\nAssistant:") and (spoken := messages.transcript(part, self.name(role))):
                    turns += spoken[:-1]
                else:
                    asked.append(part)
        if asked and turns and turns[-1]["role"] == "user":
            turns[-1]["content"] = "\n\n".join([turns[-1]["content"], *asked])
        elif asked:
            turns.append({"role": "user", "content": "\n\n".join(asked)})
        return turns

    def _history(self) -> list[Message]:
        """Earlier turns, as messages or as [question, answer] lists."""
        cell, what = self.cells["history"], self.name("history")
        cell = unspell(cell, what) if isinstance(cell, str) else cell
        if isinstance(cell, list) and all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in cell):
            roles = ("user", "assistant")
            cell = [{"role": role, "content": said} for turn in cell for role, said in zip(roles, turn, strict=True)]
        return messages.conversation(cell, what, self.found)

    def _variables(self) -> dict[str, Any]:
        if not (cell := self.cells.get("chat_template_kwargs")):
            return {}
        what = self.name("chat_template_kwargs")
        cell = unspell(cell.strip() or "{}", what) if isinstance(cell, str) else cell
        if not isinstance(cell, dict):
            raise BadRow(f"{what} is not an object", 'Write it as {"enable_thinking": false}.')
        self.found.corrections.add(corrections.SETTINGS)
        return {key: value for key, value in checked(cell, what).items() if value is not None}

    def continued(self, prompt: list[Message], role: str) -> list[Message]:
        """The whole chat that ends in the answer in `role`, which may repeat the prompt."""
        what = self.name(role)
        if "messages" in self.cells and prompt and prompt[-1]["role"] == "assistant":
            prompt = prompt[:-1]  # The answer's own column takes the place of the one in the chat.
        if isinstance(self.cells[role], list | dict):
            turns = self._messages(role) or [{"role": "assistant", "content": ""}]
        else:
            answer = self.text(role)
            turns = [] if prompt and not answer.startswith("\n\nHuman:") else messages.transcript(answer, what)
            turns = turns or [{"role": "assistant", "content": answer}]
        if turns[0]["role"] == "assistant":
            if not self.cells.keys() & {"messages", "prompt", "input", "context"}:
                unused = self.layout.unused
                others = f" (the other columns: {', '.join(map(repr, unused[:20]))})" if unused else ""
                cause = f"{what} holds only an answer, and no column is known to hold the question{others}"
                raise BadRow(cause, f"Name it with {example(['prompt'], unused)}.")
            if not prompt:
                raise Dropped("empty question")
            return prompt + turns
        asked = [turn["content"].strip() for turn in turns if turn["role"] == "user"]
        if not all(any(turn["content"].strip() in one for one in asked) for turn in prompt if turn["role"] == "user"):
            raise BadRow(f"{what} is a whole chat, but its question is not the row's prompt", "Keep the question once.")
        system = prompt[:1] if prompt and prompt[0]["role"] == "system" != turns[0]["role"] else []
        return system + turns

    def with_system(self, chat: list[Message]) -> list[Message]:
        """`chat` behind the system prompt's column, if the row has one."""
        if (cell := self.cells.get("system")) is None:
            return chat
        message, what = {"role": "system", "content": ""}, self.name("system")
        if isinstance(cell, dict):  # Vertex gives a message, and Bedrock and Anthropic a list of parts.
            cell = folded(cell).get("parts", cell.get("content", [cell]))
        parts.read(message, cell if isinstance(cell, list) else [cell], what, self.found)
        if not message["content"].strip():
            return chat
        if fold(self.layout.columns["system"]) == "systeminstruction":
            self.found.corrections.add(corrections.SETTINGS)
        if not chat or chat[0]["role"] != "system":
            return [message, *chat]
        if chat[0]["content"].strip() != message["content"].strip():
            raise BadRow(f"{what} and the first message give different system prompts", "Keep one of them.")
        return chat


def require_last_answer(chat: list[Message]) -> None:
    if not chat or chat[-1]["role"] != "assistant":
        raise Dropped("no answer")
    require_substance([turn | {"weight": 0} for turn in chat[:-1]] + [chat[-1]])


def require_substance(chat: list[Message]) -> None:
    answers = [at for at, turn in enumerate(chat) if turn["role"] == "assistant" and "weight" not in turn]
    if not answers:
        is_masked = any("weight" in turn for turn in chat)
        raise Dropped("every answer is marked as not to be trained" if is_masked else "no answer")
    if not all(chat[at]["content"].strip() or "tool_calls" in chat[at] for at in answers):
        raise Dropped("empty answer")
    before = chat[: answers[-1]]
    if all(turn["role"] == "assistant" for turn in before) or not all(
        turn["content"].strip() for turn in before if turn["role"] == "user"
    ):
        raise Dropped("empty question")

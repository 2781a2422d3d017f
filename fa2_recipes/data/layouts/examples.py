"""Reads the turns of a chat out of a row of any layout."""

import re
from typing import Any

from fa2_recipes.data.layouts import masks, material, media, messages, parts, tools
from fa2_recipes.data.layouts.cells import checked, folded, text, unspell
from fa2_recipes.data.layouts.columns import VARIABLES, ColumnLayout, Columns, example, undecided
from fa2_recipes.data.readers.class_labels import ClassName
from fa2_recipes.data.readers.shapes import is_chat, is_message
from fa2_recipes.data.rows import IMAGE, IMAGE_MARK, BadRow, Chat, Dropped, Findings, Message, Record

_SPELLED_MESSAGES = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|from|content|value|messages)["']\s*:""")
_ASKING = {"messages", "prompt", "input", "context"}
_HAS_SPEAKER = re.compile(r"""["'](role|from)["']\s*:""")


def record(row: Record) -> dict[str, Any]:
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

    def __init__(self, row: Record, columns: Columns, found: Findings) -> None:
        self.found = found
        found.good_if = columns.good_if
        self.record = columns.wanted.unfold(record(row))
        self.layout = self._recognise(columns)
        self.cells = {role: self.record[name] for role, name in self.layout.columns.items()}
        """The cell for each role."""
        for role in self.cells.keys() & {"prompt", "input", "answer", "chosen", "rejected"} if row.flat else ():
            cell = self.cells[role]
            if isinstance(cell, str) and _SPELLED_MESSAGES.match(cell) and _HAS_SPEAKER.search(cell):
                self.cells[role] = unspell(cell, self.name(role))
        said = str(media.without_content(list(self.cells.values()))) if self.layout.media else ""
        self.images = media.of_columns(self.record, self.layout.media, bool(columns.images), said, found)
        """The images in the row's columns, by column. `completed` puts them into the chat."""
        self._columns = columns
        judged = (self.record[name] for name in self.layout.verdicts)
        if any(isinstance(cell, ClassName) and cell.number < 0 for cell in (*self.cells.values(), *judged)):
            raise Dropped("no label")

    def _recognise(self, columns: Columns) -> ColumnLayout:
        try:
            # A table that mixes layouts has nulls in the columns of the others.
            layout = columns.layout(tuple(name for name, cell in self.record.items() if cell is not None))
        except BadRow:
            layout = columns.layout(tuple(self.record))
        is_chat_alone = "messages" in layout.columns and "rejected" not in layout.columns
        if is_chat_alone and "answer" in map(columns.role_of, layout.unused):
            name = layout.columns["messages"]
            chat = messages.conversation(self.record[name], repr(name), Findings(columns.good_if))
            if not chat or chat[-1]["role"] != "assistant":
                layout = columns.layout(tuple(self.record), True)
        return layout

    @property
    def unused(self) -> list[str]:
        """The columns that give the row nothing. An empty column of images does not count."""
        empty = [name for name in self.layout.media if not media.listed(self.record[name], name)]
        return [name for name in self.layout.unused if name not in self.images and name not in empty]

    @property
    def is_chat(self) -> bool:
        """Whether the row gives its prompt as messages, and not as text."""
        cells = self.cells
        return "messages" in cells or any(isinstance(cells.get(role), list | dict) for role in ("prompt", "input"))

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
        if self._asks_by_image:
            turns.append({"role": "user", "content": IMAGE_MARK * sum(map(len, self.images.values()))})
        return Chat(turns, tools.schemas(cells.get("tools")), self._variables(), is_text=not self.is_chat)

    @property
    def _asks_by_image(self) -> bool:
        has_question = self.cells.keys() & _ASKING
        is_whole = any(isinstance(self.cells.get(role), list) for role in ("answer", "chosen"))
        return bool(self.images) and self.layout.asks_by_image and not (has_question or is_whole)

    @property
    def _has_null_question(self) -> bool:
        return any(cell is None and self._columns.role_of(name) in _ASKING for name, cell in self.record.items())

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
            is_nested = isinstance(cell := self.cells.get(role), list | dict)
            if is_nested and (role != "context" or is_chat(cell) or is_message(cell)):
                turns += self._messages(role)
            elif (part := material.document(cell, self.name(role)) if is_nested else self.text(role)).strip():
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
        own = {role: said for role in VARIABLES if (said := self.text(role).strip())}
        if not (cell := self.cells.get("chat_template_kwargs")):
            return own
        what = self.name("chat_template_kwargs")
        cell = unspell(cell.strip() or "{}", what) if isinstance(cell, str) else cell
        if not isinstance(cell, dict):
            raise BadRow(f"{what} is not an object", 'Write it as {"enable_thinking": false}.')
        return own | {key: value for key, value in checked(cell, what).items() if value is not None}

    def continued(self, prompt: list[Message], role: str) -> list[Message]:
        """The whole chat that ends in the answer in `role`, which may repeat the prompt."""
        what = self.name(role)
        if "messages" in self.cells and prompt and prompt[-1]["role"] == "assistant":
            prompt = prompt[:-1]  # The answer's own column takes the place of the one in the chat.
        if isinstance(self.cells[role], list | dict):
            turns = self._messages(role) or [{"role": "assistant", "content": ""}]
        else:
            answer = self.text(role)
            if self._asks_by_image and answer.startswith(IMAGE_MARK):  # A caption may begin with its image's mark.
                answer = answer.replace(IMAGE_MARK, "", sum(map(len, self.images.values()))).lstrip()
            turns = [] if prompt and not answer.startswith("\n\nHuman:") else messages.transcript(answer, what)
            turns = turns or [{"role": "assistant", "content": answer}]
        if turns[0]["role"] == "assistant":
            if not (self.cells.keys() & _ASKING or self._asks_by_image or self._has_null_question):
                unused = self.unused
                others = f" (the other columns: {', '.join(map(repr, unused[:20]))})" if unused else ""
                cause = f"{what} holds only an answer, and no column is known to hold the question{others}"
                raise BadRow(cause, f"Name it with {example(['prompt'], unused)}.")
            if not prompt:
                raise Dropped("empty question")
            return prompt + turns
        asked = [turn["content"].strip() for turn in turns if turn["role"] == "user"]
        asked += [one.replace(IMAGE, "") for one in asked]
        if not all(any(turn["content"].strip() in one for one in asked) for turn in prompt if turn["role"] == "user"):
            raise BadRow(f"{what} is a whole chat, but its question is not the row's prompt", "Keep the question once.")
        system = prompt[:1] if prompt and prompt[0]["role"] == "system" != turns[0]["role"] else []
        return system + turns

    def judge(self, chat: list[Message]) -> None:
        """Masks the answers of `chat` that a column marks as not to be trained. Raises Dropped for a bad row."""
        for column in self.layout.verdicts:
            if isinstance(value := self.record[column], list) and "messages" in self.cells:
                masks.apply_list(column, value, chat, self.found)
            else:
                masks.check_verdict(column, value, chat[-1]["content"] if chat else "", self.found)

    def completed(self, chat: list[Message]) -> list[Message]:
        """`chat` with what the row keeps in columns of their own: a system prompt, a document, choices and images."""
        chat, columns = self._with_material(self._with_system(chat)), self._columns
        self._refuse_missed_material(chat)
        if self.images or any("images" in turn for turn in chat):
            if not columns.reads_images:
                fix = (
                    "Take a vision-language model."
                    + " If the text stands without it, give --columns image=none." * bool(self.images)
                )
                raise BadRow("the row holds an image, which the model does not read: only text is trained", fix)
            return media.placed(chat, [one for sources in self.images.values() for one in sources])
        if columns.reads_images and "image" not in columns.vacant:
            media.refuse_bare_marks(chat, has_column=any(map(columns.is_media, self.record)))
            if not (columns.images or self.found.is_kept):
                media.refuse_unread({name: self.record[name] for name in self.unused}, self.found)
        return chat

    def _with_material(self, chat: list[Message]) -> list[Message]:
        cells = self.cells
        asked = [at for at, turn in enumerate(chat) if turn["role"] == "user" and turn["content"].strip()]
        if not asked or not (self.layout.options or cells.keys() & {"context", "document", "choices"}):
            return chat
        chat, said = [dict(turn) for turn in chat], "\n".join(turn["content"] for turn in chat[: asked[-1] + 1])
        # A whole chat is about its document, and `_question` has placed the context of a question.
        roles, at = (("document", "context"), asked[0]) if "messages" in cells else (("document",), asked[-1])
        for role in roles:
            part = material.document(cells.get(role), self.name(role))
            if all(line.strip() in said for line in part.split("\n")):
                continue
            column = self.layout.columns[role]
            if (role == "document" and material.is_citation(column, part)) or self._is_answer_in_chat(part):
                self.found.unused_columns.append(column)
            else:
                chat[at]["content"] = f"{part}\n\n{chat[at]['content']}"
        options = {material.choice_label(name): self.record[name] for name in self.layout.options}
        if part := material.choices(options or cells.get("choices"), self.name("choices"), said):
            chat[asked[-1]]["content"] += f"\n\n{part}"
        return chat

    def _refuse_missed_material(self, chat: list[Message]) -> None:
        for column, role in self.layout.hinted.items():
            question = next((turn["content"].strip() for turn in reversed(chat) if turn["role"] == "user"), "")
            answers = " ".join(str(self.cells.get(side, "")) for side in ("answer", "chosen", "rejected"))
            if material.is_missed(role, self.record[column], question, answers):
                raise undecided(column, role)

    def _is_answer_in_chat(self, part: str) -> bool:
        """A table that was turned into chats may have kept the column that their answers came from."""
        turns = self._messages("messages") if "messages" in self.cells else []
        return any(turn["role"] == "assistant" and turn["content"].strip() == part for turn in turns)

    def _with_system(self, chat: list[Message]) -> list[Message]:
        if (cell := self.cells.get("system")) is None:
            return chat
        message, what = {"role": "system", "content": ""}, self.name("system")
        if isinstance(cell, dict):  # Vertex gives a message, and Bedrock and Anthropic a list of parts.
            cell = folded(cell).get("parts", cell.get("content", [cell]))
        parts.read(message, cell if isinstance(cell, list) else [cell], what, self.found)
        if not message["content"].strip():
            return chat
        if not chat or chat[0]["role"] != "system":
            return [message, *chat]
        if chat[0]["content"].strip() != message["content"].strip():
            raise BadRow(f"{what} and the first message give different system prompts", "Keep one of them.")
        return chat


def require_last_answer(chat: list[Message]) -> None:
    """As `require_substance`, for a chat in which only the last turn is trained."""
    if not chat or chat[-1]["role"] != "assistant":
        raise Dropped("no answer")
    require_substance([turn | {"weight": 0} for turn in chat[:-1]] + [chat[-1]])


def require_substance(chat: list[Message]) -> None:
    """Raises Dropped unless `chat` has an answer to train, and no such answer or question before it is empty."""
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

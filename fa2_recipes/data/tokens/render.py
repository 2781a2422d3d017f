"""Renders a chat or a pair as pieces of text, of which every second one is trained.

The text before the last answer of a sequence is exactly what the model sees at inference. A template may write
earlier answers otherwise than the model generates them, and then --train_on turns gives each a sequence of its own.
"""

from collections.abc import Iterable

from fa2_recipes.data.rows import IMAGE, Chat, Dropped, Findings, Message, Pair, Prompt
from fa2_recipes.data.tokens import earlier_turns as earlier
from fa2_recipes.data.tokens import omissions, variables
from fa2_recipes.data.tokens.marks import MARK, marked, shared_start
from fa2_recipes.data.tokens.template import Setting, Template

Pieces = list[str]
_UNSHOWN = "the chat template cannot show the answer"
_NO_CALL = "the chat template cannot write a tool call"
_THOUGHT_MARK, _BEGUN_MARK = "\ud803", "\ud804"
_REWRITTEN = (
    "the chat template writes an earlier answer otherwise than the model generates it "
    "(--train_on turns trains each as it is generated)"
)


class Rendering:
    """The text of one example. Its methods add to `found` what is left out, and raise BadRow or Dropped."""

    def __init__(self, template: Template, example: Chat | Pair | Prompt, found: Findings) -> None:
        self.template, self.found = template, found
        turns = example.prompt if isinstance(example, Pair) else example.messages
        self._last = turns[-1] if turns else {}
        self._finished = ""
        """The row's only question, if that is a whole prompt in the model's chat format."""
        if (isinstance(example, Prompt) or example.is_text) and (asked := _only_question(turns)):
            self._finished = template.as_prompt(asked)
        self._setting = template.setting(example.tools, example.variables, found)
        if isinstance(example, Pair):
            self.read = template.read([*example.prompt, example.chosen])
            self.read += template.read([*example.prompt, example.rejected])[-1:]
        else:
            self.read = template.read(example.messages)
        """The messages in the form that is rendered. A pair's end in the chosen and the rejected answer."""
        if self._finished:
            self.read = [self.read[0], *map(self._without_end, self.read[1:])]
        markers = template.reasoning.markers
        is_begun = isinstance(example, Prompt) and self._last.get("role") == "assistant"
        # Control tokens are meant in these turns, so they do not count as typed.
        meant = [0] * bool(self._finished)
        meant += [len(turns) - 1] * bool(is_begun and markers and markers.is_open_in(self._last["content"]))
        self._messages = [
            template.protect_turn(template.ordered(turn), Findings() if at in meant else found)
            for at, turn in enumerate(self.read)
        ]
        self.trained = [at for at, turn in enumerate(self.read) if turn["role"] == "assistant" and "weight" not in turn]
        """The indices of the answers that are trained."""

    def pair(self) -> list[Pieces]:
        """The prompt with the chosen answer, and the prompt with the rejected one."""
        history, answers = self._messages[:-2], self._messages[-2:]
        setting = self._setting_for(len(self._messages) - 1)
        prompt = self._prompt(history, setting)
        return [[prompt, self._trained_answer(history, answer, setting, prompt)] for answer in answers]

    def answers(self, train_all: bool = False) -> Pieces:
        """One sequence. With `train_all`, all of it is trained but the answers that are marked otherwise."""
        self._note_untrained()
        last = self.trained[-1]
        history, setting = self._messages[:last], self._setting_for(last)
        prompt = self._prompt(history, setting)
        if train_all and omissions.LOST_CALL in omissions.of_prompt(history, None, prompt):
            raise Dropped(_NO_CALL)
        has_masks = train_all and any("weight" in turn for turn in history)
        pieces, is_masked, done = [], [], 0
        for span in earlier.answers(self.template, history, setting, prompt) if has_masks or self.trained[1:] else ():
            masked = "weight" in history[span.at]
            if has_masks if masked else span.at and self._is_trainable(history, span, setting, prompt):
                pieces += [prompt[done : span.start], prompt[span.start : span.end]]
                is_masked += [False, masked]
                done = span.end
        pieces += [prompt[done:], self._trained_answer(history, self._messages[last], setting, prompt)]
        if not train_all:
            return pieces
        placed = zip(pieces, [*is_masked, False, False], strict=True)
        return [part for piece, masked in placed for part in ((piece, "") if masked else ("", piece))]

    def turns(self) -> list[Pieces]:
        """Each answer after its own prompt. An answer joins the sequence before it if its prompt begins with that."""
        self._note_untrained()
        sequences: list[Pieces] = []
        text = ""
        for at in filter(None, self.trained):
            try:
                prompt, answer = self.exchange(at)
            except Dropped as reason:
                if str(reason) == _NO_CALL and (self._messages[at]["content"].strip() or at == self.trained[-1]):
                    raise
                self._note_unshown(self._messages[at])
                continue
            if sequences and prompt.startswith(text):
                sequences[-1] += [prompt[len(text) :], answer]
            else:
                sequences.append([prompt, answer])
            text = prompt + answer
        if not sequences:
            raise Dropped(_UNSHOWN)
        return sequences

    def exchange(self, at: int) -> Pieces:
        """The prompt of the answer at index `at`, and that answer."""
        history, setting = self._messages[:at], self._setting_for(at)
        prompt = self._prompt(history, setting)
        return [prompt, self._trained_answer(history, self._messages[at], setting, prompt)]

    def prompt(self) -> str:
        """The text after which the model answers all the messages. If the last is an answer, it goes on with that."""
        if self._last.get("role") != "assistant" or "tool_calls" in self._last or len(self._messages) == 1:
            return self._prompt(self._messages, self._setting)
        *history, begun = self._messages
        markers = self.template.reasoning.markers
        if markers and markers.is_open_in(self._last["content"]):
            prompt = self._prompt(history, self.template.thinking(self._setting))
            before, start, thought = self._last["content"].partition(markers.start.strip())
            before, thought = self.template.protect([before, thought], Findings())
            return prompt + before + (thought.lstrip("\n") if markers.opened_by(prompt) else start + thought)
        setting = self._setting_for(len(history))
        prompt = self._prompt(history, setting)
        if not (begun["content"] or "reasoning_content" in begun):
            return prompt
        text = self._answer(history, begun | {"content": begun["content"] + _BEGUN_MARK}, setting, prompt)
        if _BEGUN_MARK not in text:
            raise Dropped(_UNSHOWN)
        return prompt + text.partition(_BEGUN_MARK)[0]

    def _without_end(self, answer: Message) -> Message:
        """The answer to a prompt in the chat format may be in that format too, with its end of turn."""
        said, ends = answer["content"].rstrip(), self.template.ends.tokens
        return next((answer | {"content": said.removesuffix(end)} for end in ends if said.endswith(end)), answer)

    def _setting_for(self, at: int) -> Setting:
        """Thinking is turned on where the answers to the last question hold reasoning to train."""
        for turn in reversed(self._messages[: at + 1]) if self.template.reasoning.switch else ():
            if turn["role"] == "user":
                break
            if "reasoning_content" in turn and "weight" not in turn:
                return self.template.thinking(self._setting)
        return self._setting

    def _prompt(self, history: list[Message], setting: Setting) -> str:
        shown = sum(turn["content"].count(IMAGE) for turn in history)
        self.found.images_shown = max(self.found.images_shown, shown)
        if self._finished and len(history) == 1:
            return self._finished
        self.found.variables |= variables.of_row(setting.variables)
        prompt = self.template.render(history, setting, prompt=True)
        omitted = set(omissions.of_prompt(history, setting.tools, prompt))
        if {omissions.LOST_CALL, omissions.LOST_RESULT} <= omitted:  # The answer would come from nowhere.
            raise Dropped(_NO_CALL)
        if omissions.LOST_RESULT in omitted and not any("tool_calls" in turn for turn in history):
            raise Dropped("the chat template cannot write a tool's result")
        self._note(omitted)
        return prompt

    def _trained_answer(self, history: list[Message], answer: Message, setting: Setting, prompt: str) -> str:
        markers = self.template.reasoning.markers
        if "reasoning_content" in answer and markers and markers.closed_by(prompt):
            self._note(["drops reasoning"], " where thinking is turned off")
            answer = {key: value for key, value in answer.items() if key != "reasoning_content"}
        text = self._answer(history, answer, setting, prompt)
        _require_calls(answer, text)
        if not omissions.is_shown(answer, text):
            raise Dropped(_UNSHOWN)
        self._note(omissions.of_answer(answer, text), ", so that part is not trained")
        return text

    def _answer(self, history: list[Message], answer: Message, setting: Setting, prompt: str) -> str:
        """What the model has to write after `prompt`, up to its end-of-turn token."""
        template = self.template
        if thought := answer.get("reasoning_content", ""):
            answer = answer | {"reasoning_content": marked(thought, _THOUGHT_MARK)}
        whole = template.render([*history, answer], setting)
        if whole.startswith(prompt):
            text = whole[len(prompt) :]
        else:
            before = history[-1] | {"content": marked(history[-1]["content"])}
            _, found, turn = template.render([*history[:-1], before, answer], setting).rpartition(MARK)
            if not found:
                raise Dropped(_UNSHOWN)
            text = turn[len(shared_start(template.opening(history, setting), turn)) :]
        text = template.reasoning.completed(prompt, text, "" if _THOUGHT_MARK in text else thought)
        return template.ends.finished(text.replace(_THOUGHT_MARK, ""), "tool_calls" in answer)

    def _is_trainable(self, history: list[Message], span: earlier.Span, setting: Setting, prompt: str) -> bool:
        """Whether the template shows an earlier answer. Notes how it differs from what the model generates."""
        answer, text = history[span.at], prompt[span.start : span.end]
        if not omissions.is_shown(answer, text):
            self._note_unshown(answer)
            return False
        _require_calls(answer, text)
        hint = " (--train_on turns may train it)" * bool(self.template.reasoning.markers)
        self._note(omissions.of_answer(answer, text), f" in an earlier answer, so that part is not trained{hint}")
        if self._is_rewritten(history, span, setting, prompt):
            self.found.notes.add(_REWRITTEN)
        return True

    def _is_rewritten(self, history: list[Message], span: earlier.Span, setting: Setting, prompt: str) -> bool:
        """Rendering each answer again would be slow, so the first of a kind decides for all."""
        before, answer = history[: span.at], history[span.at]
        asked_again = any(turn["role"] == "user" for turn in history[span.at :])
        kind = (before[-1]["role"], *answer, bool(answer["content"]), asked_again, repr(setting.variables))
        if kind not in self.template.rewrites:
            own_prompt = self.template.render(before, setting, prompt=True)
            generated = self.template.opening(before, setting) + self._answer(before, answer, setting, own_prompt)
            is_same = before[-1]["role"] == "assistant" or prompt.startswith(generated, span.after)
            self.template.rewrites[kind] = not is_same
        return self.template.rewrites[kind]

    def _note_unshown(self, answer: Message) -> None:
        omitted = omissions.of_answer(answer, "") if "tool_calls" in answer else ["shows no whole turn for an answer"]
        self._note(omitted, ", so that part is not trained")

    def _note_untrained(self) -> None:
        if self.trained[0] == 0:
            self.found.notes.add("an answer that opens a chat has no prompt, so it is not trained")
        if self.trained[-1] < len(self._messages) - 1:
            self.found.notes.add("the turns after the last trained answer are left out")

    def _note(self, omitted: Iterable[str], more: str = "") -> None:
        for what in omitted:
            self.found.notes.add(f"the chat template {what}{more}")


def _require_calls(answer: Message, text: str) -> None:
    """Without its call, "Let me check." would be trained as a whole answer."""
    if omissions.LOST_CALL in omissions.of_answer(answer, text):
        raise Dropped(_NO_CALL)


def _only_question(turns: list[Message]) -> str:
    """The text of the first turn, if it is the user's and at most one answer follows it."""
    return turns[0]["content"] if [turn["role"] for turn in turns] in (["user"], ["user", "assistant"]) else ""

"""Makes the output's rows of an input row: one for each answer, with its reasoning and its rewards."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from fa2_recipes import data
from fa2_recipes.bulk.asking import InputRow, InputRows, Survey
from fa2_recipes.bulk.generate_flags import GenerateFlags
from fa2_recipes.bulk.rewarding import Rewarding, Verdict
from fa2_recipes.data.layouts.cells import fold
from fa2_recipes.data.rows import Message
from fa2_recipes.errors import InputError
from fa2_recipes.evaluation.metrics import tool_calls
from fa2_recipes.evaluation.metrics.metric import Metric
from fa2_recipes.generation.answering import Answer
from fa2_recipes.rollouts.hosting import ToolCall
from fa2_recipes.rollouts.replies import ReplyReader
from fa2_recipes.terminal import console

Cells = dict[str, Any]
NO_GOOD, NO_DIFFERENCE, UNANSWERED = "have no good answer", "have no worse answer to pair it with", "cannot be answered"
UNREAD, CALLS = "cannot be scored", "call a tool"


class Judged(NamedTuple):
    answer: Answer
    reasoning: str
    reply: str
    is_call: bool
    verdict: Verdict
    probabilities: list[float]

    @property
    def finish_reason(self) -> str:
        return "length" if not self.answer.ended else "tool_calls" if self.is_call else "stop"


class AllAnswers:
    """Each answer is a row, with the input's columns. Ours take another name where the input has the same."""

    def __init__(self, flags: GenerateFlags, rewards: Sequence[Metric], rows: InputRows, survey: Survey) -> None:
        self._flags, self._rows, self._rewarding = flags, rows, Rewarding(flags, rewards, rows)
        self._has_images, self._folder = survey.has_images, Path(flags.output).expanduser().resolve().parent
        self._parts = [reward.name for reward in rewards if len(rewards) > 1]
        self.inputs, self._own = self._names(survey)
        """The output's name for each column of the input that it has."""
        self.header = [*self.inputs.values(), *self._own.values()]

    def finish(self, rows: Sequence[InputRow]) -> None:
        """Gives each answered row its `result`: our cells of its output rows, and what it adds to the summary."""
        given = [(row.question, dict(one)) for row in rows for one in row.answers or () if row.question]
        shares = [fields.pop("probabilities", []) for _, fields in given]
        questions, answers = [question for question, _ in given], [Answer(**fields) for _, fields in given]
        parts = data.split_reasoning(self._rows.tokenizer, [answer.text for answer in answers])
        texts = list(map(self._split, questions, answers, parts))
        thoughts, replies = [thought for thought, _ in texts], [reply for _, reply in texts]
        calls = list(map(self._is_call, questions, answers, replies))
        verdicts = self._rewarding.judge(questions, answers, calls)
        every = map(Judged, answers, thoughts, replies, calls, verdicts, shares)
        for row in rows:
            own = [next(every) for _ in row.answers or ()]
            totals = [one.verdict.total for one in own if one.verdict.total is not None]
            counts: Cells = {"answers": len(own), "tokens": sum(len(one.answer.ids) for one in own)}
            counts |= {"cut off": sum(not one.answer.ended for one in own), "scored": len(totals)}
            errors = [one.verdict.error for one in own if one.verdict.error]
            counts[UNREAD] = len(errors)
            counts["reward"] = sum(totals)
            row.result = {"lines": self._made(row, own, counts), "counts": counts, "errors": errors[:1]}

    def lines(self, row: InputRow, counts: Counter[str]) -> list[Cells]:
        """The output's rows. Adds to `counts`."""
        result = row.result or {"lines": self._failed(row), "counts": {UNANSWERED: 1}}
        counts.update(result["counts"] | {"lines": len(result["lines"])})
        cells = {self.inputs[name]: cell for name, cell in row.cells.items() if name in self.inputs}
        return [cells | {self._own[name]: cell for name, cell in line.items()} for line in result["lines"]]

    def _names(self, survey: Survey) -> tuple[dict[str, str], dict[str, str]]:
        flags = self._flags
        own = [*["generation"] * (flags.num_generations > 1), "answer", "reasoning", "finish_reason", "error"]
        own += [f"probability_{choice}" for choice in flags.choices]
        own += ["reward"] * bool(flags.reward) + [f"reward_{name}" for name in self._parts]
        taken = set(map(fold, survey.names))
        renamed = free_names([name for name in own if fold(name) in taken], "generated", [*survey.names, *own])
        for name, other in renamed.items():
            console.say("columns", f"the input has a column {name!r}, so the model's is written as {other!r}")
        return {name: name for name in survey.names}, {name: renamed.get(name, name) for name in own}

    def _made(self, row: InputRow, answers: list[Judged], counts: Cells) -> list[Cells]:
        """Our cells of the output's rows. Notes in `counts` how many are calls, or why there are none."""
        counts[CALLS] = sum(one.finish_reason == "tool_calls" for one in answers)
        return [
            self._generation(at)
            | {"answer": one.reply, "reasoning": one.reasoning}
            | {"finish_reason": one.finish_reason, "error": one.verdict.error}
            | {f"probability_{name}": share for name, share in zip(self._flags.choices, one.probabilities, strict=True)}
            | ({"reward": one.verdict.total} if self._flags.reward else {})
            | {f"reward_{name}": one.verdict.scores[name] for name in self._parts}
            for at, one in enumerate(answers)
        ]

    def _failed(self, row: InputRow) -> list[Cells]:
        cells = dict.fromkeys(self._own) | {"finish_reason": "error", "error": row.error}
        return [cells | self._generation(at) for at in range(self._flags.num_generations)]

    def _generation(self, at: int) -> Cells:
        return {"generation": at + 1} if self._flags.num_generations > 1 else {}

    def _split(self, question: data.Question, answer: Answer, parts: tuple[str, str]) -> tuple[str, str]:
        """The reasoning and the reply. An answer that stops inside its reasoning has no reply."""
        markers = self._rows.template.reasoning.markers
        if markers and not self._flags.choices:
            if data.is_still_reasoning(self._rows.tokenizer, question.prompt_ids, answer.text):
                return answer.text.lstrip().removeprefix(markers.start.strip()).strip("\n"), ""
            return parts
        return "", answer.text if self._flags.choices else parts[1]

    def _is_call(self, question: data.Question, answer: Answer, reply: str) -> bool:
        """Whether the model asks for a tool, and waits for a result that it does not get here."""
        # A run may have learnt its tools by heart, and a prompt may describe them in words.
        if any(mark in reply for mark in self._marks_of_calls):
            return True
        if not question.tools:
            return False
        return bool(self._read(question, answer)[1]) if self._reader else tool_calls.has_call(reply)

    def _read(self, question: data.Question, answer: Answer) -> tuple[Message, list[ToolCall]]:
        assert self._reader is not None
        opened = self._reader.begun(self._rows.tokenizer.decode(question.prompt_ids))
        return self._reader.read(answer.drawn, opened, question.tools or [])

    @cached_property
    def _marks_of_calls(self) -> list[str]:
        return ["<tool_call>", *(mark for mark in self._rows.template.controls if "call" in mark.lower())]

    @cached_property
    def _reader(self) -> ReplyReader | None:
        """None for a template whose calls no parser reads. They stay text."""
        with suppress(InputError):
            return ReplyReader(self._rows.template)
        return None


def free_names(names: Iterable[str], prefix: str, others: Iterable[str]) -> dict[str, str]:
    """A new name for each of `names`, which is none of the `others`."""
    taken, found = set(map(fold, others)), {}
    for name in names:
        candidates = (f"{prefix}_{name}" + f"_{number}" * (number > 1) for number in count(1))
        found[name] = next(one for one in candidates if fold(one) not in taken)
        taken.add(fold(found[name]))
    return found

"""The two ways to answer rows: the model writes an answer, or it picks one of --choices."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import torch

from fa2_recipes.batching.sequences import Row, TokenSequence
from fa2_recipes.batching.steps import prompt_of
from fa2_recipes.bulk.asking import InputRow, InputRows
from fa2_recipes.bulk.generate_flags import GenerateFlags
from fa2_recipes.data.rows import BadRow, Chat, Dropped, Findings
from fa2_recipes.data.tokens.encode import encode
from fa2_recipes.data.tokens.render import Rendering
from fa2_recipes.errors import InputError, NoRoomError, require
from fa2_recipes.evaluation.figures.scorer import sums
from fa2_recipes.generation.answering import Answer
from fa2_recipes.generation.requests import Sampling
from fa2_recipes.system import hardware
from fa2_recipes.trained.saved import SavedModel
from fa2_recipes.trained.variants import TUNED, Variants, compute_dtype

Progress = Callable[[list[InputRow], float], None]
"""Gets the rows that have just got all their answers, and how many of the rows are left."""

# The choices that are scored before they are saved.
_SCORED_AT_ONCE = {"cuda": 2048, "cpu": 64}


class Writing:
    """Sets each row's `answers` to the fields of an `Answer` for each. The model loads when a row first needs it."""

    def __init__(self, flags: GenerateFlags, run: SavedModel, rows: InputRows) -> None:
        self._flags, self._run, self._rows = flags, run, rows

    @cached_property
    def variants(self) -> Variants:
        return Variants(self._run, compute_dtype(self._run, self._flags.precision), self._flags.chat_template_kwargs)

    def answer(self, rows: Sequence[InputRow], progress: Progress) -> None:
        """When the memory runs out, the rows are halved until the one that does not fit is alone. It gets its error."""
        parts = [list(rows)]
        while parts:
            some, later = parts.pop(), sum(map(len, parts))
            with suppress(NoRoomError):
                self._answer(some, partial(_with_later, progress, later))
                continue
            progress([row for row in some if row.answers], later + len(some))
            left = sorted((row for row in some if not (row.answers or row.error)), key=_size)
            # This raises if not even a word fits, as when another program has taken the memory. No row is to blame.
            self.variants.generate([TUNED], [self.variants.sequence([{"role": "user", "content": "Hello"}])], 1)
            if len(some) > 1:
                parts += filter(None, (left[len(left) // 2 :], left[: len(left) // 2]))
                continue
            for row in left:
                row.error = f"{row.where}: its {_size(row):,} tokens and an answer do not fit in the GPU's memory"

    def _answer(self, rows: Sequence[InputRow], progress: Progress) -> None:
        flags, count = self._flags, self._flags.num_generations
        found: list[dict[int, Answer]] = [{} for _ in rows]
        whole: list[InputRow] = []

        def take(place: int, answer: Answer) -> None:
            at, generation = divmod(place, count)
            found[at][generation] = answer
            if len(found[at]) == count:
                rows[at].answers = [_fields(found[at][one]) for one in range(count)]
                whole.append(rows[at])

        def report(left: float) -> None:
            progress(whole[:], left / count)
            whole.clear()

        prompts = [prompt for row in rows for prompt in [_sequence(row)] * count]
        # An answer depends on its row's place, and not on where a command began or what else is in the batch.
        seeds = [(flags.seed, row.number, generation) for row in rows for generation in range(count)]
        limit, sampling = flags.new_tokens(self._run), Sampling(**flags.sampling)
        self.variants.generate([TUNED], prompts, limit, sampling, seeds=seeds, finished=take, progress=report)


class Picking(Writing):
    """A choice's probability is that of its tokens and the end of the turn, as a share of those of all choices."""

    def __init__(self, flags: GenerateFlags, run: SavedModel, rows: InputRows) -> None:
        super().__init__(flags, run, rows)
        self._by_variables: dict[str, list[list[int]]] = {}
        try:
            spelled = self._answering("Question", {})
        except (BadRow, Dropped) as error:
            raise InputError(f"Cannot use --choices: {error.args[0]}.", "Give answers of plain text.") from error
        cause = "Two of --choices are the same answer once the chat template has written them."
        require(len(set(map(tuple, spelled))) == len(spelled), cause, "Leave one out.")

    def _answer(self, rows: Sequence[InputRow], progress: Progress) -> None:
        choices = self._flags.choices
        step = max(_SCORED_AT_ONCE[hardware.device().type] // len(choices), 1)
        for start in range(0, len(rows), step):
            some = {row: self._sequences(row) for row in rows[start : start + step]}
            some = {row: sequences for row, sequences in some.items() if sequences}
            with self.variants.use(TUNED) as forward:
                forward.keep_dense()
                totals = sums(forward, [Row(sequences) for sequences in some.values()])
            shares = torch.tensor(totals, dtype=torch.float64).view(-1, len(choices)).softmax(1).tolist()
            for (row, sequences), probabilities in zip(some.items(), shares, strict=True):
                best = probabilities.index(max(probabilities))
                *ids, stop = sequences[best].answer.tolist()
                row.answers = [_fields(Answer(choices[best], ids, True, stop)) | {"probabilities": probabilities}]
            progress(list(some), max(len(rows) - start - step, 0))

    def _sequences(self, row: InputRow) -> list[TokenSequence]:
        """The prompt with each choice. If they do not fit the model there are none, and the row has its error."""
        assert row.example is not None
        messages, template = row.example.messages, self._rows.template
        if messages[-1]["role"] == "assistant":
            before, end = messages[-1]["content"], template.stop_token_ids()[:1]
            pieces = [[before, template.protect(choice, Findings())] for choice in self._flags.choices]
            answers = [ids + end for _, ids in encode(template.tokenizer, pieces)]
        elif self._rows.is_formatted(messages):
            answers = self._answering(messages[0]["content"], row.example.variables)
        else:
            if (key := repr(row.example.variables)) not in self._by_variables:
                self._by_variables[key] = self._answering("Question", row.example.variables)
            answers = self._by_variables[key]
        sequences = [_sequence(row, ids) for ids in answers]
        if (size := max(len(one.ids) for one in sequences)) <= self._rows.positions:
            return sequences
        row.error = (
            f"{row.where}: with a choice it has {size:,} tokens, and the model {self._rows.positions:,} positions"
        )
        return []

    def _answering(self, asked: str, variables: dict[str, Any]) -> list[list[int]]:
        """The ids of each choice as the answer to `asked`, exactly as `sft` would train them."""
        template, question = self._rows.template, {"role": "user", "content": asked}
        turns = ([question, {"role": "assistant", "content": choice}] for choice in self._flags.choices)
        chats = (Chat(one, variables=variables, is_text=True) for one in turns)
        pieces = [Rendering(template, chat, Findings()).exchange(1) for chat in chats]
        return [ids for _, ids in encode(template.tokenizer, pieces)]


def _with_later(progress: Progress, later: int, answered: list[InputRow], left: float) -> None:
    progress(answered, left + later)


def _size(row: InputRow) -> int:
    return len(row.question.prompt_ids) if row.question else 0


def _sequence(row: InputRow, answer: Sequence[int] = ()) -> TokenSequence:
    assert row.question is not None
    return TokenSequence.of(row.question.prompt_ids, answer, prompt_of(row.question).media)


def _fields(answer: Answer) -> dict[str, Any]:
    return {"text": answer.text, "ids": answer.ids, "ended": answer.ended, "stop": answer.stop}

"""Scores a model's answers to a set of questions, and compares one model's scores with another's."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Any

from fa2_recipes import data
from fa2_recipes.batching.steps import prompt_of
from fa2_recipes.data.images import picture
from fa2_recipes.errors import require
from fa2_recipes.evaluation import intervals, votes
from fa2_recipes.evaluation.intervals import Figure
from fa2_recipes.evaluation.metrics import functions, text
from fa2_recipes.evaluation.metrics.metric import Attempt, Metric
from fa2_recipes.generation.answering import Answer
from fa2_recipes.rollouts.episodes import Episode
from fa2_recipes.rollouts.equipment import Equipment

Graded = list[dict[str, Any]]
"""For each question: the answer's `text`, its `reply` without reasoning, whether it `ended`, its `tokens` and its
`scores`. Of several answers these are the first one's, but `scores` sums up all, and `samples` lists them."""

_MOST_LABELS = 12


def reference_of(tokenizer: Any, question: data.Question) -> str:
    if "tool_calls" not in question.reference:
        return question.reference["content"]
    # Calls are spelled as the model writes them.
    answer = Answer.of(tokenizer, question.answer_ids[:-1], [])
    return data.split_reasoning(tokenizer, [answer.text])[0][1]


def attempts(tokenizer: Any, questions: Sequence[data.Question], answers: Sequence[Answer]) -> list[Attempt]:
    """What a metric gets for the answer to each question. One that was cut off while reasoning has no reply."""
    found = []
    replies = data.split_reasoning(tokenizer, [answer.text for answer in answers])
    for question, answer, (_, reply) in zip(questions, answers, replies, strict=True):
        is_blank = not answer.ended and data.is_still_reasoning(tokenizer, question.prompt_ids, answer.text)
        episode = answer if isinstance(answer, Episode) else None
        ids = episode.sequence.answer.tolist() if episode else answer.drawn
        completion = episode.messages if episode else functions.completion_of(tokenizer, question, ids)
        call = reply if episode and episode.awaits_result and not is_blank else ""
        said = reference_of(tokenizer, question), "" if is_blank or call else reply
        found.append(Attempt(question, *said, ids, completion, text=answer.text, episode=episode, last_call=call))
    return found


def samples(row: dict[str, Any]) -> Graded:
    """Each of the answers that one question has got."""
    return row.get("samples", [row])


class Grader:
    """Refuses at once a metric that cannot be called, or that fits none of the references."""

    def __init__(
        self,
        tokenizer: Any,
        questions: Sequence[data.Question],
        metrics: Sequence[Metric],
        generations: int = 1,
        equipment: Equipment | None = None,
    ) -> None:
        """`generations` is the number of answers to each prompt. With `equipment` they are episodes."""
        self._tokenizer, self.questions, self.metrics, self.generations = tokenizer, questions, metrics, generations
        self.references = [reference_of(tokenizer, question) for question in questions]
        self.equipment = equipment
        self.row_keys: list[Any] = [at if equipment else question.key for at, question in enumerate(questions)]
        """Equal for rows that share their answers. Each row has its own episodes, as it may hide something."""
        distinct = dict(zip(self.row_keys, questions, strict=True))
        self.prompts, self.keys = list(map(prompt_of, distinct.values())), list(distinct)
        """Each prompt once, and its key."""
        cause = "--metric needs rows with a prompt and an answer, and these have none, as in raw text or bad answers."
        fix = "Leave it out: the loss is measured anyway. If other rows have good answers, hold out more."
        require(bool(questions) or not metrics, cause, fix)
        rows = [Attempt(*row, "") for row in zip(questions, self.references, strict=True)]
        for metric in metrics:
            metric.check(rows)
            if not any(map(metric.fits, rows)):
                cause = f"--metric {metric.name} needs references that hold {metric.needs}, and none does."
                example = f"That of {questions[0].where} is {self.references[0][:100]!r}."
                require(False, f"{cause} {example}", "Take another metric.")

    @property
    def names(self) -> list[str]:
        """Those of the scores: each metric's, and with several answers its pass@k and its majority vote too."""
        return [name for metric in self.metrics for name in votes.names(metric.name, self.generations)]

    def shares(self, graded: Graded) -> set[str]:
        """The `names` that come from a metric which has scored each answer with 0 or 1."""
        scores = [one["scores"] for row in graded for one in samples(row)]
        binary = (metric.name for metric in self.metrics if all(one[metric.name] in (0, 1, None) for one in scores))
        return {name for metric in binary for name in votes.names(metric, self.generations)}

    def playing_with(self, equipment: Equipment) -> "Grader":
        return Grader(self._tokenizer, self.questions, self.metrics, self.generations, equipment)

    def of_some(self, taken: Sequence[bool]) -> "Grader":
        """A grader of the questions that are `taken`. The metrics are not checked again."""
        some = Grader(self._tokenizer, list(compress(self.questions, taken)), [], self.generations, self.equipment)
        some.metrics = self.metrics
        return some

    def grade(self, answers: Sequence[Answer]) -> Graded:
        """Takes the answers to each of `prompts`, those to one prompt side by side."""
        count = self.generations
        firsts = dict(zip(self.keys, range(0, len(answers), count), strict=True))
        answers = [answers[firsts[key] + at] for key in self.row_keys for at in range(count)]
        tried = attempts(self._tokenizer, [question for question in self.questions for _ in range(count)], answers)
        scored = functions.score_all(self.metrics, tried)
        scores = {metric.name: one.scores for metric, one in zip(self.metrics, scored, strict=True)}
        # A prompt that fills the model's positions gets no token, which says nothing about the model.
        for at in (at for at, answer in enumerate(answers) if not (answer.ids or answer.ended or answer.text)):
            for values in scores.values():
                values[at] = None
        each: Graded = [
            {"text": answer.text, "reply": attempt.reply, "ended": answer.ended, "tokens": len(answer.ids)}
            | {"scores": {name: values[at] for name, values in scores.items()}}
            | ({"episode": attempt.episode.record()} if attempt.episode else {})
            for at, (answer, attempt) in enumerate(zip(answers, tried, strict=True))
        ]

        def summed_up(own: slice) -> dict[str, Any]:
            parts = (votes.summed_up(metric, tried[own], scores[metric.name][own]) for metric in self.metrics)
            return each[own.start] | {
                "scores": dict(item for one in parts for item in one.items()),
                "samples": each[own],
            }

        return each if count == 1 else [summed_up(slice(at, at + count)) for at in range(0, len(each), count)]

    def figures(self, graded: Graded) -> dict[str, Figure]:
        """Each metric's score, and the number of `rows` in it. A metric that scored no row is left out."""
        found = {}
        for name in self.names:
            if values := [score for one in graded if (score := one["scores"][name]) is not None]:
                found[name] = intervals.score(values) | {"rows": len(values)}
        return found | {name: intervals.within_0_and_1(found[name]) for name in found.keys() & self.shares(graded)}

    def compare(self, graded: dict[str, Graded]) -> dict[str, Any]:
        """The `metrics`, `differences`, `confusion` and `answers` of `eval --json`. The tuned model comes last."""
        *others, tuned = graded
        labels = self._labels()
        return {
            "metrics": self.names,
            "differences": {name: self._differences(graded[name], graded[tuned]) for name in others if self.metrics},
            "confusion": {name: self._confusion(labels, answers) for name, answers in graded.items() if labels},
            "answers": [
                self.row(at) | {name: answers[at] for name, answers in graded.items()}
                for at in range(len(self.questions))
            ],
        }

    def row(self, at: int) -> dict[str, str]:
        """`question` is the last message of the `prompt`."""
        question = self.questions[at]
        return {
            "where": question.where,
            "prompt": picture.decode(self._tokenizer.decode, question.prompt_ids, question.pictures),
            "question": question.messages[-1]["content"] if question.messages else "",
            "reference": self.references[at],
        }

    def _differences(self, before: Graded, after: Graded) -> dict[str, Figure]:
        found = {}
        for name in self.names:
            pairs = [(old["scores"][name], new["scores"][name]) for old, new in zip(before, after, strict=True)]
            if pairs := [pair for pair in pairs if None not in pair]:
                found[name] = intervals.difference(*zip(*pairs, strict=True))
        return found

    def _labels(self) -> list[str]:
        """The references, commonest first, if they are few and recur as classes do."""
        counts = Counter(reference.strip() for reference in self.references)
        are_classes = self.metrics and 1 < len(counts) <= _MOST_LABELS and len(counts) < len(self.references)
        return sorted(counts, key=lambda label: (-counts[label], label)) if are_classes else []

    def _confusion(self, labels: list[str], graded: Graded) -> dict[str, Any]:
        """`counts` has a row for each label as the reference, and a column for each as the answer, then for others."""
        matches = self.metrics[0].compare or text.exact_match
        counts = {label: [0] * (len(labels) + 1) for label in labels}
        rows = zip(map(str.strip, self.references), graded, strict=True)
        for reference, answer in ((reference, one) for reference, row in rows for one in samples(row)):
            named = next((label for label in (reference, *labels) if matches(answer["reply"], label)), None)
            if self.metrics[0].needs and answer["scores"][self.metrics[0].name] == 1:
                named = reference
            counts[reference][-1 if named is None else labels.index(named)] += 1
        return {"labels": labels, "counts": list(counts.values())}

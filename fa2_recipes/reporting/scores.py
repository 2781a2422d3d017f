"""The scores of --metric that a run folder holds, as text for the report and for `eval`'s tables."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from fa2_recipes.reporting import thumbnails
from fa2_recipes.reporting.history import History
from fa2_recipes.reporting.thumbnails import Thumbnail
from fa2_recipes.reporting.transcripts import Transcript
from fa2_recipes.stored import records

SCORES = "held_out_scores.json"
"""The last comparison of the tuned model with its base: the object of `eval --json`, with the tuned `step`."""
ANSWERS = "held_out_answers.jsonl"
"""A line for each evaluation in training, with its `step`, all `answers` and a few `samples`."""
REWARDS = "held_out_rewards.jsonl"
"""A line for each evaluation of sampled answers, with its `step` and the mean `rewards` of each held-out prompt."""

M = TypeVar("M", bound=BaseModel)
_CHARACTERS, _ROWS, _STEPS = 300, 20, 8


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    thumbnails: list[Thumbnail] = field(default_factory=list)
    """The images of the prompt that the whole table is about."""
    row_thumbnails: list[list[Thumbnail]] = field(default_factory=list)
    """Those of each row, if the rows are prompts."""


class _Figure(BaseModel):
    value: float
    low: float | None = None
    high: float | None = None
    better: int = 0
    worse: int = 0


class _Confusion(BaseModel):
    labels: list[str]
    counts: list[list[int]]


class _Answer(BaseModel):
    reply: str
    ended: bool
    scores: dict[str, float | None]
    episode: Transcript | None = None
    samples: list["_Answer"] = []

    def __str__(self) -> str:
        return (str(self.episode) if self.episode else excerpt(self.reply)) + " [does not end]" * (not self.ended)


class _Row(BaseModel):
    """Its other keys are the models' names."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, _Answer]
    where: str
    prompt: str
    question: str
    reference: str
    trained: bool = False
    """Whether it is among the training rows that are scored apart."""
    thumbnails: list[Thumbnail] = []

    def of(self, model: str) -> _Answer:
        return self.__pydantic_extra__[model]


class _Data(BaseModel):
    source: str
    trained: bool = False


class _Apart(BaseModel):
    models: dict[str, dict[str, _Figure]]
    differences: dict[str, dict[str, _Figure]]


class Comparison(BaseModel):
    """The part of `eval --json` that tells of answers and their scores."""

    data: _Data
    metrics: list[str]
    models: dict[str, dict[str, _Figure]]
    differences: dict[str, dict[str, _Figure]]
    confusion: dict[str, _Confusion]
    answers: list[_Row]
    training_rows: _Apart | None = None
    step: int | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if "tuned" not in self.models or any(
            row.__pydantic_extra__.keys() != self.models.keys() for row in self.answers
        ):
            raise ValueError("a model's answers are missing")
        return self

    def tables(self, rows: int = _ROWS) -> list[Table]:
        """The scores, the confusion tables, and up to `rows` of the rows that got better, worse, and neither."""
        changes = (self._shown(title, some, rows) for title, some in self.changed_rows().items())
        return [table for table in (*self._scores(), *self._confusions(), *changes) if table.rows]

    def samples(self, rows: int) -> Table:
        return self._shown("Answers", self.answers, rows)

    def headline(self) -> dict[str, str]:
        """Each score before and after training, with the interval of the second."""
        *starts, end = [*self.models.values()][-2:]
        return {
            name + " on training rows" * self.data.trained: " → ".join(
                [self._text(name, _Figure(value=start[name].value)) for start in starts if name in start]
                + [self._text(name, end[name])]
            )
            for name in self.metrics
            if name in end
        }

    def _scores(self) -> Iterator[Table]:
        header = ["", *self.models, *(f"tuned - {name}" for name in self.differences)]
        for part, is_apart in ((self, False), (self.training_rows, True)):
            if part is None:
                continue
            rows = [
                [name]
                + [self._text(name, figures.get(name)) for figures in part.models.values()]
                + [self._change(name, figures.get(name)) for figures in part.differences.values()]
                for name in self.metrics
            ]
            count = sum(len(row.of("tuned").samples) or 1 for row in self.answers if row.trained == is_apart)
            kind = " to training rows" * (is_apart or self.data.trained)
            yield Table(f"Scores of {count:,} answers{kind}, with 95% intervals", header, rows)

    def _text(self, metric: str, figure: _Figure | None, sign: str = "") -> str:
        if figure is None:
            return ""
        given = (row.of(model) for row in self.answers for model in self.models)
        form = sign + score_format(metric, [one.scores for answer in given for one in answer.samples or [answer]])
        has_interval = figure.low is not None and figure.high is not None
        return f"{figure.value:{form}}" + (f" ({figure.low:{form}} to {figure.high:{form}})" if has_interval else "")

    def _change(self, metric: str, figure: _Figure | None) -> str:
        return f"{self._text(metric, figure, '+')}\n{figure.better:,} better, {figure.worse:,} worse" if figure else ""

    def _confusions(self) -> Iterator[Table]:
        for model, table in self.confusion.items():
            labels = heads = [" ".join(label.split()) for label in table.labels]
            if any(len(label) > 24 for label in labels):
                heads = [f"({number})" for number in range(1, len(labels) + 1)]
                labels = [f"{head} {excerpt(label, 100)}" for head, label in zip(heads, labels, strict=True)]
            rows = [[label, *map(str, counts)] for label, counts in zip(labels, table.counts, strict=False)]
            yield Table(f"What {model} answered", ["reference", *heads, "(other)"], rows)

    def changed_rows(self) -> dict[str, list[_Row]]:
        """The rows that got better in the first metric, those that got worse, and those still at 0, under a title."""
        if not self.metrics or len(self.models) < 2:
            return {}
        metric, before = self.metrics[0], [*self.models][-2]
        groups: dict[str, list[_Row]] = {"Got better": [], "Got worse": [], "Still at 0": []}
        for row in (row for row in self.answers if not row.trained):
            old, new = row.of(before).scores.get(metric), row.of("tuned").scores.get(metric)
            if old is not None and new is not None and (old != new or new == 0):
                groups["Got better" if new > old else "Got worse" if new < old else "Still at 0"].append(row)
        return {f"{title} in {metric}": rows for title, rows in groups.items()}

    def _shown(self, title: str, rows: list[_Row], most: int) -> Table:
        cells = [
            [f"{excerpt(row.question)}\n({row.where})", excerpt(row.reference)]
            + [str(row.of(model)) for model in self.models]
            for row in rows[:most]
        ]
        count = f"{most} of {len(rows):,}" if len(rows) > most else str(len(rows))
        images = [row.thumbnails for row in rows[:most]]
        return Table(f"{title}: {count}", ["prompt", "reference", *self.models], cells, row_thumbnails=images)


class _Sample(BaseModel):
    question: str
    reference: str
    reply: str
    thumbnails: list[Thumbnail] = []


class _Evaluation(BaseModel):
    step: int
    samples: list[_Sample]


def score_format(name: str, scores: list[dict[str, float | None]]) -> str:
    """A percentage if each single answer scores 0 or 1 in the metric whose figure `name` is, such as its pass@k."""
    metric = max((one for own in scores[:1] for one in own if name.startswith(one)), key=len, default=name)
    return ".1%" if all(own.get(metric) in (0, 1, None) for own in scores) else ".4g"


def comparison(run: History) -> Comparison | None:
    """None if the folder holds none, or one of other weights than the run's."""
    try:
        found = Comparison.model_validate(records.read_optional(run.folder / SCORES))
    except ValidationError:
        return None
    return found if run.get("status") != "finished" or found.step == run.saved_step else None


def with_thumbnails(result: dict[str, Any], questions: Sequence[Any]) -> dict[str, Any]:
    """The comparison `result`, with thumbnails in the rows that the report shows. `questions` are those of its rows."""
    if not (pictures := {question.where: question.pictures for question in questions if question.pictures}):
        return result
    shown = {row.where for rows in Comparison.model_validate(result).changed_rows().values() for row in rows[:_ROWS]}
    made = {where: thumbnails.of(pictures[where]) for where in shown & pictures.keys()}
    return result | {"answers": [row | made.get(row["where"], {}) for row in result["answers"]]}


def samples(run: History) -> list[Table]:
    """How the answers to a few rows changed during training."""
    found = read_valid(run.folder / ANSWERS, _Evaluation)
    shown = [*found[: -1 : -(-len(found) // _STEPS) or 1], *found[-1:]]
    return [
        Table(
            f"During training: {excerpt(first.question)}",
            ["", "answer"],
            [["reference", excerpt(first.reference)]]
            + [[f"step {one.step:,}", excerpt(one.samples[at].reply)] for one in shown if at < len(one.samples)],
            first.thumbnails,
        )
        for at, first in enumerate(found[0].samples if found else ())
    ]


def read_valid(path: Path, kind: type[M]) -> list[M]:
    """The steps in a file of answers that fit the pydantic model `kind`. A damaged one must not break the report."""
    found = []
    for line in records.read_steps(path):
        with suppress(ValidationError):
            found.append(kind.model_validate(line))
    return found


def excerpt(text: str, most: int = _CHARACTERS) -> str:
    text = text.strip()
    return text if len(text) <= most else f"{text[: most * 2 // 3]} ... {text[-most // 3 :]}"

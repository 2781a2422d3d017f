"""A finished `reward` run as a scorer: an answer's score is what that model gives the chat that ends in it."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from fa2_recipes.config.opening import OpenFlags
from fa2_recipes.config.scoring import score_name
from fa2_recipes.errors import InputError, require
from fa2_recipes.evaluation.metrics.metric import Attempt, Metric, Scores
from fa2_recipes.stored import records
from fa2_recipes.trained.saved import SavedModel

if TYPE_CHECKING:
    from fa2_recipes.trained.variants import Variants


def of_folder(folder: str, flag: str, trust_remote_code: bool) -> Metric:
    """Its model is loaded when the metric is checked, so that the memory plan of a run finds it in place."""
    run = SavedModel(OpenFlags(run=folder, trust_remote_code=trust_remote_code))
    cause = f"--{flag} {folder} was trained by {run.task}, so it gives no scores."
    require(not run.objective.head.writes_text, cause, "Name the --output_dir of a `reward` run.")
    judge = _Judge(run)
    name = score_name(folder)
    return Metric(
        name, judge.score, check=judge.check, obstacle=judge.obstacle, checksums=judge.checksums, has_zero=False
    )


class _Unreadable(InputError):
    """The reward model cannot read one chat."""


class _Judge:
    def __init__(self, run: SavedModel) -> None:
        self._run = run

    @cached_property
    def _variants(self) -> "Variants":
        from fa2_recipes.trained.variants import Variants, compute_dtype

        return Variants(self._run, compute_dtype(self._run, "auto"))

    def checksums(self) -> dict[str, str]:
        weights = sorted(self._run.folder.glob("*model*.safetensors"))
        return {self._run.name: "".join(map(records.checksum, weights))}

    def check(self, attempts: Sequence[Attempt]) -> None:
        for one in attempts[:1]:
            self._ids(one)

    def score(self, attempts: Sequence[Attempt]) -> Scores:
        from fa2_recipes.batching.sequences import Row, TokenSequence
        from fa2_recipes.evaluation.figures.scorer import totals
        from fa2_recipes.trained.variants import TUNED

        rows = [Row([TokenSequence.of(self._sequence(one))]) for one in attempts]
        with self._variants.use(TUNED) as forward:
            return [*totals(forward, rows)]

    def obstacle(self, attempt: Attempt) -> str:
        try:
            self._sequence(attempt)
        except _Unreadable as error:
            return error.cause.removesuffix(".")
        return ""

    def _sequence(self, attempt: Attempt) -> list[int]:
        from fa2_recipes.generation.answering import positions

        ids, limit = self._ids(attempt), positions(self._variants.model)
        if len(ids) > limit:
            size = f"{attempt.question.where} has {len(ids):,} tokens with its answer"
            fix = "Allow shorter prompts or answers, or take a longer reward model."
            raise _Unreadable(f"{size}, and {self._run.name} reads {limit:,}.", fix)
        return ids

    def _ids(self, attempt: Attempt) -> list[int]:
        """The chat in the reward model's own template and tokens, which need not be those of the model it judges."""
        from fa2_recipes import data

        question = attempt.question
        if question.pictures:
            cause = f"{question.where} holds an image, and the reward model {self._run.name} reads only text."
            raise _Unreadable(cause, "Score such rows with a built-in metric or a function.")
        prompt, answer = data.answer_ids(self._variants.tokenizer, question.messages, attempt.reply, question.tools)
        return prompt + answer

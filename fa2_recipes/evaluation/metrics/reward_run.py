"""A finished `reward` run as a scorer: an answer's score is what that model gives the chat that ends in it."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from fa2_recipes.config.opening import OpenFlags
from fa2_recipes.config.scoring import score_name
from fa2_recipes.errors import require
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
    return Metric(score_name(folder), judge.score, check=judge.check, checksums=judge.checksums, has_zero=False)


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
        self._sequences(attempts[:1])

    def score(self, attempts: Sequence[Attempt]) -> Scores:
        from fa2_recipes.batching.sequences import Row, TokenSequence
        from fa2_recipes.evaluation.figures.scorer import totals
        from fa2_recipes.trained.variants import TUNED

        rows = [Row([TokenSequence.of(ids)]) for ids in self._sequences(attempts)]
        with self._variants.use(TUNED) as forward:
            return [*totals(forward, rows)]

    def _sequences(self, attempts: Sequence[Attempt]) -> list[list[int]]:
        """Each chat in the reward model's own template and tokens, which need not be those of the model it judges."""
        from fa2_recipes import data
        from fa2_recipes.generation.answering import positions

        limit, sequences = positions(self._variants.model), []
        for one in attempts:
            cause = f"{one.question.where} holds an image, and the reward model {self._run.name} reads only text."
            require(not one.question.pictures, cause, "Score such rows with a built-in metric or a function.")
            prompt, answer = data.answer_ids(
                self._variants.tokenizer, one.question.messages, one.reply, one.question.tools
            )
            sequences.append(ids := prompt + answer)
            cause = (
                f"{one.question.where} has {len(ids):,} tokens with its answer, and {self._run.name} reads {limit:,}."
            )
            require(len(ids) <= limit, cause, "Allow shorter prompts or answers, or take a longer reward model.")
        return sequences

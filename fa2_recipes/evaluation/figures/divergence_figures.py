"""Distillation: how far each model's next-token probabilities lie from the teacher's."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch

from fa2_recipes.batching.sequences import Row
from fa2_recipes.config.fields import convert, key_values
from fa2_recipes.errors import DivergedError, InputError
from fa2_recipes.evaluation import intervals
from fa2_recipes.evaluation.figures.scorer import Figures, Labels, Scorer
from fa2_recipes.execution.forward import Forward
from fa2_recipes.execution.two_heads import TwoHeads, shared_width
from fa2_recipes.generation.requests import Sampling
from fa2_recipes.objectives.answer_mix import AnswerMix
from fa2_recipes.terminal import console, meter
from fa2_recipes.trained.teacher_model import TeacherModel
from fa2_recipes.trained.variants import Variants

_FILTERS = {"top_k": int, "top_p": float, "min_p": float, "repetition_penalty": float}


class Divergence(Scorer):
    """As in the run's evaluations, each model answers the prompts that have no answer, with the same random numbers."""

    labels: ClassVar[Labels] = {
        "divergence": ("divergence from the teacher", ".4f"),
        "teacher_agreement": ("same likeliest token as the teacher", ".1%"),
    }
    headline = "divergence"
    note = "The divergence is the run's loss. Where a row has no answer, each model sampled its own."

    def open(self, variants: Variants, names: Sequence[str]) -> None:
        self._answered: dict[str, list[Row]] = {}
        try:
            self._teacher = TeacherModel.beside(variants)
        except InputError as error:
            console.warn(f"{error.cause} So the divergence from it is not measured")
            return
        flags, width = self.flags, shared_width(variants.model, self._teacher.base)
        mix = AnswerMix(self.rows, flags.get("lmbda") or 0.0, flags["seed"], step=0)
        given = key_values("trainer_args", flags["trainer_args"])
        filters = {name: convert(name, given[name], kind | None) for name, kind in _FILTERS.items() if name in given}
        sampling = Sampling(temperature=flags.get("temperature", 1.0), **filters)
        for name in names:
            with meter.showing("sampling", len(mix.prompts)) as show:
                limit = flags.get("max_completion_length", 256)
                answers = variants.generate([name], mix.prompts, limit, sampling, seeds=mix.seeds, progress=show)
            self._answered[name] = mix.answered(answers[name], width)

    def measure(self, name: str, forward: Forward) -> Figures:
        if name not in self._answered:
            return {}
        rows = self._answered[name]
        heads = TwoHeads(forward, self._teacher, self.flags.get("beta", 0.5), self.flags.get("temperature", 1.0))
        means: dict[str, list[float]] = {"divergence": [], "agrees": []}
        with meter.showing("scoring", len(rows), "rows") as show:
            for some in _pieces(rows, min(forward.capacity, self._teacher.capacity)):
                hidden = torch.cat([states for (states,) in forward.hidden_states(some)])
                found = heads.compare(some, hidden, heads.teacher_states(some))
                for field, values in means.items():
                    parts = found[field].cpu().split([len(row.sequences[0].scored) for row in some])
                    values += [float(part.mean()) for part in parts]
                show(len(rows) - len(means["agrees"]))
        if not all(map(math.isfinite, means["divergence"])):
            raise DivergedError(
                "The divergence is not finite.", "Take --precision fp32. If it stays so, a model is damaged."
            )
        tokens = [len(row.sequences[0].scored) for row in rows]
        self.by_row[name] = intervals.unweighted(means["divergence"], tokens)
        figures, _ = intervals.paired({"divergence": means["divergence"], "teacher_agreement": means["agrees"]}, tokens)
        return figures


def _pieces(rows: list[Row], tokens: int) -> list[list[Row]]:
    """`rows` in order, in lists of about so many tokens."""
    pieces: list[list[Row]] = []
    size = tokens
    for row in rows:
        if size + row.length > tokens:
            pieces.append([])
            size = 0
        pieces[-1].append(row)
        size += row.length
    return pieces

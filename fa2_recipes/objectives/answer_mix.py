"""Which of distillation's rows the student answers itself, and those rows with its answers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fa2_recipes.batching.sequences import Row, TokenSequence
from fa2_recipes.generation.answering import Answer


class AnswerMix:
    """The student answers every prompt that comes alone, and with the probability `lmbda` the others too.

    In training that is drawn once for a whole `step`, as in TRL. Step 0 is an evaluation, where each row has a draw of
    its own that never changes.
    """

    def __init__(self, rows: Sequence[Row], lmbda: float, seed: int, step: int) -> None:
        self._rows = rows
        seeds = [(seed, step, row.origin.source, row.origin.record, at if step else 0) for at, row in enumerate(rows)]

        def is_drawn(at: int) -> bool:
            return bool(lmbda) and np.random.default_rng([1, *(seeds[at][:2] if step else seeds[at])]).random() < lmbda

        self._places = [
            at
            for at, row in enumerate(rows)
            if not row.sequences[0].mask.any() or (row.values.get("has_prompt") and is_drawn(at))
        ]
        self.prompts = [_last_prompt(rows[at].sequences[0]) for at in self._places]
        self.seeds = [seeds[at] for at in self._places]

    def answered(self, answers: Sequence[Answer], width: int) -> list[Row]:
        """All rows, with an answer to each of `prompts`. Only the first `width` tokens are known to both models."""
        rows = list(self._rows)
        for at, prompt, answer in zip(self._places, self.prompts, answers, strict=True):
            ids, log_probs = np.array(answer.drawn), np.array(answer.log_probs)
            if len(unknown := np.flatnonzero(ids >= width)):
                # The teacher cannot read a row of padding. The last token is only predicted, so any may stand there.
                ids, log_probs = np.append(ids[: unknown[0]], 0), np.append(log_probs[: unknown[0]], np.nan)
            rows[at] = replace(rows[at], sequences=[TokenSequence.of(prompt.ids, ids, prompt.media, sampled=log_probs)])
        return rows


def _last_prompt(text: TokenSequence) -> TokenSequence:
    """All that comes before the last answer."""
    starts = np.flatnonzero(text.mask[1:] & ~text.mask[:-1]) + 1
    end = starts[-1] if len(starts) else len(text.ids)
    return TokenSequence.of(text.ids[:end], media=[image for image in text.media if image.start < end])

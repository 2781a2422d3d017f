"""The two heads that a model can end in: one gives each token's log-probability, the other a sequence's score."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fa2_recipes.batching.packing import Packed
from fa2_recipes.batching.sequences import Row, TokenSequence
from fa2_recipes.config.objective import SCORE, TOKENS
from fa2_recipes.data.tokens import IGNORED
from fa2_recipes.inspection.architecture import replaced_forwards

Scores = dict[str, Tensor]
"""The fields of TRL's fused head, such as `log_probs` and `label_mask`, or a score head's `logits`."""

# Log-probabilities are taken from whole logits in fp32, this many positions at a time.
_POSITIONS = 256


class TokenHead:
    """Each method takes the `Forward` that asks. `model` is its model inside any wrappers."""

    field, word = "log_probs", "log-probability"

    def as_packed(self, forward: Any, row: Row) -> Row:
        """`row` with the positions scored that this head reads."""
        return row

    def on_packed(self, forward: Any, model: nn.Module, packed: Packed) -> Scores:
        """A value of each field for each scored position."""
        if forward.route.fuses_head:
            score = partial(forward.fused.score_tokens, packed=packed, temperature=forward.settings.temperature)
            return forward.from_hidden(model, packed, score)
        if not forward.settings.has_trl_head:
            logits = model(**forward.inputs(packed), logits_to_keep=packed.scored).logits[0]
            return _scores(logits, packed.shift_labels[0, packed.scored], forward.settings.temperature)
        outputs = model(**forward.inputs(packed), shift_labels=packed.shift_labels, fused_lm_head=True)
        return {name: values[0, packed.scored] for name, values in outputs.items() if values.dim() == 2}

    def on_padded(self, forward: Any, model: nn.Module, labels: Tensor, **inputs: Any) -> Scores:
        """Each field as `[sequences, tokens]`."""
        if forward.settings.has_trl_head:
            return dict(model(**inputs, labels=labels, fused_lm_head=True))
        mask = labels[:, 1:] != IGNORED
        found = _scores(model(**inputs).logits[:, :-1][mask], labels[:, 1:][mask], forward.settings.temperature)
        return {name: values.new_zeros(mask.shape).masked_scatter(mask, values) for name, values in found.items()}

    def stock_values(self, forward: Any, labels: Tensor, **inputs: Any) -> Tensor:
        """For the self-check: what the stock modules give at each scored position of padded rows."""
        scores = self.on_padded(forward, forward.model, labels, **inputs)
        return scores["log_probs"][scores["label_mask"]]


class ScoreHead(TokenHead):
    field, word = "logits", "score"

    def as_packed(self, forward: Any, row: Row) -> Row:
        """As in transformers, a sequence is read at its last token that is not the padding token."""
        pad = forward.base.config.get_text_config().pad_token_id
        ends = [int(np.flatnonzero(one.ids != pad).max(initial=0)) + 1 for one in row.sequences]
        # A position is scored if the next token is, so one is added. It is never computed.
        read = (TokenSequence.of(one.ids[:end], [0]) for one, end in zip(row.sequences, ends, strict=True))
        return replace(
            row, sequences=[replace(new, media=old.media) for new, old in zip(read, row.sequences, strict=True)]
        )

    def on_packed(self, forward: Any, model: nn.Module, packed: Packed) -> Scores:
        logits = forward.from_hidden(model, packed, forward.base.score)[:, 0].float()
        return {"logits": logits, "label_mask": torch.ones_like(logits, dtype=torch.bool)}

    def on_padded(self, forward: Any, model: nn.Module, labels: Tensor | None = None, **inputs: Any) -> Scores:
        logits = model(**inputs).logits.float()
        return {"logits": logits, "label_mask": torch.ones_like(logits, dtype=torch.bool)}

    def stock_values(self, forward: Any, labels: Tensor, **inputs: Any) -> Tensor:
        base = forward.base

        def score_each_token(**_: object) -> Tensor:
            with forward.autocast(always=True):
                return base.score(base.base_model(**inputs).last_hidden_state)

        with replaced_forwards({base: score_each_token}):
            return forward.model(input_ids=inputs["input_ids"])[:, :-1, 0][labels[:, 1:] != IGNORED]


HEADS = {TOKENS: TokenHead(), SCORE: ScoreHead()}


def _scores(logits: Tensor, targets: Tensor, temperature: float) -> Scores:
    parts = zip(logits.split(_POSITIONS), targets[:, None].split(_POSITIONS), strict=True)
    log_probs = torch.cat([(some.float() / temperature).log_softmax(1).gather(1, ids)[:, 0] for some, ids in parts])
    return {"log_probs": log_probs, "label_mask": torch.ones_like(targets, dtype=torch.bool)}

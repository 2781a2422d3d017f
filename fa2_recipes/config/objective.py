"""What the rest of the package needs to know about a training objective."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Objective:
    """Each module in `objectives/` has one, named `OBJECTIVE`, beside its trainer."""

    name: str
    rows: Literal["sft", "dpo", "kto"]
    """The shape of its rows, as `data.prepare` names it: single sequences, pairs, or labelled answers."""
    head: Literal["tokens", "score"] = "tokens"
    """What the model gives: the log-probability of each trained token, or one score for each sequence."""
    needs_reference: bool = False
    """Whether the loss compares the model with its state at the start."""
    scores_prompt: bool = False
    """Whether the loss also covers the prompt before a pair's chosen answer."""
    mean_over: Literal["tokens", "rows"] = "rows"
    """What a step's loss is a mean over. It weighs the micro-batches, and the steps of an evaluation."""
    per_token_metrics: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The metrics that are means over tokens, and which of a row's sequences they count. The others are over rows."""

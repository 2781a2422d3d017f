"""What the rest of the package needs to know about a training objective."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Rows = Literal["sft", "dpo", "kto", "grpo"]
"""The shapes of rows, as `data.prepare` names them: single sequences, pairs, labelled answers, or prompts."""


@dataclass(frozen=True)
class Objective:
    """Each module in `objectives/` has one, named `OBJECTIVE`, beside its trainer."""

    name: str
    rows: Rows
    head: Literal["tokens", "score"] = "tokens"
    """What the model gives: the log-probability of each trained token, or one score for each sequence."""
    needs_reference: bool = False
    """Whether the loss compares the model with its state at the start."""
    prepare: Callable[[Any], Any] = lambda row: row
    """Turns a `Row` as it was read into the one that the loss wants, as with other scored tokens or further values."""
    mean_over: Literal["tokens", "rows"] = "rows"
    """What a step's loss is a mean over. It weighs the micro-batches, and the steps of an evaluation."""
    per_token_metrics: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The metrics that are means over tokens, and which of a row's sequences they count. The others are over rows."""
    answers: int = 0
    """How many answers the model writes to each prompt, to be trained on. 0 if the rows bring their answers."""
    answer_tokens: int = 0
    """The most tokens in such an answer."""
    temperature: float = 1.0
    """The logits are divided by it."""

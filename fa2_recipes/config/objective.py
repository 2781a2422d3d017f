"""The types that describe a training objective and a model's head. They need no torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from fa2_recipes.errors import require

Rows = Literal["sft", "dpo", "kto", "grpo", "distill"]
"""The shapes of rows, as `data.prepare` names them: single sequences, pairs, labelled answers, prompts, or
single sequences mixed with prompts."""


@dataclass(frozen=True)
class Head:
    """What a model ends in: a log-probability for each token, or one score for each sequence."""

    name: str
    writes_text: bool
    peft_task: str
    pipeline_tag: str
    """The Hub's name for what such a model does."""


TOKENS = Head("tokens", writes_text=True, peft_task="CAUSAL_LM", pipeline_tag="text-generation")
SCORE = Head("score", writes_text=False, peft_task="SEQ_CLS", pipeline_tag="text-classification")
HEADS = {head.name: head for head in (TOKENS, SCORE)}


@dataclass(frozen=True)
class Objective:
    """All that the package knows about an objective, except for its loss. The trainer computes that.

    Objective("rank", rows="dpo", title="Ranking by a hinge")
    """

    name: str
    rows: Rows
    head: Head = TOKENS
    """May be given by its name, "tokens" or "score"."""
    title: str = ""
    """What the report and the model card call it. Default: its name."""
    needs_reference: bool = False
    """Whether the loss compares the model with its state at the start."""
    needs_teacher: bool = False
    """Whether it compares the model with the one that --teacher names."""
    prepare: Callable[[Any], Any] = lambda row: row
    """Turns a `Row` as it was read into the one that the loss wants, as with other scored tokens or further values."""

    flags: tuple[str, ...] = ()
    """The flags that it adds. Their values are converted to the types that the recipe's Config gives them."""
    trl_only: frozenset[str] = frozenset()
    """The fields that its config in TRL has, and those of the other objectives lack."""
    check: Callable[[Any], None] = lambda config: None
    """Takes the recipe's Config, and raises InputError for flags that cannot be trained with."""
    vary: Callable[["Objective", Any], "Objective"] = lambda objective, settings: objective
    """Gives the objective that `under` returns, if flags can change it."""
    variant_of: str = ""
    """The recipe that trains it, if that has another name."""

    mean_over: Literal["tokens", "rows"] = "rows"
    """What a step's loss is a mean over. It weighs the micro-batches, and the steps of an evaluation."""
    per_token_metrics: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The metrics that are means over tokens, and which of a row's sequences they count. The others are over rows."""
    best_metric: str = "loss"
    """What ranks its evaluations if no flag says so."""
    rescaled_by: frozenset[str] = frozenset()
    """The flags that change what its held-out figure measures, so that `sweep` cannot rank their values by it."""
    scorer: str = ""
    """The class in `evaluation/figures/` that gives its figures in `eval`."""
    figures: tuple[str, ...] = ()
    """What its evaluations measure besides the loss. A --metric cannot have one of these names."""

    answers: int = 0
    """How many answers the model writes to each prompt, to be trained on. 0 if the rows bring their answers."""
    answer_tokens: int = 0
    """The most tokens in such an answer."""
    temperature: float = 1.0
    """The logits are divided by it."""
    tool_tokens: int = 0
    """The tokens that the descriptions of a run's tools add to each prompt."""

    def __post_init__(self) -> None:
        head = HEADS.get(str(self.head), self.head)
        require(isinstance(head, Head), f"The head {head!r} is unknown.", f"Give one of: {', '.join(HEADS)}.")
        vars(self).update(head=head, title=self.title or self.name)

    def under(self, settings: Any) -> "Objective":
        """The objective as a recipe's flags or TRL's config make it. For example, --loss_type can turn DPO to ORPO."""
        return self.vary(self, settings)

    def rows_per_step(self, batch_size: int) -> int:
        """The rows of the data that a step takes. Where answers are sampled, --batch_size counts those."""
        return batch_size // (self.answers or 1)

    def record(self) -> dict[str, str]:
        """What run.json keeps, so that a run opens without the file that describes its objective."""
        return {"title": self.title, "rows": self.rows, "head": self.head.name}

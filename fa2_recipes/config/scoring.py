"""The flags that score a model's answers during training, and that pick its best step."""

from dataclasses import dataclass
from pathlib import Path

from fa2_recipes.config.model import ModelConfig, require_range
from fa2_recipes.config.objective import Objective

BUILT_IN = {"exact_match", "contains", "number", "math", "choice", "json", "tool_call"}
BUILT_IN |= {"format", "tag_count", "reasoning_steps", "think_format_reward"}
LEAST_NEW_TOKENS = 256
"""The least default of --max_new_tokens."""


def score_name(given: str) -> str:
    """What a word of --metric or --reward is called in the figures. The reward run in runs/kind gives kind_score."""
    if not (folder := Path(given).expanduser()).is_dir() or given in BUILT_IN:
        return given.rpartition(":")[2]
    return f"{folder.resolve().name}_score"


@dataclass(kw_only=True)
class ScoringFlags(ModelConfig):
    metric: tuple[str, ...] = ()
    """Scores generated answers at each evaluation: exact_match, contains, number, math, choice, json, tool_call,
    the folder of a reward run, or FILE.py:FUNCTION."""
    max_new_tokens: int | None = None
    """The most tokens in an answer that --metric scores. Default: room for the longest reference, and 256 or more."""
    load_best_model_at_end: bool | None = None
    """Save the weights of the best evaluation, not the last ones. Default: only with --early_stopping_patience."""
    metric_for_best_model: str | None = None
    """What makes an evaluation the best: a --metric's name, or loss. Default: the first --metric, or else loss.
    In grpo, reward takes the place of loss."""
    greater_is_better: bool | None = None
    """Whether the best value is the highest. Default: true, unless the name ends in loss."""
    early_stopping_patience: int | None = None
    """Stop after this many evaluations in a row that do not beat the best one."""

    # No field: what the recipe trains for. Its Config may say so, and `Run` sets it in any case.
    recipe_objective = Objective("", rows="sft")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("max_new_tokens", "early_stopping_patience"):
            require_range(self, name, lambda x: x > 0, "Give a number above 0.")

    @property
    def loads_best(self) -> bool:
        is_implied = self.load_best_model_at_end is None and self.early_stopping_patience is not None
        return is_implied or bool(self.load_best_model_at_end)

    @property
    def best_metric(self) -> str:
        """The name of the figure that ranks the evaluations, without eval_."""
        names = [score_name(given) for given in self.metric]
        if self.metric_for_best_model:
            given = self.metric_for_best_model
            name = score_name(given) if given in self.metric else given.rpartition(":")[2]
            return name if name in names else name.removeprefix("eval_")
        return names[0] if names else self.recipe_objective.best_metric

    @property
    def best_is_greatest(self) -> bool:
        return not self.best_metric.endswith("loss") if self.greater_is_better is None else self.greater_is_better

    @property
    def flag_that_needs_evaluations(self) -> str | None:
        names = ("metric", "load_best_model_at_end", "early_stopping_patience")
        return next((name for name in names if getattr(self, name)), None)

"""The flags that score a model's answers during training, and that pick its best step."""

from dataclasses import dataclass

from fa2_recipes.config.model import ModelConfig, require


@dataclass(kw_only=True)
class ScoringFlags(ModelConfig):
    metric: tuple[str, ...] = ()
    """Scores generated answers at each evaluation: exact_match, contains, number, json, tool_call, FILE.py:FUNCTION."""
    max_new_tokens: int = 256
    """The most tokens in an answer that --metric scores."""
    load_best_model_at_end: bool | None = None
    """Save the weights of the best evaluation, not the last ones. Default: only with --early_stopping_patience."""
    metric_for_best_model: str | None = None
    """What makes an evaluation the best: a --metric's name, or loss. Default: the first --metric, or else loss."""
    greater_is_better: bool | None = None
    """Whether the best value is the highest. Default: true, unless the name ends in loss."""
    early_stopping_patience: int | None = None
    """Stop after this many evaluations in a row that do not beat the best one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("max_new_tokens", "early_stopping_patience"):
            value = getattr(self, name)
            require(value is None or value > 0, f"--{name} is {value}.", "Give a number above 0.")

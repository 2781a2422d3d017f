"""The flags that say which rows are read and how they are rendered."""

from dataclasses import dataclass
from typing import Literal

from fa2_recipes.config.model import ModelConfig, require


@dataclass(kw_only=True)
class DataConfig(ModelConfig):
    data: tuple[str, ...] = ()
    """Files, folders, globs or Hub data sets. Also --dataset_name. Left out: the bundled sample."""
    dataset_config: str | None = None
    """The configuration of a Hub data set that has several."""
    dataset_split: str | None = None
    """The split of --data to train on, where it has splits. Default: train."""
    columns: tuple[str, ...] = ()
    """Names columns that cannot be recognised, as in: prompt=ticket chosen=good."""
    eval_data: tuple[str, ...] = ()
    """Held-out rows. Left out: a share of --data."""
    eval_split: str | None = None
    """The split to evaluate on: of --eval_data, or else of --data."""
    eval_fraction: float | None = None
    """The share of --data that is held out. Default: 0.05, at most 500 rows. 0 turns evaluation off."""
    chat_template: str | None = None
    """A Jinja file, another model's name, or `none` to join the turns as they are. Default: the model's own."""
    train_on: Literal["answers", "all"] = "answers"
    """What the SFT loss covers: the assistant's turns, or every token."""
    max_length: int | None = None
    """The most tokens in a row. Default: 4,096, or the model's limit if that is lower."""
    skip_bad_rows: bool = False
    """Count broken rows and go on, instead of stopping at the first."""
    allow_most_dropped: bool = False
    """Go on even if over half of the rows are dropped."""
    seed: int = 42
    """Fixes the held-out split, the order of the rows and the adapter's first values."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("data", "columns", "eval_data"):
            if isinstance(value := getattr(self, name), str):
                setattr(self, name, (value,))
        require(
            self.eval_fraction is None or 0 <= self.eval_fraction < 1,
            f"--eval_fraction is {self.eval_fraction}.",
            "Give a share from 0 to below 1, such as 0.05.",
        )
        require(
            not (self.eval_fraction and (self.eval_data or self.eval_split)),
            "--eval_fraction holds out rows of --data, but --eval_data or --eval_split names them already.",
            "Leave one of them out.",
        )
        require(
            self.max_length is None or self.max_length >= 2,
            f"--max_length is {self.max_length}.",
            "Give at least 2 tokens, or leave it out.",
        )
        require(self.train_on in ("answers", "all"), f"--train_on is {self.train_on!r}.", "Give answers or all.")
        require(0 <= self.seed < 2**32, f"--seed is {self.seed}.", "Give a whole number from 0 to 4294967295.")
        for pair in self.columns:
            role, _, column = pair.partition("=")
            require(bool(role and column), f"--columns got {pair!r}.", "Write --columns prompt=ticket answer=reply.")

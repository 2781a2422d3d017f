"""The flags that say which rows are read and how they are rendered."""

from dataclasses import dataclass

from fa2_recipes.config.model import ModelConfig


@dataclass(kw_only=True)
class DataConfig(ModelConfig):
    data: tuple[str, ...] = ()
    """Files, folders, globs or Hub data sets. Also --dataset_name. Left out: the bundled sample."""
    columns: tuple[str, ...] = ()
    """Names columns that cannot be recognised, as in: prompt=ticket chosen=good."""
    eval_data: tuple[str, ...] = ()
    """Held-out rows. Left out: a share of --data."""
    eval_fraction: float = 0.05
    """The share of --data that is held out. 0 turns evaluation off."""
    max_length: int | None = None
    """The most tokens in a row. Default: 4,096, or the model's limit if that is lower."""
    seed: int = 42
    """Fixes the held-out split, the order of the rows and the adapter's first values."""

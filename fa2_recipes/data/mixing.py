"""--data_weights: repeats rows until each source has its share of the training rows. No row is left out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fa2_recipes.config.data import DataConfig
from fa2_recipes.data.readers.sources import Source
from fa2_recipes.data.split import scramble
from fa2_recipes.errors import InputError

_MOST_PASSES = 1000


def mix(train: pa.Table, sources: Sequence[Source], config: DataConfig) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """The indices of the rows of one epoch, and what each name in --data adds to it."""
    groups = np.array([source.group for source in sources])[train["source"].to_numpy()]
    sizes = np.bincount(groups, minlength=len(config.data))
    if not sizes.all():
        cause = f"{config.data[sizes.argmin()]} gives no rows of its own to train on, so it cannot have its weight."
        raise InputError(cause, "Name each file once, or leave this one out of --data and --data_weights.")
    weights = np.array(config.data_weights, float) / max(config.data_weights)
    passes = weights / sizes * (sizes / weights).max()
    if not passes.max() <= _MOST_PASSES:
        cause = f"--data_weights would repeat the rows of {config.data[passes.argmax()]} over {_MOST_PASSES:,} times."
        raise InputError(cause, "Give it a lower weight. The weights are shares of all training rows.")
    # Ranked by question, so the rows that get one more pass do not depend on the file's order.
    ranks = scramble(train["question"].to_numpy(), config.seed + 1)
    order, parts = [], []
    for group, (name, size) in enumerate(zip(config.data, sizes.tolist(), strict=True)):
        own, count = np.flatnonzero(groups == group), round(size * passes[group])
        order += [np.tile(own, count // size), np.sort(own[np.argsort(ranks[own], kind="stable")[: count % size]])]
        parts.append({"name": str(name), "rows": size, "trained": count, "share": weights[group] / weights.sum()})
    return np.concatenate(order), parts


def line(part: dict[str, Any]) -> str:
    passes = f"{part['trained'] / part['rows']:.3g} passes an epoch over {part['rows']:,} rows"
    return f"{part['name']} is {part['share']:.0%} of the training rows, with {passes}"

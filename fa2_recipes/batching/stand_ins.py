"""Rows to plan the memory with, for an objective whose answers are not written yet."""

import itertools

import numpy as np
from datasets import Dataset

from fa2_recipes.batching.rows import CHAT, Row, Steps, longest
from fa2_recipes.config.objective import Objective

# As many steps as the memory plan samples.
_STEPS = 8


def of(datasets: list[Dataset], objective: Objective, batch_size: int) -> list[Dataset]:
    """`datasets` if their rows bring answers. Else usual prompts, then the longest, with answers at the limit."""
    if not objective.answers:
        return datasets
    count = max(batch_size // objective.answers, 1)
    usual = [row for step in itertools.islice(Steps(datasets[0], count, seed=0), _STEPS) for row in step["rows"]]
    return [_answered(rows, objective) for rows in (usual, *(longest(dataset, count) for dataset in datasets))]


def _answered(prompts: list[Row], objective: Objective) -> Dataset:
    """The answers repeat their prompt, as the self-check wants real tokens."""
    return Dataset.from_list(
        [
            {
                "prompt_ids": row.fields["prompt_ids"],
                "completion_ids": np.resize(np.roll(row.fields["prompt_ids"], at + 1), objective.answer_tokens),
                "length": row.length + objective.answer_tokens,
                CHAT: group,
            }
            for group, row in enumerate(prompts)
            for at in range(objective.answers)
        ]
    )

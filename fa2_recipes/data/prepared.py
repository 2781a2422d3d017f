"""What `prepare` returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset

from fa2_recipes.data import summary
from fa2_recipes.data.questions import Question, Questions
from fa2_recipes.data.readers import permissions
from fa2_recipes.data.readers.sources import Source


@dataclass
class Prepared:
    """Tokenized rows.

    SFT rows have `input_ids` and `labels`; pairs have `prompt_ids`, `chosen_ids` and `rejected_ids`; KTO rows have
    `prompt_ids`, `completion_ids` and `label`; GRPO rows have `prompt_ids` alone. All have `length`, and the `source`,
    `line` and `record` that they come from. Under --train_on turns, the rows of one chat are adjacent and have the
    same `chat`. Pairs have `margin` if their data has that column. If any row of a set has an image, all have
    `pictures`: JSON that says where the files are, and which of the first ids stand for each.
    """

    tokenizer: Any
    """Has a pad token, and the chat template that rendered the rows."""
    train: Dataset
    eval: Dataset | None
    kept: Dataset
    """The rows of --data in file order, before any are held out or repeated."""
    summary: dict[str, Any]
    fingerprint: str
    """Changes when the tokens, their labels or their order do."""
    stop_token_ids: list[int]
    trained_prompts: np.ndarray = field(repr=False)
    """The hashes of the prompts that `train` has an answer to."""
    text: Questions = field(repr=False)
    sources: Sequence[Source] = field(repr=False)
    image_files: Sequence[str] = field(default=(), repr=False)
    """Some of the images: one for each kind of permissions that they have."""

    def questions(self, rows: Dataset) -> list[Question]:
        """The text behind rows of `train`, `eval` or `kept`. It may read their sources again."""
        return self.text.behind(rows)

    def keys(self, rows: Dataset) -> np.ndarray:
        """For each of `rows`, the hash of its prompt. That of a training row is among `trained_prompts`."""
        return self.text.keys(rows)

    def file_mode(self, folder: Path) -> int:
        """The widest mode for a file in `folder` that holds text of these rows."""
        return permissions.of_copy([*self.sources, *(Source(name, Path(name)) for name in self.image_files)], folder)

    def where(self, row: Mapping[str, Any]) -> str:
        """Where a row comes from, as in "chats.jsonl line 17"."""
        every = self.summary["sources"] + (self.summary["eval_data"] or {}).get("sources", [])
        return summary.place(every[int(row["source"])], int(row["line"]))

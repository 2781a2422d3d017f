"""What `prepare` returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from datasets import Dataset

from fa2_recipes.data import corrections, summary
from fa2_recipes.data.questions import Question


@dataclass
class Prepared:
    """Tokenized rows, cut to the maximum length.

    SFT rows have `input_ids` and `labels`; pairs have `prompt_ids`, `chosen_ids` and `rejected_ids`; KTO rows have
    `prompt_ids`, `completion_ids` and `label`; GRPO rows have `prompt_ids` alone. All have `length`, and the `source`,
    `line` and `record` that they come from. Under --train_on turns, the rows of one chat are adjacent and have the
    same `chat`.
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
    questions: Callable[[Dataset], list[Question]] = field(default=lambda rows: [], repr=False)
    """Gives the text behind rows of `eval` or `kept`. It reads their sources again."""

    def where(self, row: Mapping[str, Any]) -> str:
        """Where a row comes from, as in "chats.jsonl line 17"."""
        every = self.summary["sources"] + (self.summary["eval_data"] or {}).get("sources", [])
        return summary.place(every[int(row["source"])], int(row["line"]))

    def corrections(self, earlier: dict[str, Any]) -> str:
        """Why the run with the summary `earlier` got other tokens from the same rows, as a clause, or ""."""
        return corrections.explain(earlier, self.summary)

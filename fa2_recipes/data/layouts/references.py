"""Finds what a prompt's answers are compared with, in the layouts of public RL data."""

from typing import Any

from fa2_recipes.data.layouts.cells import first, fold, folded, text
from fa2_recipes.data.layouts.columns import Header
from fa2_recipes.data.layouts.material import unspelled

_VERL = "reward_model.ground_truth"
FINAL = (_VERL, "ground_truth", "final_answer", "expected_answer", "gold_answer", "correct_answer")
"""Columns that hold only the right answer. The first one that a row has wins over any worked answer."""
FALLBACKS = ("answers", "golden_answers", "reference", "reference_answer", "references", "answer_key")


def as_columns(record: dict[str, Any]) -> dict[str, Any]:
    """`record` with verl's ground truth in a column of its own. Any other record as it is."""
    cell = unspelled(record.get("reward_model"), "'reward_model'")
    if isinstance(cell, dict) and "ground_truth" in cell:
        return {name: value for name, value in record.items() if name != "reward_model"} | {_VERL: cell["ground_truth"]}
    return record


def is_final(column: str) -> bool:
    return fold(column) in map(fold, FINAL)


def candidates(header: Header) -> list[str]:
    """The columns that could be the reference. `answer` wins over a worked `solution`."""
    usual = header.found.get("answer", [])
    if "answer" in header.named or "answer" in header.columns.vacant:
        return usual
    by_name = {fold(name): name for name in header.unnamed}
    final, others = ([by_name[key] for key in map(fold, names) if key in by_name] for names in (FINAL, FALLBACKS))
    return final[:1] or [name for name in usual if fold(name) != "solution"] or usual or others[:1]


def accepted(cell: Any, what: str) -> list[str]:
    """The items of a reference that lists several right answers, or else none."""
    if isinstance(cell, str):
        # As text, [1, 2] may well be an interval.
        items = unspelled(cell, what)
        cell = items if isinstance(items, list) and all(isinstance(item, str) for item in items) else None
    if isinstance(cell, dict) and folded(cell).keys() <= {"text", "answerstart", "target"}:  # SQuAD and Search-R1
        cell = first(folded(cell), "text", "target")
    is_list = isinstance(cell, list) and not any(isinstance(item, list | dict) for item in cell)
    return [said for item in cell if (said := text(item, what)).strip()] if is_list else []

"""Reads the preference formats of Bedrock and Vertex, which keep both answers in one list."""

from typing import Any


def as_columns(record: dict[str, Any]) -> dict[str, Any]:
    """`record` with its two answers under `chosen` and `rejected`. Any other record as it is."""
    if len(scored := _objects(record.get("completions"))) == 2 and "contents" in record:  # Vertex
        by_score = {one.get("score"): one.get("completion") for one in scored if one.get("score") in (0, 1)}
        if len(by_score) == 2:
            rest = {name: cell for name, cell in record.items() if name != "completions"}
            return rest | {"chosen": by_score[1], "rejected": by_score[0]}
    chat = _objects(record.get("messages"))
    if chat and len(candidates := _objects(chat[-1].get("candidates"))) == 2:  # Bedrock
        by_label = {str(one.get("preferenceLabel")): one.get("content") for one in candidates}
        if by_label.keys() == {"preferred", "non-preferred"}:
            chosen, rejected = (
                {"role": "assistant", "content": by_label[one]} for one in ("preferred", "non-preferred")
            )
            return record | {"messages": chat[:-1], "chosen": chosen, "rejected": rejected}
    return record


def _objects(cell: Any) -> list[dict[str, Any]]:
    return cell if isinstance(cell, list) and all(isinstance(item, dict) for item in cell) else []

"""Explains why a run that an earlier release began gets other tokens from the same rows.

The steps mark each row that holds something which format 1 rendered otherwise. Any other row keeps its tokens.
"""

from collections import Counter
from typing import Any

REASONING = "reasoning"
CALLS = "tool calls"
END_OF_TURN = "the end of a turn"
MASKS = "answers that must not be trained"
SETTINGS = "a row's system prompt, tools or chat_template_kwargs"
WINDOWS = "raw text longer than --max_length"


def explain(earlier: dict[str, Any], now: dict[str, Any]) -> str:
    """Why two summaries have different fingerprints, as a clause. It is "" if no correction can explain it.

    Format 1 recorded no hash of its data, so equal counts of rows are all that speaks for equal rows.
    """
    if "corrections" in earlier or _read(earlier) != _read(now):
        return ""
    counts = Counter(now["corrections"]) + Counter((now["eval_data"] or {}).get("corrections"))
    kinds = ", ".join(f"{kind} ({count:,} row{'s' * (count != 1)})" for kind, count in counts.items())
    return kinds and f"this release corrects the rendering of {kinds}, which changes the tokens of the same data"


def _read(summary: dict[str, Any]) -> tuple[object, object]:
    return summary.get("read"), (summary.get("eval_data") or {}).get("read")

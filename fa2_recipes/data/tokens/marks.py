"""Small tools for finding places in rendered text.

The marks are lone surrogates, which no row can hold.
"""

import json
import re
from collections.abc import Iterable

MARK = "\ud801"
"""Put into a message, to find that place in the rendered text."""
JOIN = "\ud802"
"""Ends the first half of an answer that is rendered as two messages."""
TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_ATOM = re.compile(rf"{TAG.pattern}|.", re.DOTALL)


def marked(text: str, mark: str = MARK) -> str:
    """`text` with `mark` before its closing white space, which a template may trim."""
    size = len(text.rstrip())
    return text[:size] + mark + text[size:]


def shared_start(opening: str, text: str, at: int = 0) -> str:
    """As much of `opening` as `text` has at `at`, without cutting a tag in two."""
    if text.startswith(opening, at):
        return opening
    first_other = next(atom for atom in _ATOM.finditer(opening) if not text.startswith(atom[0], at + atom.start()))
    return opening[: first_other.start()]


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted((token for token in tokens if len(token.strip()) > 1), key=lambda t: (-len(t), t))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def escaped(text: str) -> str:
    """`text` as a template writes it inside JSON."""
    return json.dumps(text, ensure_ascii=False)[1:-1]

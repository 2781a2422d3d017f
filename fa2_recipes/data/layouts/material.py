"""Writes the documents and the choices that belong to a question as text."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from string import ascii_uppercase
from typing import Any

from fa2_recipes.data.layouts.cells import checked, first, fold, folded, text, unspell
from fa2_recipes.data.rows import BadRow

# One column for each choice: A, B, C; option_a, option_b; choice1, choice2; opa, opb; answerA, answerB, answerC.
_CHOICE_COLUMN = re.compile(
    r"(?:answer[\s_-]?)?(?P<bare>[a-r])|(?:option|choice|ending|opt?)[\s_-]?(?P<named>[a-r]|\d\d?)", re.IGNORECASE
)
# Other names under which a row may keep what its question is about.
_MAY_BE_DOCUMENT = re.compile(
    r"(.*(context|document|passage|body|article)|docs?|ctx|background|evidence|transcript|table|schema)s?(text|content)?"
    r"|(input|source)?text"
)
_MAY_BE_CHOICES = re.compile(r".*(choices|options)|candidates|(possible|candidate)answers")
_LABEL = re.compile(r"\(?([A-Za-z]|\d{1,2})\)?")
_LETTERED = re.compile(r"\s*\(?([A-Za-z])\s*[.):]\s*(.*)", re.DOTALL)
_CITATION = re.compile(r"\d{1,9}|https?://\S+|[\w./ -]{1,100}\.(pdf|docx?|txt|md|html?)", re.IGNORECASE)


def choice_label(column: str) -> str:
    """The label of the choice that a column of this name holds, or ""."""
    found = _CHOICE_COLUMN.fullmatch(column.strip())
    return (found["bare"] or found["named"]).upper() if found else ""


def choice_columns(names: Sequence[str]) -> tuple[str, ...]:
    """The columns that each hold one choice, in order."""
    named = [name for name in names if (match := _CHOICE_COLUMN.fullmatch(name.strip())) and match["named"]]
    if len(named) > 1:
        return tuple(sorted(named, key=lambda name: choice_label(name).zfill(2)))
    lettered = {choice_label(name): name for name in names}
    found = tuple(lettered[letter] for letter in takewhile(lettered.__contains__, ascii_uppercase))
    # A and B may be the sides of a comparison, and a, b and c the numbers in a sum.
    return found if len(found) >= (4 if "a" in found else 3) else ()


def possible_role(column: str) -> str:
    """The role of a column whose name only hints that it belongs to the question: "document", "choices" or ""."""
    if _MAY_BE_CHOICES.fullmatch(fold(column)):
        return "choices"
    return "document" if _MAY_BE_DOCUMENT.fullmatch(fold(column)) else ""


def is_missed(role: str, cell: Any, question: str, answer: str) -> bool:
    """Whether a cell holds a text or choices that the row lacks. One word is a name, and a text may repeat the row."""
    if role == "choices":
        return isinstance(unspelled(cell, role), list | dict) and bool(choices(cell, role, question))
    said = document(cell, role) if isinstance(cell, str | list) else ""
    is_text = len(said.split(maxsplit=1)) > 1 or not said.isascii()
    # Alpaca's `text` is the whole row, with a heading before each of its parts.
    repeats_row = all(paragraph.strip() in said for paragraph in question.split("\n\n"))
    return is_text and not (_CITATION.fullmatch(said) or said in question or said in answer or repeats_row)


def unspelled(cell: Any, what: str) -> Any:
    """The list or the object that a cell spells out, as one of a CSV file must. Any other cell as it is."""
    if isinstance(cell, str) and re.match(r"\s*[\[{]", cell):
        # NumPy prints an array of texts without commas, which Python would join into one.
        for spelled in (re.sub(r"""(?<=[^\s,\[]['"])\s+(?=['"])""", ", ", cell), cell):
            with suppress(BadRow):
                if isinstance(value := unspell(spelled, what), list | dict):
                    return value
    return cell


def document(cell: Any, what: str) -> str:
    """A text, a list of texts, or objects with a title and a text."""
    return _joined(checked(cell, what), what)


def is_citation(column: str, document: str) -> bool:
    """Whether a cell only says where its row comes from: a number, an address or a file's name. No `body` does."""
    return fold(column) in ("document", "documents", "article", "paragraph") and bool(_CITATION.fullmatch(document))


def _joined(value: Any, what: str) -> str:
    if isinstance(value, dict):
        fields = folded(value)
        body = first(fields, "text", "content", "pagecontent", "paragraphtext", "passagetext", "contexts", "body")
        parts = [fields.get("title"), body] if body else value.values()
        return "\n".join(filter(None, (_joined(part, what) for part in parts)))
    if isinstance(value, list):
        return "\n\n".join(filter(None, (_joined(item, what) for item in value)))
    return text(value, what).strip()


def choices(cell: Any, what: str, question: str) -> str:
    """One line for each choice, as in "A. oak". It is "" if `question` shows them, or if the cell holds none."""
    if isinstance(cell := unspelled(cell, what), str):
        return "" if cell.strip() in question else text(cell, what).strip()
    labelled = [(text(label, what), text(said, what).strip()) for label, said in _labelled(cell)]
    shown = [(label, said) for label, said in labelled if said]
    # The question may label them in its own way.
    patterns = (rf"\b({re.escape(label)}\W+|([A-Za-z]|\d\d?)[.):]\s+){re.escape(said)}" for label, said in shown)
    if all(re.search(pattern, question) for pattern in patterns):
        return ""
    return "\n".join(f"{label}. {said}" for label, said in shown)


def _labelled(cell: Any) -> list[tuple[Any, Any]]:
    """Each choice with its label. The options of a request and the choices of an API's reply give none."""
    if isinstance(cell, dict):
        fields = folded(cell)
        if not isinstance(texts := first(fields, "text", "texts", "choices"), list):
            keys = {key: _LABEL.fullmatch(choice_label(str(key)) or str(key)) for key in cell}
            return [(label[1], cell[key]) for key, label in keys.items() if label] if all(keys.values()) else []
        own = fields.get("label")
        return (
            list(zip(own, texts, strict=True)) if isinstance(own, list) and len(own) == len(texts) else _listed(texts)
        )
    if not isinstance(cell, list):
        return []
    if not all(isinstance(item, dict) for item in cell):
        return _listed(cell)
    items = [folded(item) for item in cell]
    if any(item.keys() & {"message", "finishreason"} for item in items):
        return []
    own = [first(item, "label", "key", "letter") for item in items]
    texts = [next((item[key] for key in ("text", "value", "content") if key in item), item) for item in items]
    are_labels = len(set(map(str, own))) == len(own) and all(_LABEL.fullmatch(str(label)) for label in own)
    return list(zip(own, texts, strict=True)) if are_labels else _listed(texts)


def _listed(items: list[Any]) -> list[tuple[Any, Any]]:
    """Letters, or numbers for a list that is longer than the alphabet. Choices that have their letters keep them."""
    labels = list(ascii_uppercase[: len(items)]) if len(items) <= 26 else list(map(str, range(1, len(items) + 1)))
    own = [found for item in items if (found := _LETTERED.fullmatch(str(item)))]
    if [found[1].upper() for found in own] == labels:
        return [(found[1], found[2]) for found in own]
    return list(zip(labels, items, strict=True))

"""The metrics exact_match, contains and number."""

import re
import unicodedata
from decimal import Decimal

# A sign counts unless it joins two things, as in "3-4". A comma counts only between groups of three digits.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)\]%-])-[$€£¥]?)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:(?P<power>[eE][-+]?\d{1,3})(?!\w)|/(?P<below>[1-9]\d{0,30})(?![\d/]))?"
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_LATEX_COMMA = re.compile(r"\{,\}|,\\!")
# Letters and digits of the Latin, Greek and Cyrillic scripts. Many others put no spaces around a word.
_IN_WORD = r"[^\W_\u0530-\u1dff\u2000-\U0010ffff]"


def exact_match(reply: str, reference: str) -> bool:
    """Equal but for the white space at either end."""
    return unicodedata.normalize("NFC", reply.strip()) == unicodedata.normalize("NFC", reference.strip())


def contains(reply: str, reference: str) -> bool | None:
    """The reference occurs as whole words, in any case and spacing. So "unsafe" does not contain "safe"."""
    if not (wanted := _folded(reference)):
        return None
    start = f"(?<!{_IN_WORD})" if re.match(_IN_WORD, wanted[0]) else ""
    end = f"(?!{_IN_WORD})" if re.match(_IN_WORD, wanted[-1]) else ""
    return bool(re.search(start + re.escape(wanted) + end, _folded(reply)))


def number(reply: str, reference: str) -> bool | None:
    """The last numbers of the two texts have the same value."""
    wanted = last_number(reference)
    return None if wanted is None else last_number(reply) == wanted


def last_number(text: str) -> Decimal | None:
    text = _LATEX_FRACTION.sub(r"\1/\2", _LATEX_COMMA.sub(",", text.replace("\N{MINUS SIGN}", "-")))
    if not (found := list(_NUMBER.finditer(text))):
        return None
    last = found[-1]
    value = Decimal("-" * bool(last["minus"]) + last["digits"].replace(",", "") + (last["power"] or ""))
    return value / Decimal(last["below"]) if last["below"] else value


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())

"""The metrics exact_match and contains."""

import re
import unicodedata

from fa2_recipes.evaluation.metrics import final_answer, numerals

# Letters and digits of the Latin, Greek and Cyrillic scripts. Many others put no spaces around a word.
_IN_WORD = r"[^\W_\u0530-\u1dff\u2000-\U0010ffff]"
# What makes digits a part of another number: a sign, decimals, thousands, a fraction, a time or a power.
_NOT_AFTER_DIGITS = r"(?![.,/:^]\d| \d+/\d)(?!(?<!\d{4}) \d{3}\b)"
_NOT_BEFORE_DIGITS = r"(?<!\d[.,/:])(?<!\^)(?<!\^\{)(?<!sqrt\{)(?<!√)(?<!(?<![\w.])\.)"
_NO_SIGN = r"(?<!(?<![\w)%-])-)(?<!(?<![\w)%-])-[$€£¥])"
_GROUPED = re.compile(r"(?<!\d)(?<!\d[.,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_NUMERIC = re.compile(r"[-+$€£¥]*[\d.,/ ]*\d%?")


def exact_match(reply: str, reference: str) -> bool:
    """Equal but for the white space at either end."""
    return unicodedata.normalize("NFC", reply.strip()) == unicodedata.normalize("NFC", reference.strip())


def contains(reply: str, reference: str) -> bool | None:
    """The reply holds the reference as a whole value. Where a text marks its final answer, that stands for it."""
    if not reference.strip():
        return None
    wanted = final_answer.marked(reference) or reference.strip()
    is_label = re.fullmatch("[A-Z]", wanted)
    # A sentence may stand outside the box, but a number or a letter there is not the answer.
    if is_label or _NUMERIC.fullmatch(wanted):
        reply = final_answer.marked(reply) or reply
    return has_label(reply, wanted) or reply.strip(" \n.()") == wanted.lower() if is_label else has_value(reply, wanted)


def has_value(text: str, value: str) -> bool:
    """Whether `value` occurs whole, in any case and spacing. "safe" is not in "unsafe", nor "5" in "3.5" or "-5"."""
    value = _spaced(value).casefold()
    start = f"(?<!{_IN_WORD})" if re.match(_IN_WORD, value[0]) else ""
    end = f"(?!{_IN_WORD})" if re.match(_IN_WORD, value[-1]) else ""
    start += _NOT_BEFORE_DIGITS if value[0].isdigit() else r"(?<!\d)" if value[0] in "-." else ""
    start += _NO_SIGN if re.match(r"[$€£¥]?\d", value) else ""
    start += r"(?<!\d )" if re.match(r"\d+/\d|0\d\d\b", value) else ""
    end += _NOT_AFTER_DIGITS if value[-1].isdigit() else r"(?!\+\+|[+#](?!\w)|\.[a-z]|'t\b)"
    start += r"(?<![a-z]-)" if value[0].isalpha() else ""
    value, text = (_GROUPED.sub(lambda found: found[0].replace(",", ""), one) for one in (value, _spaced(text)))
    zeros = r"(?:\.00?)?" if value.isdigit() else ""
    return bool(re.search(start + re.escape(value) + zeros + end, text.casefold()))


def has_label(text: str, label: str) -> bool:
    """Whether `label` stands alone, in its own case. The words "A" and "I" in "A cat" and "I think" do not count."""
    text = re.sub(r"(?:(?:^|(?<=[.!?]\s))A|\bI|\ba) (?!(?:is|and|or|because)\b)(?=[^\W\d])", "", _spaced(text))
    alone = rf"(?<!{_IN_WORD})(?<!\w[-.'])(?<!°){re.escape(label)}(?!{_IN_WORD}|[+#]|[-.']\w)"
    return bool(re.search(alone, text))


def _spaced(text: str) -> str:
    return " ".join(numerals.with_plain_signs(unicodedata.normalize("NFKC", text)).replace("\u2019", "'").split())

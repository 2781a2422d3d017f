"""Reads the last number of a text as a person does, and tells if it is only a part of a formula."""

import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_UNITS = "[kcdm]m|m|ft|in|yd|mi|s|feet|inch(?:es)?|met(?:er|re)s?|units?"
_PRODUCTS = "abc?|ac|bc|xyz?|xz|yz|mn|pq|[bgr]h|lwh?|mgh"
_SHORT_SCALES = {"thousand": "[kK]", "million": "M|m", "billion": "B|bn"}
_SPELLINGS = [
    (re.compile(pattern), plain)
    for pattern, plain in (
        (r"\\(?:text\w*|mathrm|mathbf|mbox)\s*\{([^{}]*)\}", r" \1"),
        (r"([(\[]-?\d+,)(?!\d{3}\b)(\d+[)\]])", r"\1 \2"),
        (r"\{,\}|,\\!\s*", ","),
        (r"\\[,;: ]|\\q?quad|~", " "),
        (r"\\(?:left|right|displaystyle|!)|\^\s*\{?\\circ\}?|°|\*\*(?!\d)|(?<!\d)\*\*", ""),
        (r"<<[^<>]*>>|\A- (?=[\d.,]+\Z)", ""),  # GSM8K's calculations, and a bullet.
        (r"\\([$%])", r"\1"),
        # $2k is money, unless it goes on as a formula.
        *(
            (rf"([$€£¥]\d[\d.,]*)(?:{short})\b(?![$^_]| ?[-+=*\\<>])", rf"\1 {scale}")
            for scale, short in _SHORT_SCALES.items()
        ),
        (r"(?<=\d)x(?= (?:[a-z]{3,}er|more|less|as \w+ as|speedup|increase)\b)", " times"),
        (r"(?<![\d,])([1-9]\d?),(\d\d),(?:(\d\d),)?(\d{3})(?!,?\d)", r"\1\2\3\4"),  # India's lakhs and crores.
        (rf"(?<![^\W\d])({_UNITS})\s*\^\s*(?:-?[23]|\{{-?[23]\}})(?!\d)", " units"),
        (r"\\[cdt]?frac\s*(?:\{\s*(-?\d+)\s*\}|(\d))\s*(?:\{\s*(\d+)\s*\}|(\d))", r" \1\2/\3\4"),
        (r"(?<![\w)])- (?=\d+/)", "-"),
        ("[ \t]+", " "),
    )
]
# A sign counts unless it joins two things, as in "3-4". A comma before three digits groups thousands.
_NUMBER = re.compile(
    r"""(?P<minus>(?<![\w)\]}%-])-[$€£¥]?)?
    (?:(?:(?P<whole>\d+)\ (?:and\ )?(?=\d{1,2}/))?(?P<above>\d+(?:\.\d+)?)\ ?/\ ?(?P<below>[1-9]\d*)(?![\d/]|[.,]\d)
      |(?:(?P<grouped>[1-9]\d{0,2}(?P<by>[,' ])\d{3}(?:(?P=by)\d{3})*(?!\d)(?:(?:\.|(?<!,\d{3}),)\d+)?)
         |(?P<european>[1-9]\d{0,2}(?:(?:\.\d{3})+,\d+|(?:\.\d{3}){2,}(?!\d))|(?<![\d,])\d+,\d+(?!,?\d))
         |(?P<digits>\d+(?:\.\d+)?|(?<![\w.])\.\d+))
       (?:[eE](?P<power>[-+]?\d{1,3})(?!\w)
         |\ ?(?:[\xd7x*·]|\\times|\\cdot)\ ?10\ ?\^\ ?[{(]?(?P<tens>[-+]?\d{1,3})[})]?)?)
    (?:\ (?P<scale>thousand|million|billion|trillion)\b)?
    (?P<percent>\$?\ ?(?:%|percent|pct))?""",
    re.VERBOSE,
)
_SCALES = {None: 0, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_MOST_DIGITS = 1000

_WORD = rf"(?<![\\\w{{])(?!(?:sqrt|pi|sin|cos|tan|log|ln|exp|{_PRODUCTS})\b|[a-z]{{2,3}}[\^_])[^\W\d_]{{2,}}"
_PROSE = re.compile(rf"{_WORD}|[\u3040-\u9fff\uac00-\ud7af]")
_REMARK = re.compile(rf" +(?!(?:and|or|to|times|plus|minus|over|out)\b){_WORD}(?!.*\b(?:and|or) \d)")
_BREAK = re.compile(rf"{_PROSE.pattern}|\n|[.:?](?:\s|$)|\$|\\[][()]|=|\\approx|≈")
# What stands right before or after a number that is not a value of its own.
_BEFORE = re.compile(
    r"(?:[\^_√]|\d:(?! )|sqrt|\\(?:frac|log|ln|sin|cos|tan|pm)|\}\s*\{|(?:[\d)}]|(?:\b|\d)[a-z]|\\pi) ?"
    r"(?:[+*\xd7·/÷]|\\times|\\cdot)"
    r"|(?:[\d)}] |(?:\b|\d)[a-z] |\\pi ?|[)}]|\d[a-z])-|[(\[{][-\d\s.,/]+,)[ {(]*\Z"
)
_AFTER = re.compile(
    r"\}? ?(?:\^|√|\\?(?:sqrt|pi)\b|\\(?:[cdt]?frac|log|ln|sin|cos|tan)|[+*/] ?[a-z\\]\b)"
    rf"|(?:[abinqrtxyz]| ?(?:{_PRODUCTS}))\b"
)
_MEASURES = "[kcdm]m|[km]g|m[lLs]|ft|in|yd|mi|lbs?|oz|hrs?|yrs?|[ap]m|st|nd|rd|th|sq|cc|min|sec|mph|kmph"
_UNIT = re.compile(
    rf"(?:(?<=[\w}})])(?:\\[,;: ]|[\s~])*(?:\\(?:text|mbox)\{{[^{{}}]*\}}|(?<![a-z])(?:{_MEASURES}|m(?=/s))\b)"
    r"|(?<=[\d})])(?: [a-z]{4,})+)(?:/(?:[a-z]+|\\text\{\w+\}))?(?:\^\{?-?\d\}?)?[\s.]*\Z"
)
# One of these letters is a unit only after a single term that has no other.
_LETTER_UNIT = re.compile(r"\A(-?(?:\\[a-z]+\b|[^a-zA-Z+=-])+?)\s*[mgshlL](?:\^\{?[23]\}?)?\Z")


@dataclass(frozen=True)
class Number:
    value: Fraction
    is_percent: bool = False
    places: int = 0
    """The decimals to which it may have been rounded, or 0 if it is exact."""

    def equals(self, other: "Number") -> bool:
        """A percentage equals its share, and also its bare number: 25% is 0.25 and 25."""
        shares = [one.value / (100 if one.is_percent else 1) for one in (self, other)]
        slack = Fraction(1, 2 * 10**most) if (most := max(self.places, other.places)) else 0
        return any(abs(a - b) <= slack for a, b in (shares, (self.value, other.value)))


def places(text: str) -> int:
    """The most decimals that count in a number of `text`: four to six after any zeros. 0 if none has four.

    So 0.3333 is 1/3, and 0.33 is not.
    """
    return max((len(found) for found in re.findall(r"\.(0*[1-9]\d{3,5})", text)), default=0)


def last(text: str) -> Number | str | None:
    """The last number of `text`. If that is a part of a formula, the formula. None if there is neither.

    A text without words, such as "(3, 5)" or "x = 2", is read whole.
    """
    text = _respelled(text)
    if is_formula(text):
        side = re.split(r"(?<![<>!])=", text)[-1].rstrip(" .\n").strip(" $€£¥\n")
        whole = re.fullmatch(r"(?:\\[(\[]|\()? ?(.*?) ?(?:\\[)\]]|\))? ?(?:[mgshLKCF]|[$€£¥])?", side, re.DOTALL)
        is_list = text.count("=") > 1 and ", " in text
        if whole and not is_list and (found := _NUMBER.fullmatch(whole[1])):
            return _read(found)
        return text.strip() if re.search(r"\d|\\pi", text) else None
    text = re.sub(r"\b[A-Z]+\d+[A-Z]\w*", "name", text)  # Such as H2O.
    if not (numbers := list(_NUMBER.finditer(text))):
        return None
    found = numbers[-1]
    if not (_BEFORE.search(text[max(found.start() - 60, 0) : found.start()]) or _AFTER.match(text, found.end())):
        return _read(found)
    start = max((one.end() for one in _BREAK.finditer(text) if one.end() <= found.start()), default=0)
    end = _BREAK.search(text, found.end())
    return text[start : end.start() if end else None].strip(" ,;")


def without_remarks(answer: str) -> str:
    """A marked answer that begins with its number ends there: "72 eggs in 3 days" is 72."""
    text = _respelled(answer).strip(" $€£¥")
    first = _NUMBER.match(text)
    is_remark = first and "=" not in text and _REMARK.match(text, first.end())
    return first[0] if first and is_remark else answer


def without_unit(formula: str) -> str:
    """A formula in LaTeX without the unit at its end. Variables stay, as in 3ab."""
    return _LETTER_UNIT.sub(r"\1", _UNIT.sub("", formula)).strip() or formula


def is_formula(text: str) -> bool:
    """Whether `text` is one line without words, but for those that join the items of a list or scale a number."""
    text = re.sub(r"(?<=\d) ?(?:\\text\{)? ?(?:thousand|[mb]illion|trillion)\b\}?", "", text)
    text = re.sub(r"(?<=[\d)$}]),? (?:and|or) (?!\d+/)", ",", text.strip())
    return "\n" not in text and not _PROSE.search(text) and not re.match(r"[A-Za-z]:", text)


def in_latex(text: str) -> str:
    """`text` with LaTeX for what people type without it: superscripts, ½, √2, sqrt(2) and π."""
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", lambda found: f"^{{{found[0].translate(_SUPERSCRIPTS)}}}", text)
    text = unicodedata.normalize("NFKC", re.sub("[¼-¾⅐-⅞]", r" \g<0>", text))
    text = re.sub(r"(?:√|(?<![\\a-z])sqrt)(?:\(([^()]*)\)|(\d+|[a-z]))", r"\\sqrt{\1\2}", text)
    text = re.sub(r"(?<=\d)\\[,; ](?=\d{3}(?!\d))", "", text)
    text = re.sub(r"(?<=\d)\*\*(-?\d+)", r"^{\1}", text)
    text = re.sub(r"(?<!\d)(\d{0,20})\.(\d{0,20})\\(?:overline|bar) ?(?:\{(\d{1,20})\}|(\d))", _repeating, text)
    text = re.sub(r"π|(?<![\\a-zA-Z])pi\b", r"\\pi ", text)
    return with_plain_signs(text).replace("\N{FRACTION SLASH}", "/")


def with_plain_signs(text: str) -> str:
    """`text` with - for each minus, and a space before it in the scripts that put none between words."""
    text = re.sub("[\N{MINUS SIGN}\N{EN DASH}]", "-", text)
    return re.sub(r"(?<=[\u3040-\u9fff\uac00-\ud7af])-(?=\d)", " -", text)


def _repeating(found: re.Match[str]) -> str:
    """The fraction that a decimal with repeating digits stands for."""
    period = found[3] or found[4]
    value = (int(found[1] + found[2] or 0) + Fraction(int(period), 10 ** len(period) - 1)) / 10 ** len(found[2])
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _respelled(text: str) -> str:
    """`text` without units' powers, and with one spelling of fractions, spaces and separators."""
    text = in_latex(text)
    for pattern, plain in _SPELLINGS:
        text = pattern.sub(plain, text)
    return text


def _read(found: re.Match[str]) -> Number | str:
    if len(found[0]) > _MOST_DIGITS:
        return found[0]
    if found["below"]:
        digits, value = "", int(found["whole"] or 0) + Fraction(Decimal(found["above"])) / int(found["below"])
    else:
        grouped = (found["grouped"] or "").replace(found["by"] or ",", "")
        digits = (grouped or (found["european"] or "").replace(".", "") or found["digits"]).replace(",", ".")
        value = Fraction(Decimal(digits))
    exponent = int(found["power"] or found["tens"] or 0) + _SCALES[found["scale"]]
    value *= Fraction(10) ** exponent * (-1 if found["minus"] else 1)
    return Number(value, bool(found["percent"]), 0 if exponent else places(digits))

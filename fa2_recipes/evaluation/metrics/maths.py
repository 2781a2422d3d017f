"""The metrics number and math."""

import re
from decimal import Decimal
from functools import lru_cache

from fa2_recipes.evaluation.metrics import final_answer, numerals, verifier
from fa2_recipes.evaluation.metrics.numerals import Number

Reading = Number | str
"""A plain number, or text in which Math-Verify finds the answer. It sees formulas only between delimiters."""

_DELIMITED = re.compile(r"(?<!\\)\$.*\$|\\[(\[]", re.DOTALL)
_PAIR_OR_DECIMAL = re.compile(r"\W*\d+,(?!\d{3}\b)\d+\W*")


def number(reply: str, reference: str) -> bool | None:
    """The marked answers, or else the last numbers, have the same value. Formulas are left to Math-Verify.

    "5 + 8" is not 13: as a reward, that would teach a model to repeat the question.
    """
    given, wanted = _final_number(reply), _final_number(reference)
    if wanted is None:
        return None
    if isinstance(wanted, Number) and isinstance(given, str) and _is_unfinished(given):
        return False
    return given is not None and _same(_delimited(given), _delimited(wanted))


def math(reply: str, reference: str) -> bool | None:
    """The final answers are equal as numbers, expressions, sets, intervals, equations or matrices."""
    if not (wanted := _readings(reference, may_be_words=True)):
        return None
    given = _readings(reply, may_be_words=reply.strip() == reference.strip())
    return any(_same(one, other) for one in given for other in wanted)


@lru_cache(maxsize=64)
def _final_number(text: str) -> Number | str | None:
    marked = final_answer.marked(text)
    return numerals.last(numerals.without_remarks(marked) if marked else text)


def _is_unfinished(formula: str) -> bool:
    """Whether its last side adds, subtracts, multiplies or divides plain numbers. A fraction is a finished number."""
    side = formula.rstrip("= ?.").rpartition("=")[2]
    side = re.sub(r"\\(?:left|right|[][()])|[\s$()]", "", re.sub(r"\\(?:times|cdot|div)|[\xd7·÷]", "*", side))
    return bool(re.fullmatch(r"[-+*/\d.,]+", side) and re.search(r"\d[-+*]", side))


def _readings(text: str, may_be_words: bool) -> list[Reading]:
    """What the final answer of `text` is. "3,5" may be a decimal or a list."""
    text, is_marked = final_answer.narrowed(text.strip())
    text = final_answer.from_last_boxes(text)
    boxes = final_answer.boxes(text)
    alone = boxes[0][1] if len(boxes) == 1 else text
    found = numerals.last(numerals.without_remarks(alone) if is_marked else alone)
    if isinstance(found, Number) and len(boxes) < 2 and "=" not in alone and numerals.is_formula(alone):
        return [found, _boxed(alone.replace(",", ", "))] if _PAIR_OR_DECIMAL.fullmatch(alone) else [found]
    if boxes or _DELIMITED.search(text):
        return [numerals.in_latex(text)]
    if text and (numerals.is_formula(text) or (found is None and (may_be_words or is_marked or " " not in text))):
        return [_boxed(numerals.in_latex(text))]
    return [] if found is None else [_delimited(found)]


def _same(given: Reading, wanted: Reading) -> bool:
    if isinstance(given, Number) and isinstance(wanted, Number):
        return given.equals(wanted)
    answer, reference = _latex(given), _latex(wanted)
    places = numerals.places(f"{final_answer.marked(answer) or answer} {final_answer.marked(reference) or reference}")
    return answer == reference or verifier.equal(answer, reference, places or 6)


def _delimited(found: Number | str) -> Reading:
    return found if isinstance(found, Number) else _boxed(found)


def _boxed(formula: str) -> str:
    return "\\boxed{" + re.sub(r"\\?\$", "", formula).rstrip(".") + "}"


def _latex(reading: Reading) -> str:
    if isinstance(reading, str):
        return reading
    above, below = reading.value.as_integer_ratio()
    exact = str(above) if below == 1 else rf"\frac{{{above}}}{{{below}}}"
    return _boxed((f"{Decimal(above) / below:f}" if reading.places else exact) + r"\%" * reading.is_percent)

r"""Finds the answer that a text marks as final: in `\boxed{}`, after `####`, or between answer tags.

"The final answer is 7." is a mark too, if the sentence ends there.
"""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?:\{|(?<= )([^\s${}]+))")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_TAGS = re.compile(r"<((?:final_)?answer)>((?:(?!<\1>).)*?)</\1>", re.DOTALL | re.IGNORECASE)
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(\S.*)")
_STATED = re.compile(r"(?i:final answer is):? (\$[^$\n]+\$|[-$]*[\d.,/]*\d)(?=\.?$|\.\s)", re.MULTILINE)
_SENTENCE_END = re.compile(r"(?<!\\)[.!?][$*]*\s|(?i:\b(?:no|not|wait|actually|final answer)\b)")
# Markdown's headings begin with #### too, as in "#### Step 2" and "#### 2. Add them".
_NO_HEADING = re.compile(r"(?!\**\d+[.):]\s)[*\s]*[-\u2212+$€£¥\\(.\d]|(?i:\W*(?:final )?answer\b.*\d)")


def marked(text: str) -> str | None:
    """What the last mark holds, or None if there is none. Of marks inside each other, the innermost counts."""
    text, is_narrowed = narrowed(text)
    found = boxes(text)
    return found[-1][1].strip() if found else text if is_narrowed else None


def narrowed(text: str) -> tuple[str, bool]:
    """The text under the last mark other than a box, and True. If there is none or a box follows, `text` and False."""
    end = len(text.rstrip())
    hashes = (one for one in _HASHES.finditer(text) if one.end() >= end or _NO_HEADING.match(one[1]))
    marks = [(one.end(), 0, one[1]) for one in hashes] + [(one.end(), 1, one[2]) for one in _TAGS.finditer(text)]
    marks += [(one.end(), 0, one[1]) for one in _STATED.finditer(text)]
    if not marks or any(start >= max(marks)[0] for start, _ in boxes(text)):
        return text, False
    inner = max(marks)[2]
    tags = _HASHES.findall(inner)
    return (tags[-1] if tags else inner).strip(), True


def from_last_boxes(text: str) -> str:
    """Without the boxes of earlier sentences, which the last ones correct. Those of one sentence are a list."""
    starts = [start for start, _ in boxes(text)]
    ends = [one.end() for one in _SENTENCE_END.finditer(text, starts[0], starts[-1])] if starts else []
    return text[next(start for start in starts if start >= ends[-1]) :] if ends else text


def boxes(text: str) -> list[tuple[int, str]]:
    """Where each box starts, and what it holds. One that is empty or was cut off does not count."""
    ends, opened = {}, []
    for brace in _BRACE.finditer(text):
        if brace[0] == "{":
            opened.append(brace.end())
        elif brace[0] == "}" and opened:
            ends[opened.pop()] = brace.start()
    found = ((box.start(), box[1] or text[box.end() : ends.get(box.end(), 0)]) for box in _BOX.finditer(text))
    return [(start, content) for start, content in found if content.strip()]

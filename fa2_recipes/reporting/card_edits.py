"""Carries what a user changed in a model card over to the card that replaces it."""

import re
from difflib import SequenceMatcher

# A block of code or a line, with the blank lines before it.
_PIECE = re.compile(r"\s*?(?:^```.*?^```[^\n]*|^[^\n]*\S[^\n]*)\n", re.MULTILINE | re.DOTALL)
# What a piece is about: the label of a table's row or of a warning, a key of the header, or the title.
_LABEL = re.compile(r"\| [^|]+ \||- \*\*.+?\*\*|\w+:|# ")


def carry_over(old: str, edited: str, new: str) -> str:
    """The card `edited`, with each piece that is still as in the generated card `old` brought up to date with `new`.

    What the user added, changed or removed stays so.
    """
    before, theirs, after = pieces(old), pieces(edited), pieces(new)
    blocks = _matcher(before, theirs).get_matching_blocks()
    places = {start + at: place + at for start, place, size in blocks for at in range(size)}
    taken = {label(piece) for at, piece in enumerate(before) if at not in places}
    taken |= {label(piece) for at, piece in enumerate(theirs) if at not in places.values()}
    for kind, start, end, first, last in _matcher(before, after).get_opcodes():
        written = "".join(one for one in after[first:last] if label(one) not in taken or not _LABEL.match(one.strip()))
        untouched = [places[at] for at in range(start, end) if at in places]
        if kind == "insert" and start - 1 in places:
            theirs[places[start - 1]] += written
        elif kind != "equal" and untouched:
            for place in untouched:
                theirs[place] = ""
            theirs[untouched[0]] = written
    return "".join(theirs)


def pieces(text: str) -> list[str]:
    return _PIECE.findall(text + "\n")


def label(piece: str) -> str:
    found = _LABEL.match(piece.strip())
    return found[0] if found else piece.strip()


def _matcher(one: list[str], other: list[str]) -> SequenceMatcher[str]:
    return SequenceMatcher(None, [*map(str.strip, one)], [*map(str.strip, other)], autojunk=False)

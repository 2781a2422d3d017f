"""Opens a file as text. chardet finds the encoding, unless --encoding names it."""

import bz2
import gzip
import io
import lzma
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from fa2_recipes.data.rows import MAX_CHARACTERS, BadRow, too_large

_UNPACK: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip.open, b"BZh": bz2.open, b"\xfd7z": lzma.open}
# What editors and spreadsheets save in. Among all of chardet's encodings, a short file matches rare ones by chance.
_UNICODE = ("utf-8", "utf-8-sig", *(f"utf-{bits}{end}" for bits in (16, 32) for end in ("", "-le", "-be")))
_PAGES = (f"cp{page}" for page in (850, 874, 932, 949, *range(1250, 1259)))
_LEGACY = (*_PAGES, "mac-roman", "gb18030", "big5", "euc-jp", "koi8-r")
_HEAD = 1 << 20


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        return _UNPACK.get(file.read(3), open)(path, "rb")


def _detect(file: IO[bytes]) -> str:
    blocks = iter(lambda: file.read(_HEAD) + file.readline(_HEAD), b"")
    sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
    text = sample.decode(errors="ignore")
    # chardet takes UTF-8 with one damaged byte for a code page, which would garble all its other rows.
    if "\0" not in text and len(sample) - len(text.encode()) <= len(text) - len(text.encode("ascii", "ignore")):
        return "utf-8"
    import chardet  # Its models take 35 MB.

    found = chardet.detect(sample, max_bytes=len(sample), include_encodings=_UNICODE + _LEGACY, compat_names=False)
    return found["encoding"] or "utf-8"


class TextFile:
    """A file and its encoding. Bytes that do not fit it become lone surrogates, which break only their own row."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        with open_bytes(path) as file:
            self.encoding = encoding or _detect(file)
        self.guessed = not encoding and self.encoding not in _UNICODE
        with self.open() as text:
            self.head = text.read(_HEAD).lstrip("\ufeff")

    def open(self) -> IO[str]:
        errors = "surrogatepass" if self.encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
        return io.TextIOWrapper(open_bytes(self.path), self.encoding, errors)

    def lines(self) -> Iterator[str | BadRow]:
        """Every line with its end. One over the limit is reported, and never held whole."""
        with self.open() as file:
            while line := file.readline(MAX_CHARACTERS + 1):
                # Joined files keep each part's byte-order mark, and DOS tools end a file with Ctrl-Z.
                yield too_large() if len(line) > MAX_CHARACTERS else line.lstrip("\ufeff\x1a")
                while line and not line.endswith("\n"):
                    line = file.readline(_HEAD)

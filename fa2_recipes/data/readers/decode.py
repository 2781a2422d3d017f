"""Opens a file as text, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from fa2_recipes.data.rows import MAX_CHARACTERS, BadRow, too_large

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"%PDF-": "a PDF document",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"SQLite format": "an SQLite database",
    b"version https://git-lfs": "a Git LFS pointer, without the data that `git lfs pull` fetches",
}
# What spreadsheets and editors save in. Among all of chardet's encodings, a short file matches rare ones by chance.
_LEGACY = (*(f"cp{page}" for page in (874, 932, 949, *range(1250, 1259))), "gb18030", "big5", "euc-jp", "koi8-r")
_WESTERN = ("mac-roman", "cp850")
_BLOCK = 1 << 20


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        magic = file.read(10)
    if magic.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.open(path))
    if magic.startswith(b"BZh") and magic.endswith(b"1AY&SY"):
        return bz2.open(path)
    return lzma.open(path) if magic.startswith(b"\xfd7zXZ") else path.open("rb")


class TextFile:
    """A file whose encoding is known. Bytes that do not fit it become lone surrogates, which break only their row."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.guessed = False
        self.encoding = self._find_encoding()

    def open(self) -> IO[str]:
        errors = "surrogatepass" if self.encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
        return io.TextIOWrapper(open_bytes(self.path), self.encoding, errors)

    def head(self) -> str:
        with self.open() as file:
            return file.read(_BLOCK).lstrip("\ufeff")

    def lines(self) -> Iterator[str | BadRow]:
        """Every line with its end. One over the limit is reported before the rest of it is read."""
        with self.open() as file:
            while line := file.readline(MAX_CHARACTERS + 1):
                if len(line) <= MAX_CHARACTERS:
                    # Joined files keep each part's byte-order mark, and DOS tools end a file with Ctrl-Z.
                    yield "" if line == "\x1a" else line.lstrip("\ufeff")
                    continue
                yield too_large()
                while line and not line.endswith("\n"):
                    line = file.readline(_BLOCK)

    def _find_encoding(self) -> str:
        with open_bytes(self.path) as file:
            start = file.read(4096)
        for mark, encoding in _MARKS.items():
            if start.startswith(mark):
                return encoding
        for magic, kind in _OTHER_FORMATS.items():
            if start.startswith(magic):
                raise BadRow(f"it is {kind}", "Unpack or export it as CSV, JSON Lines or Parquet.")
        even, odd = start[::2].count(0), start[1::2].count(0)
        if max(even, odd) > len(start) / 16 and min(even, odd) < max(even, odd) / 8:
            return "utf-16-be" if even > odd else "utf-16-le"
        if len(re.findall(b"[\x00-\x08\x0e-\x19]", start)) > max(2, len(start) / 50):
            raise BadRow("it holds binary data, not text", "Give JSON Lines, JSON, CSV, TSV, Parquet or plain text.")
        return self._utf8_or_legacy()

    def _utf8_or_legacy(self) -> str:
        fitting = 0
        with open_bytes(self.path) as file:
            while block := file.read(_BLOCK) + file.readline(_BLOCK):
                if block.isascii():
                    continue
                text = block.decode("utf-8", "ignore")
                fitting += len(text) - len(text.encode("ascii", "ignore"))
                # UTF-8 with a few damaged bytes stays UTF-8: a guess would garble all its other rows.
                if len(block) - len(text.encode()) > fitting:
                    self.guessed = True
                    return _guess(b"\n".join(line for line in block.splitlines() if not line.isascii()))
        return "utf-8"


def _guess(sample: bytes) -> str:
    import chardet

    guesses = chardet.detect_all(sample, ignore_threshold=True, include_encodings=_LEGACY + _WESTERN)
    scores = {codecs.lookup(name).name: guess["confidence"] for guess in guesses if (name := guess["encoding"])}
    best = max(scores, key=lambda name: scores[name], default="cp1252")
    # A few accents fit many code pages equally well, and the Western one is by far the commonest.
    return "cp1252" if scores.get("cp1252", 0) >= 0.95 * scores.get(best, 0) else best

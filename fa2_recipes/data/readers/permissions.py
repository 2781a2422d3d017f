"""Works out who may read a copy of the rows: nobody who could not read their sources."""

import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

import datasets

from fa2_recipes.data.readers.sources import Source

_OWNER, _GROUP, _ALL = 0o600, 0o660, 0o666


def of_copy(sources: Sequence[Source], folder: Path) -> int:
    """The widest mode for a file in `folder` that holds text from `sources`. Rows in memory are private."""
    folder = folder.resolve()
    nearest = next(path for path in (folder, *folder.parents) if path.exists()).stat()
    group = nearest.st_gid if nearest.st_mode & stat.S_ISGID else os.getegid()
    return min(mode for source in sources for mode in _modes(source, folder, group))


def _modes(source: Source, folder: Path, group: int) -> Iterator[int]:
    content = source.content
    files = [Path(one["filename"]) for one in content.cache_files] if isinstance(content, datasets.Dataset) else []
    if not (files := [content] if isinstance(content, Path) else files):
        yield _OWNER
    for file in map(Path.resolve, files):
        yield _who(file, stat.S_IROTH, group)
        # The folders above both guard the copy as they guard the source.
        yield from (_who(above, stat.S_IXOTH, group) for above in file.parents if not folder.is_relative_to(above))


def _who(path: Path, right: int, group: int) -> int:
    """Who has the `right` to `path`, which is given as the bit for others."""
    try:
        found = path.stat()
    except OSError:  # It is gone since it was read.
        return _OWNER
    if not found.st_mode & (right << 3):
        return _OWNER
    return _ALL if found.st_mode & right else _GROUP if found.st_gid == group else _OWNER

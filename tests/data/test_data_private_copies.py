"""Copies of the rows are no more readable than their source, and the cache stays small."""

import os
import time
from pathlib import Path

import pytest

from fa2_recipes.data import cache_folder

ROWS = [{"prompt": "Q", "answer": "A"}]


def entries():
    return sorted((path for path in cache_folder.home().iterdir() if path.is_dir()), key=os.path.getmtime)


def test_only_its_owner_can_read_the_cache(prepare):
    (earlier := cache_folder.home() / "earlier").mkdir(0o755, parents=True)
    prepare(ROWS)
    assert earlier in entries()
    assert not any(path.stat().st_mode & 0o077 for entry in entries() for path in (entry, *entry.iterdir()))


@pytest.mark.parametrize(("limit", "value"), [("MOST_ENTRIES", 2), ("MOST_BYTES", 1), ("MOST_DAYS", 0)])
def test_the_entry_that_was_used_longest_ago_goes(prepare, monkeypatch, limit, value):
    monkeypatch.setattr(cache_folder, limit, value)
    prepare(ROWS)
    in_use = prepare(max_length=500)
    first, second = entries()
    for at, entry in enumerate((first, second)):
        os.utime(entry, (time.time() - 9 + at,) * 2)
    prepare()
    prepare(max_length=600)
    assert len(entries()) == 2 and first.exists() and not second.exists()
    assert in_use.train[0]["line"] == 1


@pytest.mark.parametrize(
    ("file", "folder", "copy"),
    [(0o644, 0o755, 0o666), (0o600, 0o755, 0o600), (0o640, 0o755, 0o660), (0o644, 0o700, 0o600)],
)
def test_the_mode_of_a_copy_follows_the_file_and_its_folders(prepare, file, folder, copy):
    Path("own").mkdir()
    prepared = prepare(ROWS, "own/rows.jsonl")
    Path("own/rows.jsonl").chmod(file)
    Path("own").chmod(folder)
    assert prepared.file_mode(Path("runs/new")) == copy


def test_rows_from_memory_are_private(prepare):
    assert prepare(ROWS, eval_data=[{"prompt": "R", "answer": "A"}]).file_mode(Path("run")) == 0o600

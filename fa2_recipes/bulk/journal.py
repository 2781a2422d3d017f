"""Keeps each finished row's answers in a hidden SQLite file beside the output, so that a stopped command can go on.

A commit survives a kill. The file's lock keeps a second command off the same output.
"""

import errno
import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from fa2_recipes.bulk.asking import InputRow
from fa2_recipes.errors import InputError

# An exclusive lock needs no shared memory, which a network drive does not have.
_START = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value TEXT);
CREATE TABLE IF NOT EXISTS rows (number INTEGER PRIMARY KEY, digest TEXT, images TEXT, answers TEXT, result TEXT);
COMMIT;
"""


def path_of(output: Path) -> Path:
    return output.with_name(f".{output.name}.progress")


def create(output: Path, mode: int) -> None:
    """`mode` is the widest that a file with the text of the rows may have."""
    path = path_of(output)
    if not path.exists():
        path.touch(mode)
    elif path.stat().st_mode & 0o777 & ~mode:
        path.chmod(path.stat().st_mode & mode)


@contextmanager
def opened(output: Path) -> Iterator["Journal"]:
    path = path_of(output)
    try:
        with closing(sqlite3.connect(path, timeout=0)) as database:
            database.executescript(_START)
            yield Journal(database)
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorname.startswith("SQLITE_BUSY"):
            cause = f"Another command is writing {output}."
            raise InputError(cause, "Wait until it has ended, or name another --output.") from error
        if error.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IOERR_WRITE")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path)) from error
        fix = "Check its permissions. If it is damaged, delete it: the answers are then written anew."
        raise InputError(f"Cannot use {path}, which holds the progress of {output.name}: {error}.", fix) from error


class Journal:
    """Nothing is saved before `commit`."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def __len__(self) -> int:
        return self._database.execute("SELECT count(*) FROM rows").fetchone()[0]

    def note(self, name: str) -> Any:
        found = self._database.execute("SELECT value FROM notes WHERE name = ?", (name,)).fetchone()
        return json.loads(found[0]) if found else None

    def set_notes(self, **notes: Any) -> None:
        spelled = [(name, json.dumps(value)) for name, value in notes.items()]
        self._database.executemany("INSERT OR REPLACE INTO notes VALUES (?, ?)", spelled)

    def identity(self, number: int) -> tuple[str, str] | None:
        """The hashes of the cells and the images that the row in this place was answered for. None if it was not."""
        return self._database.execute("SELECT digest, images FROM rows WHERE number = ?", (number,)).fetchone()

    def restore(self, row: InputRow) -> None:
        """Gives `row` the answers and the result that it has got so far."""
        query = "SELECT answers, result FROM rows WHERE number = ? AND digest = ?"
        if found := self._database.execute(query, (row.number, row.digest)).fetchone():
            row.answers, row.result = map(json.loads, found)

    def save(self, row: InputRow) -> None:
        values = (row.number, row.digest, row.image_hashes, json.dumps(row.answers), json.dumps(row.result))
        self._database.execute("INSERT OR REPLACE INTO rows VALUES (?, ?, ?, ?, ?)", values)

    def drop_results(self) -> None:
        """The answers stay, and are scored again."""
        self._database.execute("UPDATE rows SET result = 'null'")

    def commit(self) -> None:
        self._database.commit()

    def empty(self, **notes: Any) -> None:
        """Drops all rows, sets the notes and commits. No text of a row stays in the file."""
        self._database.execute("DELETE FROM rows")
        self.set_notes(**notes)
        self.commit()
        self._database.execute("VACUUM")

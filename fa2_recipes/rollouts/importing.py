"""Imports the file that a flag names, as in --reward FILE.py:FUNCTION, and refuses one that cannot be imported."""

from pathlib import Path
from typing import Any

from fa2_recipes.errors import InputError, require
from fa2_recipes.rollouts import serving, watch, worker
from fa2_recipes.stored import records
from fa2_recipes.terminal import console


def imported(
    file: str, name: str, flag: str, fix: str, here: bool = False
) -> tuple[serving.Target, serving.Description]:
    """Imports `file` in the worker process, or `here` in this one. `fix` says how the flag is written."""
    path = Path(file).expanduser().resolve()
    require(path.is_file() and path.suffix == ".py", f"--{flag} names {file}, which is not a Python file.", fix)
    target, doing = serving.Target(path, name, records.checksum(path)), f"Importing {file} for --{flag}"
    console.say("code", f"--{flag} imports {path} for {name}")
    found = serving.described(target) if here else asked(target, doing)
    require(not found.error, f"{doing} fails: {found.error}", "Mend the file.")
    return target, found


def asked(request: Any, doing: str) -> Any:
    """The worker's answer to a request about a file. `doing` words that request, for the error if the worker ends."""
    try:
        answer = worker.ask(request, watch.Wait())
    except worker.Crashed as crash:
        raise InputError(f"{doing} ends its process {crash}.", "Mend the file.") from crash
    if isinstance(answer, InputError):
        raise answer
    return answer

"""Writes a benchmark's result, with what a reader needs to repeat it."""

import json
import os
import platform
import re
import subprocess
from functools import cache
from pathlib import Path

from fa2_recipes.stored import records
from fa2_recipes.system import hardware


@cache
def origin() -> dict:
    """The commit, the machine and the libraries. A commit with open edits ends in `-dirty`.

    For a copy of the code without its history, name the commit in the variable BENCHMARK_COMMIT.
    """
    describe, here = ["git", "describe", "--always", "--dirty"], Path(__file__).parent
    commit = os.environ.get("BENCHMARK_COMMIT") or subprocess.check_output(describe, cwd=here, text=True)
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    host = f"{cpu[1] if cpu else platform.machine()}, {os.cpu_count()} cores"
    return {"commit": commit.strip(), "host": host, "device": hardware.name(), "versions": records.versions()}


def write(path: Path, result: dict) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(origin() | result, indent=1) + "\n")

"""Runs the probes in a child process, so that a library that crashes or hangs costs only its own line."""

import json
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from typing import Literal

from fa2_recipes.diagnosis import known
from fa2_recipes.stored import records

MARK = "fa2_recipes probe: "
REBUILD = "pip install --force-reinstall --no-deps --no-build-isolation --no-cache-dir flash-attn"
_SECONDS = 300

# In the order in which they run, each with its fix for a crash. flash-attn crashes most, so it comes late.
PROBES = {
    "torch": "Install a PyTorch build for this machine, as https://pytorch.org/get-started/locally/ says.",
    "device": "Check the driver with `nvidia-smi`, and that the PyTorch build supports this GPU.",
    "bf16": "Take --precision fp16 or fp32.",
    "libraries": "Run `pip check`, and reinstall the package that the error names.",
    "bitsandbytes": "Run `pip install --upgrade --force-reinstall --no-deps bitsandbytes`.",
    "triton": "Triton needs a C compiler and Python's headers (gcc, python3-dev). Without, training is slower.",
    "eager": "Reinstall PyTorch.",
    "sdpa": "Take --attention eager, or reinstall PyTorch.",
    "torch_flash": "Take --attention flash_attn or sdpa.",
    "flash_attn": f"Run `{REBUILD}`, or `pip uninstall flash-attn`: PyTorch has the same kernel.",
    "choices": "Mend what failed above.",
}
# No recipe runs without these.
NEEDED = ("torch", "device", "libraries", "bitsandbytes", "eager")


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "absent", "FAILED"]
    """What is absent is not broken: this machine lacks it, and the recipes do without."""
    found: str
    fix: str = ""


def versions() -> Check:
    """Whether the installed libraries are in the ranges that this package asks for."""
    found = ", ".join(f"{name} {version}" for name, version in records.versions().items())
    wrong = []
    # Without these two, as in a checkout that is only on the path, there is nothing to compare with.
    with suppress(metadata.PackageNotFoundError, ImportError):
        from packaging.requirements import Requirement

        for wanted in map(Requirement, metadata.requires("fa2_recipes") or ()):
            if wanted.marker is None or wanted.marker.evaluate({"extra": ""}):
                have = next((one.version for one in metadata.distributions(name=wanted.name)), None)
                if have is None or not wanted.specifier.contains(have, prereleases=True):
                    wrong.append(f"'{wanted.name}{wanted.specifier}'")
    if wrong:
        return Check("versions", "FAILED", found, f"Run `pip install {' '.join(wrong)}`.")
    return Check("versions", "ok", found)


def probe_all(seconds: float = _SECONDS) -> Iterator[Check]:
    """One child runs all that it can. When it dies, the next one starts after the probe that killed it."""
    left = list(PROBES)
    while left:
        checks, ending = _child(left, seconds)
        yield from checks
        left = left[len(checks) :]
        if not left:
            return
        name = left.pop(0)
        meaning = known.explain(ending)
        yield Check(name, "FAILED", ending, meaning[0].fix if meaning and name != "flash_attn" else PROBES[name])
        if name in ("torch", "device"):
            yield from (Check(other, "absent", f"not tried, since {name} failed") for other in left)
            return


def _child(names: list[str], seconds: float) -> tuple[list[Check], str]:
    """The checks that the child finished, and how it ended."""
    command = [sys.executable, "-m", "fa2_recipes.diagnosis.probes", *names]
    try:
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=seconds)
        output, ending = done.stdout, _ending(done.returncode, done.stderr.decode(errors="replace"))
    except subprocess.TimeoutExpired as error:
        output, ending = error.stdout or b"", f"it had not finished after {seconds:.0f} s"
    lines = output.decode(errors="replace").splitlines()
    return [Check(**json.loads(line.removeprefix(MARK))) for line in lines if line.startswith(MARK)], ending


def _ending(code: int, errors: str) -> str:
    if code < 0:
        return f"it crashed the process ({signal.strsignal(-code)})"
    # A traceback's frames are indented, and its message is the first line that is not.
    _, is_traceback, rest = errors.rpartition("Traceback (most recent call last):")
    lines = [line for line in rest.splitlines() if line.strip() and not line.startswith(" ")]
    return (lines[0] if is_traceback else lines[-1])[:400] if lines else f"it ended the process with code {code}"

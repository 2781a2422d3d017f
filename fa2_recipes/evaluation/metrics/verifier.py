"""Asks Math-Verify whether two answers are equal, in a child process.

Math-Verify's own time limits work only on the main thread, take over SIGALRM, and count the time that a busy machine
gives to others. The child's limit is one of CPU time, at which the system ends it.
"""

import atexit
import json
import logging
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

from fa2_recipes.errors import GuardError
from fa2_recipes.evaluation.metrics import numerals

CPU_SECONDS = 5.0
_lock = threading.Lock()


@lru_cache(maxsize=1024)
def equal(answer: str, reference: str, places: int) -> bool:
    """Whether Math-Verify finds the reference's value in `answer`, with decimals rounded to `places`.

    False if it needs more than `CPU_SECONDS`.
    """
    with _lock:
        # A scheduler may signal every process of a job. That says nothing about the answer, so it is asked again.
        for _ in range(2):
            child, reply = _child(), ""
            assert child.stdin and child.stdout
            try:
                with suppress(BrokenPipeError):
                    child.stdin.write(json.dumps([answer, reference, places, CPU_SECONDS]).encode() + b"\n")
                    child.stdin.flush()
                    reply = child.stdout.readline().decode()
            finally:
                if not reply:
                    _child.cache_clear()
                    _end(child)
            if reply or child.returncode == -signal.SIGPROF:
                return reply == "True\n"
    raise GuardError(f"Math-Verify's process ended with code {child.returncode}.", "Run `pip install -U math-verify`.")


@cache
def _child() -> "subprocess.Popen[bytes]":
    """It has a session of its own, so that Ctrl-C does not reach it."""
    command = [sys.executable, "-c", f"import sys; sys.path = {sys.path!r}; import {__name__} as own; own.serve()"]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
    atexit.register(_end, child)
    return child


def _end(child: "subprocess.Popen[bytes]") -> None:
    child.kill()
    with suppress(BrokenPipeError), child:
        atexit.unregister(_end)


def serve() -> None:
    """The child's loop: a line of JSON in, and a verdict out."""
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

    logging.disable()
    # Math-Verify takes many variables for units, and so 3ab for 3.
    keeping = replace(LatexExtractionConfig().normalization_config, units=False)
    targets = [LatexExtractionConfig(boxed_match_priority=0, normalization_config=keeping), ExprExtractionConfig()]

    def read(text: str) -> list[Any]:
        # Where the final answer cannot be parsed, no other number may take its place.
        mode = "first_match" if "\\boxed" in text else "any_match"
        found = parse(text, targets, extraction_mode=mode, parsing_timeout=0)
        formula = str(found[-1]).strip() if found else ""
        return found if (bare := numerals.without_unit(formula)) == formula else read(f"\\boxed{{{bare}}}")

    for line in sys.stdin:
        *texts, places, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        answer, reference = map(read, texts)
        verdict = verify(reference, answer, float_rounding=places, timeout_seconds=0)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(verdict, flush=True)

"""Asks Math-Verify whether two answers are equal, in a child process.

Math-Verify's own time limits work only on the main thread, take over SIGALRM, and count the time that a busy machine
gives to others. The child's limit is one of CPU time, at which the system ends it.
"""

import logging
import signal
import threading
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from multiprocessing.connection import Connection
from typing import Any

from fa2_recipes.errors import GuardError
from fa2_recipes.evaluation.metrics import numerals
from fa2_recipes.rollouts.worker import Worker

CPU_SECONDS = 5.0
_lock, _worker = threading.Lock(), Worker(__name__)


@lru_cache(maxsize=1024)
def equal(answer: str, reference: str, places: int) -> bool:
    """Whether Math-Verify finds the reference's value in `answer`, with decimals rounded to `places`.

    False if it needs more than `CPU_SECONDS`.
    """
    with _lock:
        # A scheduler may signal every process of a job. That says nothing about the answer, so it is asked again.
        for _ in range(2):
            (child, connection), verdict = _worker.started(), None
            try:
                with suppress(EOFError, ConnectionError):
                    connection.send((answer, reference, places, CPU_SECONDS))
                    verdict = connection.recv()
            finally:
                if verdict is None:
                    _worker.close(seconds=0)
            if verdict is not None or child.returncode == -signal.SIGPROF:
                return bool(verdict)
    raise GuardError(f"Math-Verify's process ended with code {child.returncode}.", "Run `pip install -U math-verify`.")


def serve(descriptor: int) -> None:
    """The child's loop: the arguments of `equal` and its time limit in, and a verdict out."""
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

    with Connection(descriptor) as parent, suppress(EOFError, ConnectionError):
        while True:
            *texts, places, seconds = parent.recv()
            signal.setitimer(signal.ITIMER_PROF, seconds)
            answer, reference = map(read, texts)
            verdict = verify(reference, answer, float_rounding=places, timeout_seconds=0)
            signal.setitimer(signal.ITIMER_PROF, 0)
            parent.send(verdict)

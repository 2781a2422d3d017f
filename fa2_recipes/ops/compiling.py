"""Compiles the kernels of a whole pass side by side. Triton would compile each in turn, at its first launch."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import triton
from triton.runtime import driver

from fa2_recipes.ops.dispatch import KERNEL_ERRORS

# A pass has about 25 kernels, and part of the compiler holds Python's lock.
_MOST_THREADS = 8


def compile_for(rehearsal: Callable[[], object]) -> None:
    """Runs `rehearsal` without launching the kernels that this process lacks, and then compiles those.

    So what it computes is garbage, and the caller must keep none of it. It must launch no kernel that still has to tune
    itself. A kernel that cannot be compiled raises at its real launch.
    """
    missing: dict[str, Any] = {}

    def skip(*, fn: Any, compile: dict[str, Any], **_: Any) -> bool:
        missing[compile["specialization_data"]] = fn.jit_function
        return True

    hook, triton.knobs.runtime.jit_cache_hook = triton.knobs.runtime.jit_cache_hook, skip
    try:
        rehearsal()
    finally:
        triton.knobs.runtime.jit_cache_hook = hook
    if not missing:
        return
    device = driver.active.get_current_device()

    def build(launch: str) -> None:
        driver.active.set_current_device(device)
        with suppress(*KERNEL_ERRORS):
            kernel = missing[launch].preload(launch)
            # Before Triton 3.7, this calls the C compiler for each kernel.
            driver.active.launcher_cls(kernel.src, kernel.metadata)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
        list(threads.map(build, missing))

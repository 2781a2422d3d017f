"""Sends an operation to its kernel or to its reference."""

import subprocess
from collections.abc import Callable
from typing import Any, TypeVar, cast

from triton.errors import TritonError

F = TypeVar("F", bound=Callable[..., Any])

# What a kernel raises where it cannot be compiled or launched.
KERNEL_ERRORS = (TritonError, RuntimeError, OSError, ImportError, subprocess.CalledProcessError)


def by_device(kernel: F, reference: F) -> F:
    """`kernel` if the first argument is on a GPU, else `reference`."""
    return cast(F, lambda first, *rest: (kernel if first.is_cuda else reference)(first, *rest))

"""What the processes of one job do together. With one process, each of these is plain."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from fa2_recipes.errors import RecipeError
from fa2_recipes.system import hardware

T = TypeVar("T")

_last_barriers: list[dist.Work] = []


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def backend() -> str | None:
    """The collective library for a launched job. NCCL cannot put two processes on one GPU."""
    if "LOCAL_RANK" not in os.environ:
        return None
    return "nccl" if hardware.device().type == "cuda" and hardware.processes_per_device() == 1 else "gloo"


def gather(value: T) -> list[T]:
    """Every process's `value`, in the order of their ranks."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value)
    return values


def add(tensor: torch.Tensor) -> torch.Tensor:
    """Sums `tensor` over the processes, in place."""
    if count() > 1:
        dist.all_reduce(tensor)
    return tensor


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This process's part of a tensor that may be sharded, outside autograd."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def together(action: Callable[[], T]) -> list[T]:
    """Runs `action` everywhere. If it raises one of our errors anywhere, every process raises it."""
    outcome: T | RecipeError
    try:
        outcome = action()
    except RecipeError as error:
        outcome = error
    results = []
    for result in gather(outcome):
        if isinstance(result, RecipeError):
            raise result
        results.append(result)
    return results


def on_first(action: Callable[[], T]) -> T:
    """Runs `action` on the first process alone, and gives its result or its error to all."""
    results: list[Any] = together(action if rank() == 0 else lambda: None)
    return results[0]


def leave() -> None:
    """Waits for the other processes, and ends the group.

    Gloo's threads outlive the group while a device mesh or DDP refers to it. One that frees a tensor just as Python
    exits aborts the process. The last barrier refers to the tensors that those threads still hold, so keeping it
    until the exit stops them from freeing any.
    """
    barrier = dist.barrier(async_op=True)
    barrier.wait()
    _last_barriers.append(barrier)
    dist.destroy_process_group()

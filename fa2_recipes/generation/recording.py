"""Records a decoding step as a CUDA graph. Launched one by one, its small kernels leave the GPU mostly idle."""

import warnings
from collections.abc import Callable

import torch

from fa2_recipes.system import hardware
from fa2_recipes.terminal import console


class Recorder:
    """The graphs that it makes share their memory, since only one runs at a time."""

    def __init__(self) -> None:
        self._first: torch.cuda.CUDAGraph | None = None

    def run_and_record(self, compute: Callable[[], None]) -> Callable[[], None] | None:
        """Does `compute`'s work once. Returns a function that does it again, or None if it cannot be recorded."""
        stream, graph = hardware.recording_stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                if _waits_for_the_host(compute):
                    console.say("generation", "the decoding steps are not replayed, as the model waits for the host")
                    return None
                # Other threads, such as NCCL's, may go on using the GPU.
                graph.capture_begin(self._first.pool() if self._first else None, capture_error_mode="thread_local")
                try:
                    compute()
                finally:
                    graph.capture_end()
        finally:
            torch.cuda.current_stream().wait_stream(stream)
        self._first = self._first or graph
        return graph.replay


def _waits_for_the_host(compute: Callable[[], None]) -> bool:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            compute()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return any("called a synchronizing" in str(warning.message) for warning in caught)

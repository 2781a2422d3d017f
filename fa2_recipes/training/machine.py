"""Tells the user what this machine cannot do, and makes the libraries do without it."""

import torch
from trl.kernels import chunked_logprob

from fa2_recipes.system import hardware
from fa2_recipes.terminal import console


def prepare() -> None:
    """Call it before a model is loaded."""
    hardware.check_gpu()
    if hardware.device().type == "cuda" and (obstacle := hardware.triton_obstacle()):
        console.warn(f"Triton is left out, which is slower, because {obstacle}. {hardware.COMPILER_FIX}")
        turn_off_triton()


def turn_off_triton() -> None:
    """TRL's output head and some of PyTorch's own operations take Triton wherever it is installed."""
    chunked_logprob._TRITON_AVAILABLE = False
    # PyTorch 2.11 has no such operations.
    if native := getattr(torch.backends, "python_native", None):
        native.triton.enabled = False

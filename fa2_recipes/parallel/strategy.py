"""What a strategy does for a run, in the order in which it is asked: load, wrap, backward, clip, save, restore."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import torch
from accelerate import Accelerator
from safetensors.torch import load_file
from torch import Tensor, nn

from fa2_recipes import hardware, processes
from fa2_recipes.parallel import sharding

WEIGHTS, OPTIMIZER = "trainable.safetensors", "optimizer.pt"
Rename = Callable[[dict[str, Tensor], nn.Module], dict[str, Tensor]]
"""Gives the weights of an older checkpoint the names that they have in the model now."""


class Strategy:
    """The defaults suit a process that holds the whole model. Every process must make the same calls."""

    name: ClassVar[str]
    shards_weights: ClassVar[bool] = False
    """Whether a process holds only a part of each weight, except while a layer runs."""
    shards_state: ClassVar[bool] = False
    """Whether it holds only a part of the gradients and of the optimizer's state."""
    owns_gradients: ClassVar[bool] = False
    """Whether hooks of its own take each gradient from autograd, and keep the fp32 weights apart from the modules."""
    places_model: ClassVar[bool] = False
    """Whether `wrap` moves the model to the device, so that the Trainer must not."""

    def check(self, dtype: torch.dtype | None = None) -> None:
        """Raises `InputError` if the strategy cannot run on this machine, or in `dtype`."""

    def load_device(self, quantize: bool) -> torch.device:
        """Where the weights are read to."""
        return hardware.device()

    @contextmanager
    def loading(self, skeleton: nn.Module) -> Iterator[None]:
        """Wraps reading the weights and attaching the adapter. `skeleton` is the base model without weights."""
        yield

    def wrap(self, model: nn.Module, accelerator: Accelerator, dtype: torch.dtype) -> None:
        """Prepares `model` in place, before its first forward pass."""

    def wrap_optimizer(
        self, model: nn.Module, accelerator: Accelerator, create: Callable[[], Any], dtype: torch.dtype, max_norm: float
    ) -> tuple[nn.Module, torch.optim.Optimizer] | None:
        """The module to call and the optimizer to step, or None to leave both to the Trainer."""
        return None

    @contextmanager
    def micro_batch(self, model: nn.Module, accelerator: Accelerator, is_last: bool) -> Iterator[None]:
        """Wraps the forward and the backward pass of one micro-batch. `is_last` marks the last of a step."""
        yield

    def backward(self, loss: Tensor, accelerator: Accelerator) -> None:
        """Adds the gradients of `loss`, averaged over the processes."""
        accelerator.backward(loss)

    def clip(self, weights: list[nn.Parameter], accelerator: Accelerator, max_norm: float) -> Tensor:
        """Clips the gradients to `max_norm`, and returns their norm before that."""
        return sharding.whole(accelerator.clip_grad_norm_(weights, max_norm))

    def whole(self, weight: nn.Parameter) -> Tensor:
        """The whole fp32 value of a trainable weight."""
        return sharding.whole(weight)

    def save(self, folder: Path, model: nn.Module, optimizer: Any) -> None:
        """Writes the optimizer's state into a checkpoint."""
        stored = optimizer.state_dict()
        stored["state"] = {
            index: {name: sharding.collected(value) for name, value in state.items()}
            for index, state in stored["state"].items()
        }
        if processes.rank() == 0:
            torch.save(stored, folder / OPTIMIZER)

    def restore(self, folder: Path, model: nn.Module, optimizer: Any, rename: Rename) -> None:
        """Reads the trainable weights and the optimizer's state from a checkpoint."""
        self.restore_weights(folder, model, rename)
        stored = torch.load(folder / OPTIMIZER, map_location="cpu")
        weights: dict[int, Tensor] = {}
        for group, ours in zip(stored["param_groups"], optimizer.param_groups, strict=True):
            if len(group["params"]) > len(ours["params"]):
                # Format 1 listed the towers of a multimodal model, which never got a gradient or a state.
                group["params"] = [index for index in group["params"] if index in stored["state"]]
            weights |= zip(group["params"], ours["params"], strict=True)
        for index, state in stored["state"].items():
            state |= {name: sharding.like(weights[index], v) for name, v in state.items() if torch.is_tensor(v)}
        optimizer.load_state_dict(stored)

    def restore_weights(self, folder: Path, model: nn.Module, rename: Rename) -> None:
        """Reads only the trainable weights."""
        values = rename(load_file(folder / WEIGHTS), model)
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                self.assign(weight, values[name])

    def assign(self, weight: nn.Parameter, values: Tensor) -> None:
        """Sets a trainable weight to whole fp32 `values`."""
        with torch.no_grad():
            weight.copy_(sharding.like(weight, values))

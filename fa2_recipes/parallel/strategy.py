"""What a strategy does for a run, in the order in which it is asked: load, wrap, backward, clip, save, restore."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, ClassVar

import torch
from accelerate import Accelerator
from safetensors.torch import save_file
from torch import Tensor, nn

from fa2_recipes.parallel import files, shard_loading, sharding
from fa2_recipes.system import hardware, processes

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

    def loading(self) -> AbstractContextManager[None]:
        """Wraps reading the weights, then attaching the adapter. Sharded weights are placeholders until `wrap`."""
        return shard_loading.in_shards() if self.shards_weights and processes.count() > 1 else nullcontext()

    def wrap(self, model: nn.Module, accelerator: Accelerator, dtype: torch.dtype) -> None:
        """Prepares `model` in place, before its first forward pass."""

    def wrap_optimizer(
        self, model: nn.Module, accelerator: Accelerator, create: Callable[[], Any], dtype: torch.dtype, max_norm: float
    ) -> tuple[nn.Module, torch.optim.Optimizer] | None:
        """The module to call and the optimizer to step, or None to leave both to the Trainer."""
        return None

    def micro_batch(self, model: nn.Module, accelerator: Accelerator, is_last: bool) -> AbstractContextManager[None]:
        """Wraps the forward and the backward pass of one micro-batch. `is_last` marks the last of a step."""
        return nullcontext()

    def generating(self, model: nn.Module) -> AbstractContextManager[None]:
        """Wraps `model.generate`, which does not pass through the forward hooks of a PEFT model itself."""
        return nullcontext()

    def backward(self, loss: Tensor, accelerator: Accelerator) -> None:
        """Adds the gradients of `loss`, averaged over the processes. `loss` may be on the host."""
        # Only a loss scaler needs it on the GPU. The way there and back would leave the GPU idle.
        accelerator.backward(loss if accelerator.scaler is None else loss.to(accelerator.device))

    def clip(self, weights: list[nn.Parameter], accelerator: Accelerator, max_norm: float) -> Tensor:
        """Clips the gradients to `max_norm`, and returns their norm before that."""
        return sharding.whole(accelerator.clip_grad_norm_(weights, max_norm))

    def whole(self, weight: Tensor) -> Tensor:
        """The whole value of one of the model's tensors. If it trains, that is fp32."""
        return sharding.whole(weight)

    def collect(self, weights: dict[str, Any]) -> dict[str, Tensor]:
        """The whole `weights` in the first process's host memory. The others get an empty dict."""
        hardware.trim_heap()
        gathered = ((name, self.whole(weight)) for name, weight in weights.items())
        return {name: values.detach().cpu() for name, values in gathered if processes.rank() == 0}

    def save(self, folder: Path, model: nn.Module, optimizer: Any) -> None:
        """Writes the trainable weights, by their modules' names, and the optimizer's state into a checkpoint."""
        weights = self.collect({name: weight for name, weight in model.named_parameters() if weight.requires_grad})
        if processes.rank() == 0:
            save_file(weights, folder / files.WEIGHTS)
            torch.save(optimizer.state_dict(), folder / files.OPTIMIZER)

    def restore(self, folder: Path, model: nn.Module, optimizer: Any, rename: Rename) -> None:
        """Reads the trainable weights and the optimizer's state from a checkpoint."""
        self.restore_weights(folder, model, rename)
        stored = torch.load(folder / files.OPTIMIZER, map_location="cpu")
        weights: dict[int, Tensor] = {}
        for group, ours in zip(stored["param_groups"], optimizer.param_groups, strict=True):
            if len(group["params"]) > len(ours["params"]):
                # Format 1 listed the towers of a multimodal model, which never got a gradient or a state.
                group["params"] = [index for index in group["params"] if index in stored["state"]]
            weights |= zip(group["params"], ours["params"], strict=True)
        self.restore_state(folder, stored["state"], weights)
        optimizer.load_state_dict(stored)

    def restore_state(self, folder: Path, states: dict[int, dict[str, Any]], weights: dict[int, Any]) -> None:
        """Replaces the stored `states` of the optimizer, in place, by this process's part of them."""

    def restore_weights(self, folder: Path, model: nn.Module, rename: Rename) -> None:
        """Reads only the trainable weights."""
        values = rename(files.read_weights(folder), model)
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                self.assign(weight, values[name])

    def assign(self, weight: nn.Parameter, values: Tensor) -> None:
        """Sets a trainable weight to whole fp32 `values`."""
        with torch.no_grad():
            weight.copy_(sharding.like(weight, values))

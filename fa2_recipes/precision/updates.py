"""The tensors that an optimizer really updates, and how many of their values an update changes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from fa2_recipes import processes

_SAMPLE = 4096


@dataclass
class Trained:
    """This process's part of one trainable weight."""

    name: str
    weight: torch.Tensor
    optimizer: Any

    def value(self) -> torch.Tensor:
        return _local(self.weight)

    def gradient(self) -> torch.Tensor | None:
        return None if self.weight.grad is None else _local(self.weight.grad)

    def optimizer_state(self) -> list[torch.Tensor]:
        return [state for state in self.optimizer.state.get(self.weight, {}).values() if torch.is_tensor(state)]


def trained_tensors(model: nn.Module, optimizer: Any) -> list[Trained]:
    return [Trained(name, weight, optimizer) for name, weight in model.named_parameters() if weight.requires_grad]


class Sample:
    """Evenly spread values of each trained tensor, taken before an update. All processes take it together."""

    def __init__(self, trained: list[Trained]) -> None:
        self._tensors = []
        for tensor in trained:
            value, gradient = _spread(tensor.value()), tensor.gradient()
            moving = torch.zeros_like(value, dtype=torch.bool) if gradient is None else _spread(gradient) != 0
            has_gradient = moving.any() if gradient is None else gradient.any()
            self._tensors.append((tensor, value.clone(), moving, has_gradient))

    def tensors_with_gradient(self) -> int:
        flags = torch.stack([has_gradient for *_, has_gradient in self._tensors])
        return int(processes.add(flags.long()).count_nonzero())

    def changed(self) -> tuple[int, int]:
        """Of the sampled values that had a gradient: how many have changed since, and how many there are."""
        now = torch.cat([_spread(tensor.value()) for tensor, *_ in self._tensors])
        before = torch.cat([value for _, value, _, _ in self._tensors])
        moving = torch.cat([moving for _, _, moving, _ in self._tensors])
        changed, total = processes.add(torch.stack([(moving & (now != before)).sum(), moving.sum()])).tolist()
        return changed, total


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def _spread(tensor: torch.Tensor) -> torch.Tensor:
    # An odd stride, so that the sample is not one column of a matrix.
    return tensor.flatten()[:: tensor.numel() // _SAMPLE | 1]

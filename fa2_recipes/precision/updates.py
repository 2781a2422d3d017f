"""The tensors that an optimizer really updates, and how many of their values an update changes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fa2_recipes.system import processes

_SAMPLE = 4096


@dataclass
class Trained:
    """This process's part of one trainable weight."""

    name: str
    weight: torch.Tensor
    optimizer: Any

    def value(self) -> torch.Tensor:
        return processes.local(self.weight)

    def gradient(self) -> torch.Tensor | None:
        return None if self.weight.grad is None else processes.local(self.weight.grad)

    def gradient_dtype(self) -> torch.dtype | None:
        return None if self.weight.grad is None else self.weight.grad.dtype

    def optimizer_state(self) -> list[torch.Tensor]:
        return [state for state in self.optimizer.state.get(self.weight, {}).values() if torch.is_tensor(state)]


class _ZeroPartition(Trained):
    """DeepSpeed updates flat fp32 partitions. The modules' own parameters are only copies for the arithmetic."""

    def gradient(self) -> torch.Tensor | None:
        # DeepSpeed frees the gradients inside its step. Adam's first moment is zero where they all were.
        return self.optimizer.state.get(self.weight, {}).get("exp_avg")

    def gradient_dtype(self) -> torch.dtype | None:
        return self.optimizer.gradient_accumulation_dtype


def trained_tensors(model: nn.Module, optimizer: Any) -> list[Trained]:
    inner = optimizer
    while inner is not None:
        for name in ("single_partition_of_fp32_groups", "fp32_partitioned_groups_flat"):
            if partitions := vars(inner).get(name):
                return [_ZeroPartition(f"ZeRO partition {i}", part, inner) for i, part in enumerate(partitions)]
        inner = vars(inner).get("optimizer")
    return [Trained(name, weight, optimizer) for name, weight in model.named_parameters() if weight.requires_grad]


@dataclass
class Update:
    tensors_with_gradient: int
    with_gradient: int
    """The sampled values that had a gradient."""
    changed: int
    """Those of them that the update changed."""


class Sample:
    """Evenly spread values of each trained tensor, taken before a step."""

    def __init__(self, trained: list[Trained]) -> None:
        self._trained = trained
        self._before = self._values()

    def update(self) -> Update:
        """After the optimizer's step, and before the gradients are cleared. Every process must ask."""
        changed = self._values() != self._before
        moving, flags = [], []
        for tensor in self._trained:
            gradient = tensor.gradient()
            gradient = tensor.value().new_zeros(1).expand(tensor.value().numel()) if gradient is None else gradient
            moving.append(_spread(gradient) != 0)
            flags.append(gradient.any())
        had_gradient = torch.cat(moving)
        counts = processes.add(torch.stack([had_gradient.sum(), (had_gradient & changed).sum()]))
        return Update(int(processes.add(torch.stack(flags).long()).count_nonzero()), *counts.tolist())

    def changed(self) -> str | None:
        """The name of a tensor whose values are no longer those of the sample."""
        if torch.equal(self._values(), self._before):
            return None
        now = [_spread(tensor.value()) for tensor in self._trained]
        both = zip(self._trained, now, self._before.split([len(values) for values in now]), strict=True)
        # A NaN equals nothing, and is for the guards to report.
        return next((tensor.name for tensor, new, old in both if not new.allclose(old, 0, 0, equal_nan=True)), None)

    def _values(self) -> torch.Tensor:
        return torch.cat([_spread(tensor.value()) for tensor in self._trained])


def _spread(tensor: torch.Tensor) -> torch.Tensor:
    # An odd stride, so that the sample is not one column of a matrix.
    return tensor.flatten()[:: tensor.numel() // _SAMPLE | 1]

"""What the blocks share while they compute one micro-batch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fa2_recipes.attention.delta import Scan
from fa2_recipes.batching.packing import ModelInput
from fa2_recipes.fused.attending import Kernels
from fa2_recipes.fused.offload import Offloader
from fa2_recipes.fused.projection import Wide
from fa2_recipes.fused.tape import Taping


@dataclass
class Context:
    packed: ModelInput
    dtype: torch.dtype
    spare: int
    """The number of columns that activations carry for LoRA."""
    adapted: bool
    """False leaves the adapter out."""
    seed: int | None
    """Of the dropout masks. None turns dropout off."""
    recomputed: int
    """The first so many layers keep only their input for the backward pass."""
    offloader: Offloader | None
    tiles: int
    """The MLP takes the tokens in so many parts, and attention its heads. Above 1, every layer is recomputed."""
    kernels: Callable[..., Kernels]
    """Attention's kernels for an `AttentionBlock`'s `needs`."""
    scan: Scan
    """That of the delta nets."""
    taping: Taping | None = None
    """Is given while the pass is recorded, and not run."""
    forward_only: dict[Any, Any] = field(default_factory=dict)
    """What one block leaves for a later one. It is cleared after the forward pass."""
    _grad: Wide | None = None

    def wide(self, like: Tensor, tokens: int, width: int) -> Wide:
        return Wide.empty(like, tokens, width, self.spare if self.adapted else 0, self.dtype)

    def new_grad(self, x: Tensor) -> Tensor:
        """Room for the gradient of the matrix `x`, with the spare columns that the block before will want."""
        if x.dtype != self.dtype:
            return torch.empty_like(x)
        self._grad = self.wide(x, *x.shape)
        return self._grad.values

    def widened(self, dy: Tensor) -> Wide:
        """`dy` with spare columns. It is copied only if stock code has made it, and not `new_grad`."""
        wide, self._grad = self._grad, None
        if wide is None or not dy.is_set_to(wide.values):
            wide = self.wide(dy, *dy.shape)
            wide.values.copy_(dy)
        return wide

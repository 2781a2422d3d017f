"""Computes LoRA layers that no block covers by the blocks' product, for passes without a gradient.

PEFT adds LoRA's term to an output that is rounded already. In half precision most of a young adapter is lost there.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from fa2_recipes.fused import buffers
from fa2_recipes.fused.block import Forwards
from fa2_recipes.fused.dora import DoraProjection
from fa2_recipes.fused.linear import Linear, uncovered
from fa2_recipes.fused.projection import ALIGNMENT, Memo, Projection, Wide
from fa2_recipes.system import hardware


def forwards(model: nn.Module, dtype: torch.dtype) -> Forwards:
    """For each LoRA layer of `model`. They take turns in one buffer."""
    layers = (Linear(module) for module in model.modules() if isinstance(module, LoraLayer))
    projections = [
        (Projection if one.magnitude is None else DoraProjection)(
            [one], -(-one.rank // ALIGNMENT) * ALIGNMENT, dtype, 0
        )
        for one in layers
        if one.rank and not any(uncovered([one]))
    ]
    # The buffer is made at the first call. Where blocks cover every layer, there is none.
    loaders = cache(lambda: buffers.loaders([[one] for one in projections], dtype, hardware.device()))
    return {one.members[0].module: partial(_forward, one, loaders, at) for at, one in enumerate(projections)}


def _forward(projection: Projection, loaders: Callable[[], list[buffers.Loader]], at: int, x: Tensor) -> Tensor:
    (layer,), rows, memo = projection.members, x.flatten(0, -2), Memo(masks=None)
    if layer.module.disable_adapters:
        return layer.base(x)
    with torch.autocast(x.device.type, enabled=False):
        loaders()[at].load(refresh=True)
        wide = Wide.empty(rows, len(rows), projection.inputs, projection.spare, projection.dtype)
        wide.values.copy_(rows)
        projection.lower(wide, memo)
        return projection.forward(wide, memo).view(*x.shape[:-1], projection.outputs)

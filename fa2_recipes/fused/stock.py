"""A part of a layer that no block covers. It runs as it is, but is recomputed when its layer is."""

from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fa2_recipes.fused import sizes
from fa2_recipes.fused.block import Forwards, unchanged
from fa2_recipes.fused.context import Context
from fa2_recipes.models.families.description import Attention, Part


class StockPart:
    def __init__(self, layer: Any, index: int, part: Part, config: Any) -> None:
        self._index, self._config = index, config
        self._module = layer.get_submodule(part.module)
        self._norm = layer.get_submodule(part.norm_before) if part.norm_before else None
        self._estimate = sizes.stock_attention if isinstance(part, Attention) else sizes.stock_mlp

    def forwards(self, context: Context) -> Forwards:
        if self._index >= context.recomputed:
            return {}
        module, norm = self._module.forward, self._norm.forward if self._norm else unchanged

        def forward(hidden_states: Tensor, **kwargs: Any) -> Any:
            return checkpoint(lambda x: module(norm(x), **kwargs), hidden_states, use_reentrant=False)

        return {self._module: forward} | ({self._norm: unchanged} if self._norm else {})

    def sizes(self, units: sizes.Units) -> sizes.Sizes:
        return self._estimate(self._config, self._module.modules(), units)

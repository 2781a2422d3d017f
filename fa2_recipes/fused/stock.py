"""A part of a layer that no block covers. It runs as it is, but is recomputed when its layer is."""

from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from fa2_recipes.fused import sizes
from fa2_recipes.fused.block import Forwards, unchanged
from fa2_recipes.fused.context import Context
from fa2_recipes.inspection.architecture import replaced_forwards
from fa2_recipes.models.families.description import Attention, DeltaNet, Part

_ESTIMATES: dict[type, Any] = {Attention: sizes.stock_attention, DeltaNet: sizes.stock_delta_net}


class StockPart:
    def __init__(self, layer: Any, index: int, part: Part, config: Any) -> None:
        self._index, self._config = index, config
        self._module = layer.get_submodule(part.module)
        self._norm = layer.get_submodule(part.norm_before) if part.norm_before else None
        self._estimate = _ESTIMATES.get(type(part), sizes.stock_mlp)

    def forwards(self, context: Context) -> Forwards:
        return recomputed(self._module, self._norm, {}) if self._index < context.recomputed else {}

    def sizes(self, units: sizes.Units) -> sizes.Sizes:
        return self._estimate(self._config, self._module.modules(), units)


def recomputed(module: nn.Module, norm: nn.Module | None, forwards: Forwards, offload: bool = False) -> Forwards:
    """Makes `module(norm(x))` keep only `x` for the backward pass. Both times it runs with `forwards`.

    With `offload`, `x` waits in the host's memory.
    """
    inner = {one: one.forward for one in (module, norm) if one} | forwards

    def run(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        with replaced_forwards(inner):
            return inner[module](inner[norm](x) if norm else x, *args, **kwargs)

    def forward(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        with save_on_cpu(pin_memory=True) if offload and hidden_states.is_cuda else nullcontext():
            return checkpoint(partial(run, **kwargs), hidden_states, *args, use_reentrant=False)

    return {module: forward} | ({norm: unchanged} if norm else {})

"""Keeps DoRA's norms in fp32.

DoRA scales each output by its trained magnitude over the norm of its weights. PEFT rounds the first magnitude to
the base's dtype, and the norm too in some passes. In bf16 either is off by up to 0.4%, more than a short run learns.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.lora.dora import DoraEmbeddingLayer, DoraLinearLayer
from torch import Tensor, nn

from fa2_recipes.models import four_bit_values
from fa2_recipes.parallel.shard_loading import gathered


def keep_exact(model: nn.Module, *, is_new: bool) -> None:
    """Makes PEFT's layers compute their norms in fp32, as the fused blocks do. Every process must call it.

    With `is_new`, the magnitudes are also set to the base's norms, so that the untrained adapter changes nothing.
    """
    for base, dora in _layers(model):
        dora.get_weight_norm = partial(_adapted_norm, dora.fan_in_fan_out)
        if is_new:
            with gathered(base):
                state, weight = getattr(base.weight, "quant_state", None), base.weight.data
                weight = four_bit_values.values(weight, state, state.dtype) if state else weight
                dora.weight.data = _norm((weight.T if dora.fan_in_fan_out else weight).float())


def _layers(model: nn.Module) -> Iterator[tuple[Any, Any]]:
    """Each adapted linear layer or embedding, with its DoRA layer."""
    for module in model.modules():
        if isinstance(module, LoraLayer) and module.lora_magnitude_vector:
            for dora in module.lora_magnitude_vector.values():
                if type(dora) in (DoraLinearLayer, DoraEmbeddingLayer):
                    yield module.get_base_layer(), dora


def _adapted_norm(is_transposed: bool, weight: Tensor, lora_weight: Tensor, scaling: float, **_: Any) -> Tensor:
    return _norm((weight.T if is_transposed else weight) + scaling * lora_weight)


def _norm(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1, dtype=torch.promote_types(rows.dtype, torch.float32))

"""Qwen3.5 and Qwen3-Next, in which three layers of four have a gated delta net in place of attention."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fa2_recipes.models.families.description import Attention, DeltaNet, Experts, Family
from fa2_recipes.models.families.qwen import QWEN_VISION


def _regrouped(module: Any, qkvz: Tensor, ba: Tensor) -> tuple[Tensor, ...]:
    """Qwen3-Next's projections give their outputs one key head after another."""
    query, key, value, z, b, a = (part.flatten(2) for part in module.fix_query_key_value_ordering(qkvz, ba))
    return torch.cat([query, key, value], dim=2), b, a, z


_QWEN_3_5 = Family(
    model_types=("qwen3_5_text",),
    attention=Attention(norms=("q_norm", "k_norm", None), gates_output=True),
    delta_net=DeltaNet(),
    norm_offset=1.0,
)
_QWEN_3_5_MOE = replace(_QWEN_3_5, model_types=("qwen3_5_moe_text",), experts=Experts())
_QWEN_3_NEXT = replace(
    _QWEN_3_5_MOE,
    model_types=("qwen3_next",),
    delta_net=DeltaNet(inputs=("in_proj_qkvz", "in_proj_ba"), regroup=_regrouped),
)

FAMILIES = [_QWEN_3_5, _QWEN_3_5_MOE, _QWEN_3_NEXT]

VISION = [replace(QWEN_VISION, model_types=("qwen3_5", "qwen3_5_moe"))]

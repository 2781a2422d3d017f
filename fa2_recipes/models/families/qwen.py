"""Qwen2, Qwen2.5 and Qwen3."""

from fa2_recipes.models.families.description import Attention, Family, layer_window

_NORMS = ("q_norm", "k_norm", None)

FAMILIES = [
    Family(model_types=("qwen2",), attention=Attention(window=layer_window)),
    Family(model_types=("qwen3", "qwen3_moe"), attention=Attention(window=layer_window, norms=_NORMS)),
    Family(model_types=("qwen3_vl_text",), attention=Attention(norms=_NORMS)),
]

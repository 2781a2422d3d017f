"""Qwen2, Qwen2.5, Qwen3 and Qwen3-MoE."""

from fa2_recipes.models.families.description import Attention, Experts, Family, layer_window

_NORMS = ("q_norm", "k_norm", None)

FAMILIES = [
    Family(model_types=("qwen2",), attention=Attention(window=layer_window)),
    Family(
        model_types=("qwen3", "qwen3_moe"), attention=Attention(window=layer_window, norms=_NORMS), experts=Experts()
    ),
    Family(model_types=("qwen3_vl_text",), attention=Attention(norms=_NORMS)),
]

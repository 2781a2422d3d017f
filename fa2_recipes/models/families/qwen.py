"""Qwen2, Qwen2.5, Qwen3 and Qwen3-MoE, and Qwen2.5-VL and Qwen3-VL."""

from dataclasses import replace

from fa2_recipes.models.families.description import Attention, Experts, Family, Vision, layer_window

_NORMS = ("q_norm", "k_norm", None)

FAMILIES = [
    Family(model_types=("qwen2", "qwen2_5_vl_text"), attention=Attention(window=layer_window)),
    Family(
        model_types=("qwen3", "qwen3_moe"), attention=Attention(window=layer_window, norms=_NORMS), experts=Experts()
    ),
    Family(model_types=("qwen3_vl_text",), attention=Attention(norms=_NORMS)),
]

QWEN_VISION = Vision(
    model_types=("qwen2_5_vl",),
    modules=("visual",),
    merge_size=lambda config: config.vision_config.spatial_merge_size,
    batches="any sizes",
    patches_per_token=lambda config: config.vision_config.spatial_merge_size**2,
    is_qwen_tower=True,
)

VISION = [
    QWEN_VISION,
    replace(
        QWEN_VISION,
        model_types=("qwen3_vl", "qwen3_vl_moe"),
        deep_layers=lambda config: len(config.vision_config.deepstack_visual_indexes),
    ),
]

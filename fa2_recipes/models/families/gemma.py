"""Gemma 2, 3 and 4, which have a norm on both sides of each part."""

from dataclasses import replace
from functools import partial
from typing import Any

from fa2_recipes.models.families.description import Attention, Experts, Family, LayerInput, Mlp, Vision, layer_window

_ATTENTION = Attention(norm_after="post_attention_layernorm", window=layer_window)

_GEMMA_2 = Family(
    model_types=("gemma2",),
    attention=replace(_ATTENTION, softcap=lambda module: module.attn_logit_softcapping),
    mlp=Mlp(norm_before="pre_feedforward_layernorm", norm_after="post_feedforward_layernorm"),
    norm_offset=1.0,
    activation=lambda config: config.hidden_activation,
    logit_softcap=lambda config: config.final_logit_softcapping,
    overflows_fp16=True,
)
_GEMMA_3 = replace(
    _GEMMA_2, model_types=("gemma3_text",), attention=replace(_ATTENTION, norms=("q_norm", "k_norm", None))
)
_GEMMA_4 = replace(
    _GEMMA_2,
    model_types=("gemma4_text", "gemma4_unified_text"),
    attention=replace(
        _ATTENTION,
        norms=("q_norm", "k_norm", "v_norm"),
        stores_keys=lambda module: module.layer_type if module.store_full_length_kv else None,
        reuses_keys=lambda module: module.layer_type if module.is_kv_shared_layer else None,
        values_from_keys=lambda module: module.use_alternative_attention,
    ),
    layer_input=LayerInput(
        inputs=("per_layer_input_gate",),
        activation="act_fn",
        output="per_layer_projection",
        norm_after="post_per_layer_input_norm",
    ),
    norm_offset=0.0,
    experts=Experts(
        module="experts",
        stacks="experts",
        norm_before="pre_feedforward_layernorm_2",
        other_norms=("router.norm", "post_feedforward_layernorm_2", "post_feedforward_layernorm"),
        beside=replace(_GEMMA_2.mlp, norm_after="post_feedforward_layernorm_1", adds_residual=False),
    ),
)

FAMILIES = [_GEMMA_2, _GEMMA_3, _GEMMA_4]


_ALL_LAYERS = ("full_attention", "sliding_attention")


def _if_asked(layer_types: tuple[str, ...], config: Any) -> tuple[str, ...]:
    """The small sizes of Gemma 4 read an image causally."""
    return layer_types if config.text_config.use_bidirectional_attention == "vision" else ()


VISION = [
    Vision(
        model_types=("gemma3",),
        both_ways=lambda _: _ALL_LAYERS,
        joins_features=True,
        bare_matrix=("mm_input_projection_weight", "mm_soft_emb_norm"),
        patches_per_token=lambda config: (
            (config.vision_config.image_size // config.vision_config.patch_size) ** 2 // config.mm_tokens_per_image
        ),
    ),
    Vision(
        model_types=("gemma4",),
        modules=("vision_tower", "embed_vision"),
        both_ways=partial(_if_asked, ("sliding_attention",)),
        patches_per_token=lambda config: config.vision_config.pooling_kernel_size**2,
    ),
    Vision(model_types=("gemma4_unified",), modules=("embed_vision",), both_ways=partial(_if_asked, _ALL_LAYERS)),
]

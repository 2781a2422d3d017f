"""GLM-4."""

from fa2_recipes.models.families.description import Attention, Family, Mlp

FAMILIES = [
    Family(
        model_types=("glm4",),
        attention=Attention(norm_after="post_self_attn_layernorm", rotary_pairs="neighbours"),
        mlp=Mlp(inputs=("gate_up_proj",), norm_after="post_mlp_layernorm"),
    )
]

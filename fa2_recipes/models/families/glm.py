"""GLM-4, and the mixtures of experts of GLM-4.5."""

from fa2_recipes.models.families.description import Attention, Experts, Family, Mlp

FAMILIES = [
    Family(
        model_types=("glm4",),
        attention=Attention(norm_after="post_self_attn_layernorm", rotary_pairs="neighbours"),
        mlp=Mlp(inputs=("gate_up_proj",), norm_after="post_mlp_layernorm"),
        overflows_fp16=True,
    ),
    Family(model_types=("glm4_moe",), attention=Attention(norms=("q_norm", "k_norm", None)), experts=Experts()),
]

"""OLMo 3, which has its norms after each part."""

from fa2_recipes.models.families.description import Attention, Family, Mlp, layer_window

FAMILIES = [
    Family(
        model_types=("olmo3",),
        attention=Attention(
            norm_before=None,
            norm_after="post_attention_layernorm",
            norms=("q_norm", "k_norm", None),
            norms_over="all heads",
            window=layer_window,
        ),
        mlp=Mlp(norm_before=None, norm_after="post_feedforward_layernorm"),
    )
]

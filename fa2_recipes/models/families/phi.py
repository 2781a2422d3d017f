"""Phi-3 and Phi-4, whose projections are stored merged."""

from fa2_recipes.models.families.description import Attention, Family, Mlp, model_window

FAMILIES = [
    Family(
        model_types=("phi3",),
        attention=Attention(inputs=("qkv_proj",), dropout_after="resid_attn_dropout", window=model_window),
        mlp=Mlp(inputs=("gate_up_proj",), dropout_after="resid_mlp_dropout"),
    )
]

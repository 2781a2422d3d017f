"""Granite, which scales each part's result and the logits."""

from fa2_recipes.models.families.description import Attention, Family, Mlp

FAMILIES = [
    Family(
        model_types=("granite",),
        attention=Attention(adds_residual=False),
        mlp=Mlp(adds_residual=False),
        logit_scale=lambda config: 1 / config.logits_scaling,
    )
]

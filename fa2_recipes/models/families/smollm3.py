"""SmolLM3, in which some layers have no rotary embedding."""

from fa2_recipes.models.families.description import Attention, Family, layer_window

FAMILIES = [
    Family(model_types=("smollm3",), attention=Attention(rotates=lambda module: module.use_rope, window=layer_window))
]

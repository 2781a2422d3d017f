"""gpt-oss."""

from fa2_recipes.models.families.description import Attention, Experts, Family, layer_window

FAMILIES = [
    Family(
        model_types=("gpt_oss",),
        attention=Attention(window=layer_window, sinks="sinks", rotary_copies=1),
        experts=Experts(clamp=lambda stacks: (stacks.limit, stacks.alpha)),
    )
]

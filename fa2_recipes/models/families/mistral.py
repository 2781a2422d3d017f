"""Mistral, Mixtral and Ministral. Mistral 3 is a wrapper around one of these."""

from typing import Any

from torch import Tensor

from fa2_recipes.models.families.description import Attention, Experts, Family, Vision, layer_window, model_window


def _long_context_scale(module: Any, positions: Tensor) -> Tensor:
    """Ministral 3 sharpens its attention with each multiple of the length that it was first trained on."""
    rope = module.config.rope_parameters
    return 1 + rope["llama_4_scaling_beta"] * (positions // rope["original_max_position_embeddings"]).log1p()


FAMILIES = [
    Family(model_types=("mistral", "mixtral"), attention=Attention(window=model_window), experts=Experts()),
    Family(model_types=("ministral",), attention=Attention(window=layer_window)),
    Family(model_types=("ministral3",), attention=Attention(window=model_window, query_scale=_long_context_scale)),
]

# Its tower lays the images of a call end to end, under a mask that grows with the square of their patches.
VISION = [
    Vision(model_types=("mistral3",), batches="never", patches_per_token=lambda config: config.spatial_merge_size**2)
]

"""Llama, and the models that are stored as one, such as SmolLM2. LLaVA and SmolVLM are wrappers around one."""

from fa2_recipes.models.families.description import Family, Vision

FAMILIES = [Family(model_types=("llama",))]

VISION = [
    Vision(model_types=("llava",)),
    Vision(
        model_types=("idefics3", "smolvlm"),
        modules=("vision_model", "connector"),
        patches_per_token=lambda config: config.scale_factor**2,
    ),
]

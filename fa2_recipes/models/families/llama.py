"""Llama, and the models that are stored as one, such as SmolLM2."""

from fa2_recipes.models.families.description import Family

FAMILIES = [Family(model_types=("llama",))]

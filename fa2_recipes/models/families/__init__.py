"""The families of models whose layers can be fused. Each file beside this one describes some, in its `FAMILIES`.

The multimodal models around them are described in a file's `VISION`.
"""

import functools
import importlib
import pkgutil
from typing import Any

from fa2_recipes.models.families.description import Family, Vision


def of(config: Any) -> Family | None:
    """The description of a model's text part, if there is one."""
    return by_model_type().get(config.get_text_config().model_type)


def vision_of(config: Any) -> Vision | None:
    """The description of how a multimodal model reads images, if there is one."""
    return _described("VISION").get(config.model_type)


def has_delta_nets(config: Any) -> bool:
    """Whether the model's layers of linear attention are described, so that rows can be packed for them."""
    family = of(config)
    return family is not None and family.delta_net is not None


def by_model_type() -> dict[str, Family]:
    return _described("FAMILIES")


@functools.cache
def _described(kind: str) -> dict[str, Any]:
    modules = (importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
    return {name: one for module in modules for one in getattr(module, kind, ()) for name in one.model_types}

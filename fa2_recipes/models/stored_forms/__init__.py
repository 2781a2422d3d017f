"""The low-precision forms of published checkpoints that are dequantized as they load. Each form is a module with:

- `NAME`, for messages;
- `parts(keys)`: for each weight stored in this form, the keys of its values and its scales;
- `dequantize(values, scales, settings, dtype)`, where `settings` is the config's `quantization_config`.
"""

from types import ModuleType
from typing import Any

from fa2_recipes.models.stored_forms import fp8_blocks, mxfp4

_BY_METHOD = {"fp8": fp8_blocks, "mxfp4": mxfp4}


def named_by(settings: dict[str, Any] | None) -> ModuleType | None:
    """The form that a `quantization_config` names. None for dense weights and for other quantizations."""
    return _BY_METHOD.get((settings or {}).get("quant_method", ""))


def settings_of(architecture: Any) -> dict[str, Any] | None:
    """The `quantization_config` of a model's config. A multimodal one may keep it with its text model."""
    configs = (architecture, architecture.get_text_config())
    return next(filter(None, (getattr(config, "quantization_config", None) for config in configs)), None)


def name_of(architecture: Any) -> str | None:
    """The `NAME` of the form that a model with this config is stored in."""
    form = named_by(settings_of(architecture))
    return form.NAME if form else None


def forget(architecture: Any) -> None:
    """Makes a model's config that of dense weights."""
    for config in (architecture, architecture.get_text_config()):
        for name in ("quantization_config", "_pre_quantization_dtype"):
            vars(config).pop(name, None)

"""Lets a transformers model run on packed rows, through transformers' own attention interface."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from fa2_recipes.architecture import largest
from fa2_recipes.attention.backends import Options, attend

# transformers takes any name that holds "flash" for one of its own kernels.
_NAME = "fa2_recipes_packed"
_PACKABLE_LAYERS = {"full_attention", "sliding_attention"}


def packing_obstacle(model: PreTrainedModel) -> str | None:
    """Why the rows of a packed micro-batch could reach each other in `model`, or None. Needs no weights."""
    config = model.config.get_text_config()
    other_layers = set(getattr(config, "layer_types", None) or ()) - _PACKABLE_LAYERS
    if other_layers or getattr(model, "_is_stateful", False):
        return f"it has {', '.join(sorted(other_layers)) or 'recurrent'} layers"
    # A model that does not support FlashAttention may keep anything in its mask, which packing replaces.
    if model.is_remote_code() or not (model.is_backend_compatible() and model._supports_flash_attn):
        return "it has attention code of its own"
    if not getattr(config, "is_causal", True):
        return "its attention is not causal"
    return None


@contextmanager
def packed_attention(model: PreTrainedModel) -> Iterator[None]:
    """Inside, the model needs `packed_layout` and `packed_backend` with each call. Outside, it is as it was."""
    AttentionInterface.register(_NAME, _forward)
    config = model.config.get_text_config()
    stock = config._attn_implementation
    config._attn_implementation = _NAME
    try:
        yield
    finally:
        config._attn_implementation = stock


@contextmanager
def without_misleading_warnings(*more: str) -> Iterator[None]:
    """Hides transformers' warnings about FlashAttention and fp32 weights. Under autocast those weights are right."""
    misleading = (
        "only supports torch.float16 and torch.bfloat16",
        "not initialized on GPU",
        "Casting fp32 inputs",
        *more,
    )

    def is_sound(record: logging.LogRecord) -> bool:
        return not any(text in record.getMessage() for text in misleading)

    loggers = [logging.getLogger(f"transformers.modeling_{name}") for name in ("utils", "flash_attention_utils")]
    for logger in loggers:
        logger.addFilter(is_sound)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_sound)


def _forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    # No mask function is registered under our name, so transformers builds no mask: the layout stands in for it.
    if "packed_layout" not in kwargs:
        raise NotImplementedError("its layers do not hand their arguments on to attention")
    if attention_mask is not None or kwargs.get("s_aux") is not None or kwargs.get("position_bias") is not None:
        raise NotImplementedError("its attention has a mask, a bias or sinks of its own")
    options = Options(kwargs.get("scaling"), _window(module, kwargs), kwargs.get("softcap"), kwargs.get("dropout", 0.0))
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return attend(kwargs["packed_backend"], query, key, value, kwargs["packed_layout"], options)[None], None


def _window(module: Any, kwargs: dict[str, Any]) -> int | None:
    """Most models hand their window to the kernel. Some have it only in their mask."""
    if "sliding_window" in kwargs or not (window := largest(module.config, "sliding_window")):
        return kwargs.get("sliding_window")
    if not (kinds := getattr(module.config, "layer_types", None)):
        raise NotImplementedError("it has a sliding window that it does not hand to attention")
    return window if kinds[module.layer_idx] == "sliding_attention" else None

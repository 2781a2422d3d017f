"""Lets a transformers model run on packed rows, through transformers' own attention interface."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from fa2_recipes.attention.backends import Options, attend
from fa2_recipes.inspection import internals
from fa2_recipes.inspection.architecture import largest

# transformers takes any name that holds "flash" for one of its own kernels.
_NAME = "fa2_recipes_packed"
_PACKABLE_LAYERS = {"full_attention", "sliding_attention"}


class _Unpackable(NotImplementedError):
    """The model's attention needs something that packing does not give it."""


def packing_obstacle(model: PreTrainedModel, packs_delta_nets: bool = False) -> str | None:
    """Why the rows of a packed micro-batch could reach each other in `model`, or None. Needs no weights."""
    config = model.config.get_text_config()
    other_layers = set(getattr(config, "layer_types", None) or ()) - _PACKABLE_LAYERS
    other_layers -= {"linear_attention"} if packs_delta_nets else set()
    if other_layers:
        return f"it has {', '.join(sorted(other_layers))} layers"
    # A model that does not support FlashAttention may keep anything in its mask, which packing replaces.
    # Those with delta nets use the attention interface without declaring it.
    uses_interface = packs_delta_nets or model.is_backend_compatible()
    if model.is_remote_code() or not (uses_interface and internals.supports(model, "flash_attn")):
        return "it has attention code of its own"
    if not all(getattr(owner, "is_causal", True) for owner in (config, *model.get_decoder().modules())):
        return "its attention is not causal"
    # The stock delta nets would warn of their slow scan.
    return _dry_run(model) if all(weight.is_meta for weight in model.parameters()) and not packs_delta_nets else None


class _Reached(Exception):
    """A dry run has come to an attention that can be packed."""


def _dry_run(model: PreTrainedModel) -> str | None:
    """Runs a model without weights up to its first attention, to see now what the self-check would refuse later."""
    ids = torch.zeros(1, 2, dtype=torch.long, device="meta")
    try:
        with torch.no_grad(), packed_attention(model):
            model.base_model(input_ids=ids, position_ids=ids, use_cache=False, packed_layout=None)
    except _Unpackable as error:
        return str(error)
    except (_Reached, RuntimeError, TypeError, ValueError):
        # Some code needs values, and cannot run here. The self-check decides for it.
        pass
    return None


def packed_attention(model: PreTrainedModel) -> AbstractContextManager[None]:
    """Inside, the model needs `packed_layout` and `packed_backend` with each call. Outside, it is as it was."""
    AttentionInterface.register(_NAME, _forward)
    return internals.using_attention(model.config.get_text_config(), _NAME)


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

    with ExitStack() as stack:
        for name in ("utils", "flash_attention_utils"):
            logger = logging.getLogger(f"transformers.modeling_{name}")
            logger.addFilter(is_sound)
            stack.callback(logger.removeFilter, is_sound)
        yield


def _forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    # No mask function is registered under our name, so transformers builds no mask: the layout stands in for it.
    if "packed_layout" not in kwargs:
        raise _Unpackable("its layers do not hand their arguments on to attention")
    if attention_mask is not None or kwargs.get("position_bias") is not None:
        raise _Unpackable("its attention has a mask or a bias of its own")
    scale, softcap, sinks = map(kwargs.get, ("scaling", "softcap", "s_aux"))
    options = Options(scale, _window(module, kwargs), softcap, kwargs.get("dropout", 0.0), sinks)
    if query.is_meta:
        raise _Reached
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return attend(kwargs["packed_backend"], query, key, value, kwargs["packed_layout"], options)[None], None


def _window(module: Any, kwargs: dict[str, Any]) -> int | None:
    """Most models hand their window to the kernel. Some have it only in their mask."""
    if "sliding_window" in kwargs or not (window := largest(module.config, "sliding_window")):
        return kwargs.get("sliding_window")
    if not (kinds := getattr(module.config, "layer_types", None)):
        raise _Unpackable("it has a sliding window that it does not hand to attention")
    return window if kinds[module.layer_idx] == "sliding_attention" else None

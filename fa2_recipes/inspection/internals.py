"""The private names of transformers' models that this package uses. Those of the trainers are in `training/`.

tests/test_internals.py checks that each still exists.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from fa2_recipes.inspection.architecture import overridden


def supports(model: Any, attention: str) -> bool:
    """Whether the model's text part declares that it can take `sdpa` or `flash_attn`."""
    decoder = model.get_decoder()
    declaring = decoder if hasattr(decoder, "_supports_sdpa") else model
    return declaring._supports_sdpa if attention == "sdpa" else declaring._supports_flash_attn


def attention_of(config: Any) -> str | None:
    return config._attn_implementation


def set_attention(config: Any, name: Any) -> None:
    """Sets it on the config alone, without the checks of `set_attn_implementation`."""
    config._attn_implementation = name


def using_attention(config: Any, name: str) -> AbstractContextManager[None]:
    return overridden((config, "_attn_implementation", name))


def from_config(model_class: Any, config: Any, **options: Any) -> Any:
    return model_class._from_config(config, **options)


def layer_class_names(model: Any) -> set[str]:
    """The classes of the modules that must not be split among devices: the decoder layers."""
    return set(model._no_split_modules or ())


def fp32_patterns(module: Any, dtype: torch.dtype) -> set[str]:
    """The names of the weights that a model wants in fp32 when the others are in `dtype`."""
    kinds = ("_keep_in_fp32_modules_strict", *(["_keep_in_fp32_modules"] if dtype == torch.float16 else []))
    return {name for kind in kinds for name in getattr(module, kind, None) or ()}


def keep_in_fp32(model: Any, prefixes: tuple[str, ...]) -> None:
    """Adds the weights whose names begin so to the model's `fp32_patterns` for fp16."""
    model._keep_in_fp32_modules = {*(model._keep_in_fp32_modules or ()), *prefixes}


def set_checkpointing(layer: Any, is_on: bool, function: Callable[..., Any]) -> None:
    layer.gradient_checkpointing, layer._gradient_checkpointing_func = is_on, function


def activate_experts(experts: Any, rows: torch.Tensor) -> torch.Tensor:
    """What a module of experts does between its two projections."""
    return experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)


def finish_experts(experts: Any, rows: torch.Tensor, expert_ids: torch.Tensor) -> torch.Tensor:
    """What it does after them."""
    return experts._apply_post_expert_norm(rows, expert_ids) if experts.has_post_expert_norm else rows


@contextmanager
def adding_deep_features(decoder: Any, places: torch.Tensor) -> Iterator[None]:
    """Inside, Qwen3-VL adds its further features at `places` of one row. Its own mask waits for the device."""
    decoder._deepstack_process = lambda hidden, _, values: hidden.index_add(1, places, values[None].to(hidden.dtype))
    try:
        yield
    finally:
        del decoder._deepstack_process


def has_autocast(model: Any) -> bool:
    """Whether accelerate has prepared the model, which wraps its forward pass in autocast."""
    return getattr(model, "_is_accelerate_prepared", False)

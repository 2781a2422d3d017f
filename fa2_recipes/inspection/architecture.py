"""Finds a model inside its wrappers and reads sizes off its config, whichever way its family spells them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from transformers import PreTrainedModel


def base_of(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside PEFT's and other wrappers."""
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))


@contextmanager
def overridden(*changes: tuple[Any, str, Any]) -> Iterator[None]:
    """Inside, each `(owner, name, value)` sets that attribute. Afterwards it has its earlier value."""
    with ExitStack() as stack:
        for owner, name, value in changes:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


@contextmanager
def replaced_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Inside, each of these modules computes the given function. Its class and its hooks stay as they are."""
    before = [(vars(module), vars(module).get("forward")) for module in forwards]
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for attributes, own in before:
            if own is None:
                del attributes["forward"]
            else:
                attributes["forward"] = own


def largest(config: Any, name: str) -> Any:
    """A setting, or the largest of its values where the layers differ. None if the model has no such setting."""
    layers = config.per_layer_config if config.is_heterogeneous else [config]
    values = [getattr(layer, name, None) for layer in layers]
    return max((max(value) if isinstance(value, list) else value for value in values if value), default=None)


def head_size(config: Any) -> int:
    return largest(config, "head_dim") or config.hidden_size // (largest(config, "num_attention_heads") or 1)


def rotary_threshold(config: Any) -> int | None:
    """The length past which LongRoPE or dynamic scaling changes the frequencies, for every row of a forward pass."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope.get("original_max_position_embeddings")
    return config.max_position_embeddings if rope.get("rope_type") == "dynamic" else None

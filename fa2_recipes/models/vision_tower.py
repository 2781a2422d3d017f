"""Builds a multimodal model's vision tower and projector, and reads their weights from its checkpoint.

A frozen tower stays outside the model, so no strategy shards it and nothing saves it. One with an adapter is attached.
"""

import copy
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PreTrainedModel

from fa2_recipes.errors import InputError
from fa2_recipes.inspection import internals
from fa2_recipes.models import families, shelf, stored_forms
from fa2_recipes.models.checkpoint import Checkpoint, renamer
from fa2_recipes.models.towers import WithoutTowers
from fa2_recipes.precision.policy import cast_frozen
from fa2_recipes.system import hardware


def names(model: PreTrainedModel) -> list[str]:
    """The attributes of the base model that read images. For a family without a description, all that were left out."""
    if vision := families.vision_of(model.config):
        return list(vision.modules)
    return [name.rpartition(".")[2] for name in model.towers] if isinstance(model, WithoutTowers) else []


def prefixes(model: PreTrainedModel) -> tuple[str, ...]:
    """How the names of their modules and weights begin."""
    return tuple(f"{model.base_model_prefix}.{name}." for name in names(model))


def is_attached(model: PreTrainedModel) -> bool:
    return any(getattr(model.base_model, name, None) is not None for name in names(model))


def modules(model: PreTrainedModel) -> set[nn.Module]:
    """Those of the attached tower and projector."""
    parts = (getattr(model.base_model, name, None) for name in names(model))
    return {module for part in parts if part is not None for module in part.modules()}


def trains(model: PreTrainedModel) -> bool:
    """Whether the tower's features can change: it has weights that train, or an adapter that can be switched."""
    return any(
        isinstance(module, BaseTunerLayer) or any(weight.requires_grad for weight in module.parameters(recurse=False))
        for module in modules(model)
    )


def blank(model: PreTrainedModel, dtype: torch.dtype = torch.float32) -> Any:
    """The stock model without its text part and without weights. Its buffers have their values."""
    config = copy.deepcopy(model.config)
    stored_forms.forget(config)
    # Each part takes transformers' usual attention.
    internals.set_attention(config, None)
    with hardware.same_random_state(), init_empty_weights(include_buffers=False):
        whole = internals.from_config(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)], config, dtype=dtype)
    kept = names(model)
    for name in [name for name, _ in whole.base_model.named_children() if name not in kept]:
        setattr(whole.base_model, name, None)
    return whole.requires_grad_(False).eval()


def read(model: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """A stock base model that holds only the frozen tower and projector of `model`. It has `get_image_features`."""
    whole, source = blank(model, dtype), model.source or (model.name_or_path, None, None)
    key = repr([shelf.place_of(*source[:2]), dtype])
    state = shelf.tower(partial(_weights, whole, prefixes(model), source, device), key, device)
    whole.load_state_dict(state, strict=False, assign=True)
    for name in names(model):
        getattr(whole.base_model, name).to(device)
    cast_frozen(whole.base_model, dtype)
    return whole.base_model


def _weights(whole: Any, starts: tuple[str, ...], source: Any, device: torch.device) -> dict[str, torch.Tensor]:
    """The weights of the blank model `whole` whose names begin with one of `starts`, from the checkpoint `source`."""
    checkpoint, rename = Checkpoint(*source), renamer(whole)
    keys = {rename(key): key for key in checkpoint.weight_keys()}
    state = {}
    for name, place in whole.state_dict().items():
        if name.startswith(starts):
            values = checkpoint.dense(keys[name], place.dtype, device) if name in keys else None
            if values is None or values.shape != place.shape:
                cause = f"{source[0]} cannot read images: it has no {name} of the shape {tuple(place.shape)}."
                raise InputError(cause, "Name a checkpoint that holds its vision tower.")
            state[name] = values.to(device, place.dtype)
    return state


def attach(model: PreTrainedModel) -> None:
    """Gives `model` its tower and projector, in the dtype of its embeddings, so that an adapter can sit on them."""
    if is_attached(model):
        return
    table: Any = model.get_input_embeddings().weight
    holder = blank(model).base_model if table.is_meta else read(model, table.dtype, table.device)
    for name in names(model):
        setattr(model.base_model, name, getattr(holder, name))


def is_among(model: PreTrainedModel, keys: Iterable[str]) -> bool:
    """Whether any of these names, as an adapter has them, lies in the tower or projector of a described family."""
    own = prefixes(model) if families.vision_of(model.config) else ()
    return any(key.removeprefix("base_model.model.").startswith(own) for key in keys)


def lora_targets(model: PreTrainedModel) -> tuple[list[str], list[str]]:
    """The full names of the linear layers of the tower and the projector, and of the projector's bare matrix."""
    vision = families.vision_of(model.config)
    if vision is None or not isinstance(model, WithoutTowers):
        cause = (
            f"--train_vision needs a vision tower of a family that is described, and this is {model.config.model_type}."
        )
        raise InputError(cause, "Leave it out.")
    found = blank(model).named_modules()
    # Not its subclasses: PyTorch's own attention reads the weight of its output layer directly.
    layers = [name for name, module in found if type(module) is nn.Linear and name.startswith(prefixes(model))]
    return layers, [prefixes(model)[-1] + vision.bare_matrix[0]] if vision.bare_matrix else []

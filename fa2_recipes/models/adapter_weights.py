"""Reads an adapter's tensors, finds the weight of the model that each belongs to, and copies them in.

Beside what it trains, an adapter's file may hold frozen weights of the base. PEFT adds the embedding tables if tokens
were added or if LoRA sits on them. Those replace the base's, stay frozen, and are saved with the adapter again.
"""

import os
import re
from collections import defaultdict
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model_state_dict, load_peft_weights
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils import ModulesToSaveWrapper
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
from torch import Tensor
from transformers import PreTrainedModel

from fa2_recipes.errors import InputError
from fa2_recipes.lookup import adapter_files
from fa2_recipes.models import adapter_names, vocabulary
from fa2_recipes.parallel.shard_loading import gathered
from fa2_recipes.stored import identity, records

PREFIX = "base_model.model."
_LANGUAGE_HEADS = (f"{PREFIX}lm_head.", f"{PREFIX}embed_out.")
_WRAPPERS = re.compile(r"\.(token_adapter|base_layer|original_module)(?=\.)")
_ADAPTER_NAME = re.compile(r"\.default(?=\.|$)")


def read(adapter: str, model: PreTrainedModel) -> dict[str, Tensor]:
    """A stored adapter's tensors, under the names of its base `model`. A reward model leaves `lm_head` out."""
    file = adapter_files.weights_file(adapter)
    adapter_files.shapes(file)  # Raises if the file is damaged.
    stored = adapter_names.renamed(load_peft_weights(str(file.parent), device="cpu"), model)
    stored |= _lost_tables(adapter, stored, model)
    has_head = model.get_output_embeddings() is not None
    return {key: value for key, value in stored.items() if has_head or not key.startswith(_LANGUAGE_HEADS)}


def token_rows(stored: dict[str, Tensor], model: PreTrainedModel) -> int | None:
    """The number of tokens that the adapter's model had, if its tensors show that."""
    sizes = []
    for name in vocabulary.tables(model):
        for key, value in stored.items():
            if base_name(key) in (f"{name}.weight", f"{name}.lora_B.weight"):
                sizes.append(len(value))
            elif base_name(key) == f"{name}.lora_embedding_A":
                sizes.append(value.size(-1))
    return max(sizes, default=None)


def base_name(key: str) -> str:
    """The name that a weight of an adapted model has in the base."""
    return _WRAPPERS.sub("", key.removeprefix(PREFIX))


def converted(stored: dict[str, Tensor], model: PeftModel) -> dict[str, Tensor]:
    """`stored`, with LoRA on single experts, as transformers 4 had them, joined into LoRA on their stacks."""
    lora: LoraConfig = model.peft_config["default"]
    return convert_peft_adapter_state_dict_for_transformers(model, lora, stored)


def places(model: PeftModel) -> dict[str, Tensor]:
    """Each key that an adapter's file may have, with the weight or buffer of `model` that it names."""
    live = _live(model)
    found = {PREFIX + base_name(name): weight for name, weight in live.items()} | live
    found |= {_ADAPTER_NAME.sub("", name): weight for name, weight in live.items()}
    return found | own_weights(model)


def own_weights(model: PeftModel) -> dict[str, Tensor]:
    """The weights that PEFT saves for the adapter of `model`, by their keys in the file."""
    return get_peft_model_state_dict(model, _live(model), save_embedding_layers=False)


def restore(model: PeftModel, stored: dict[str, Tensor]) -> None:
    """Copies an adapter's tensors into `model`. Rows and modules that it lacks get the values that they start with."""
    # PEFT keeps `modules_to_save` in the base's dtype, which would round the stored values.
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    stored = converted(adapter_names.split_towers(stored, model)[0], model)
    targets, keys_of = places(model), defaultdict[Tensor, list[str]](list)
    for key in stored:
        keys_of[targets[key]].append(key)
    owners = {weight: module for module in model.modules() for weight in module.parameters(recurse=False)}
    rows = {layer.trainable_tokens_delta["default"] for layer in _token_layers(model)}
    for weight, (key, *others) in keys_of.items():
        _check(weight, key, others, stored)
        if weight not in rows:
            with gathered(*[owners[weight]] if weight in owners else []):
                weight.data.copy_(vocabulary.with_mean_rows(stored[key], len(weight)) if weight.dim() else stored[key])
    for layer in _token_layers(model):
        with gathered(layer.base_layer):
            first = layer.base_layer.weight.data[layer.token_indices["default"]]
        layer.trainable_tokens_original["default"].copy_(first)
        (weight := layer.trainable_tokens_delta["default"]).data.copy_(first)
        for key in keys_of.get(weight, []):
            weight.data[: len(stored[key])] = stored[key]
    for module in model.modules():
        if isinstance(module, ModulesToSaveWrapper) and keys_of.keys().isdisjoint(module.modules_to_save.parameters()):
            with gathered(module.original_module):
                module.modules_to_save["default"].load_state_dict(module.original_module.state_dict())
    vars(model)["stored_frozen"] = {n for n, w in model.named_parameters() if w in keys_of and not w.requires_grad}


def frozen_names(model: PeftModel) -> set[str]:
    """The names of the frozen weights that came from the adapter's file, and must be saved with it."""
    return vars(model).get("stored_frozen", set())


def _check(weight: Tensor, key: str, others: list[str], stored: dict[str, Tensor]) -> None:
    if hasattr(weight, "quant_state") or weight.dtype == torch.uint8:
        cause = f"The adapter brings its own {base_name(key)}, so that weight cannot be quantized."
        raise InputError(cause, "Take --method lora, without --frozen_products or --load_in_4bit.")
    for other in others:
        if not torch.equal(stored[key].float(), stored[other].float()):
            cause = f"The adapter has different values for {key} and {other}, which are one weight in its base."
            raise InputError(cause, "Merge it with the tool that trained it, and give the result as --model.")


def _live(model: PeftModel) -> dict[str, Tensor]:
    return dict(model.named_buffers(remove_duplicate=False)) | dict(model.named_parameters(remove_duplicate=False))


def _token_layers(model: PeftModel) -> list[TrainableTokensLayer]:
    return [one for one in model.modules() if isinstance(one, TrainableTokensLayer) and not one.tied_adapter]


def _lost_tables(adapter: str, stored: dict[str, Tensor], model: PreTrainedModel) -> dict[str, Tensor]:
    """Earlier releases trained with the embedding tables of their --adapter, and saved only LoRA's weights."""
    names = {f"{name}.{kind}" for name in vocabulary.tables(model) for kind in ("weight", "bias")}
    run = identity.run_of(adapter)
    if not run or not run[1]["config"].get("adapter") or any(base_name(key) in names for key in stored):
        return {}
    for home in (Path(), *run[0].parents):
        file = home / run[1]["config"]["adapter"] / "adapter_model.safetensors"
        is_other = os.path.isfile(file) and not file.parent.samefile(adapter)  # noqa: PTH113
        if is_other and records.checksum(file) == run[1].get("adapter_checksum"):
            return {key: value for key, value in read(str(file.parent), model).items() if base_name(key) in names}
    return {}

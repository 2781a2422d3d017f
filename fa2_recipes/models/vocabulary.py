"""The model's side of --special_tokens: rows for new tokens, and an adapter that trains those rows alone."""

from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils import TrainableTokensWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from fa2_recipes.architecture import base_of
from fa2_recipes.errors import InputError
from fa2_recipes.parallel.loading import gathered

_ROWS = "trainable_tokens_delta"


def tables(model: PreTrainedModel) -> dict[str, Any]:
    """The modules with a row for each token: the embeddings, Gemma 4's per-layer embeddings, and the output head."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    # Some models have as many positions as tokens, so the size alone does not tell.
    return {
        name: module
        for name, module in model.named_modules()
        if module is embeddings or module is head or name.endswith(".embed_tokens_per_layer")
    }


def grow(model: PreTrainedModel, size: int) -> None:
    """Gives `model` rows for `size` tokens, if it has fewer.

    Each new row is the mean of the old ones. Unlike the random rows of `resize_token_embeddings`, it is the same in
    each process and each time that the run is opened, and it makes no new token likely.
    """
    before = model.config.get_text_config().vocab_size
    if size <= before:
        return
    grown: dict[nn.Parameter, nn.Parameter] = {}
    for table in tables(model).values():
        with gathered(table):
            for name, weight in list(table.named_parameters(recurse=False)):
                if weight not in grown:
                    grown[weight] = nn.Parameter(_with_mean_rows(weight.detach(), size), weight.requires_grad)
                setattr(table, name, grown[weight])
        setattr(table, "num_embeddings" if isinstance(table, nn.Embedding) else "out_features", size)
    for holder in (model.config, model.config.get_text_config(), *model.modules()):
        for name in ("vocab_size", "vocab_size_per_layer_input"):
            if vars(holder).get(name) == before:
                setattr(holder, name, size)


def train_rows(lora: LoraConfig, model: PreTrainedModel, ids: list[int]) -> None:
    """Adds the rows `ids` of each table to what `lora` trains, after those that it trains already."""
    if not ids:
        return
    found = tables(model)
    owners: dict[nn.Parameter, str] = {}
    for name, table in found.items():
        # PEFT gives a tied head the embeddings' rows by itself.
        owners.setdefault(table.weight, name)
    whole = {table.weight for name, table in found.items() if _is_among(name, lora.modules_to_save)}
    earlier = lora.trainable_token_indices or {}
    if not isinstance(earlier, dict):
        earlier = {next(iter(found)): earlier}
    indices = dict(earlier)
    for name in (name for weight, name in owners.items() if weight not in whole):
        if _is_among(name, lora.target_modules):
            cause = f"PEFT cannot train single rows of {name}, as --special_tokens does, beside LoRA on that layer."
            raise InputError(cause, "Take it out of --lora_target_modules, or move it to --lora_modules_to_save.")
        key = next((key for key in earlier if _is_among(name, [key])), name)
        indices[key] = list(dict.fromkeys([*earlier.get(key, ()), *ids]))
    lora.trainable_token_indices = indices or None


def size_of(lora: LoraConfig, stored: dict[str, Tensor], model: PreTrainedModel) -> int:
    """The number of tokens that an adapter needs rows for: it may train single new rows, or hold whole tables."""
    indices = lora.trainable_token_indices or []
    ids = [index for some in indices.values() for index in some] if isinstance(indices, dict) else indices
    return max([0, *(index + 1 for index in ids), *(len(stored[key]) for key in _table_keys(model) & stored.keys())])


def completed(stored: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """A stored adapter's tensors, with first values for the rows that `model` has and the adapter lacks."""
    base = base_of(model)
    size = base.config.get_text_config().vocab_size
    rows = {key: _with_mean_rows(stored[key], size) for key in _table_keys(base) & stored.keys()}
    for name, layer in model.named_modules():
        if isinstance(layer, TrainableTokensLayer) and not layer.tied_adapter:
            values = layer.trainable_tokens_original["default"].to("cpu", torch.float32)
            trained = stored.get(f"{name}.{_ROWS}", values[:0])
            rows[f"{name}.{_ROWS}"] = torch.cat([trained.float(), values[len(trained) :]])
    return stored | rows


def expose_bias(model: PreTrainedModel) -> None:
    """TRL's loss reads the head's `weight` and `bias`. PEFT's wrapper has the first, with the trained rows in it."""
    if isinstance(head := model.get_output_embeddings(), TrainableTokensWrapper):
        head.bias = head.token_adapter.base_layer.bias


def _with_mean_rows(weight: Tensor, size: int) -> Tensor:
    mean = weight.mean(0, keepdim=True, dtype=torch.float32).to(weight.dtype)
    return torch.cat([weight, mean.expand(size - len(weight), *weight.shape[1:])])


def _table_keys(model: PreTrainedModel) -> set[str]:
    """The keys under which an adapter may store whole tables."""
    layers = ("", ".base_layer", ".token_adapter.base_layer")
    return {f"base_model.model.{name}{layer}.weight" for name in tables(model) for layer in layers}


def _is_among(name: str, targets: Any) -> bool:
    return not isinstance(targets, str) and any(f".{name}".endswith(f".{target}") for target in targets or ())

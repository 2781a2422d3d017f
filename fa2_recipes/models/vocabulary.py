"""The model's side of --special_tokens: rows for new tokens, and an adapter that trains those rows alone."""

from typing import Any

import torch
from peft import LoraConfig
from peft.utils import TrainableTokensWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from fa2_recipes.errors import InputError
from fa2_recipes.parallel.shard_loading import gathered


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
    """Gives `model` rows for `size` tokens, if it has fewer."""
    resize(model, max(size, model.config.get_text_config().vocab_size))


def resize(model: PreTrainedModel, size: int) -> None:
    """Gives `model` rows for exactly `size` tokens.

    Each new row is the mean of the old ones. Unlike the random rows of `resize_token_embeddings`, it is the same in
    each process and each time that the run is opened, and it makes no new token likely.
    """
    before = model.config.get_text_config().vocab_size
    if size == before:
        return
    grown: dict[nn.Parameter, nn.Parameter] = {}
    for table in tables(model).values():
        with gathered(table):
            for name, weight in list(table.named_parameters(recurse=False)):
                if weight not in grown:
                    grown[weight] = nn.Parameter(with_mean_rows(weight.detach(), size), weight.requires_grad)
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
    whole = {table.weight for name, table in found.items() if is_among(name, lora.modules_to_save)}
    earlier = lora.trainable_token_indices or {}
    if not isinstance(earlier, dict):
        earlier = {next(iter(found)): earlier}
    indices = dict(earlier)
    for name in (name for weight, name in owners.items() if weight not in whole):
        if is_among(name, lora.target_modules):
            cause = f"PEFT cannot train single rows of {name} beside LoRA on that layer, "
            cause += "as --special_tokens or an end token that the base never learnt needs."
            raise InputError(cause, "Take it out of --lora_target_modules, or move it to --lora_modules_to_save.")
        key = next((key for key in earlier if is_among(name, [key])), name)
        indices[key] = list(dict.fromkeys([*earlier.get(key, ()), *ids]))
    lora.trainable_token_indices = indices or None


def trained_ids(lora: LoraConfig) -> list[int]:
    """The tokens whose single rows `lora` trains."""
    indices = lora.trainable_token_indices or []
    return [index for some in indices.values() for index in some] if isinstance(indices, dict) else list(indices)


def expose_bias(model: PreTrainedModel) -> None:
    """TRL's loss reads the head's `weight` and `bias`. PEFT's wrapper has the first, with the trained rows in it."""
    if isinstance(head := model.get_output_embeddings(), TrainableTokensWrapper):
        head.bias = head.token_adapter.base_layer.bias


def with_mean_rows(weight: Tensor, size: int) -> Tensor:
    """The first `size` rows of `weight`. Where it has fewer, each further row is the mean of its own."""
    if size <= len(weight):
        return weight if size == len(weight) else weight[:size].clone()
    mean = weight.mean(0, keepdim=True, dtype=torch.float32).to(weight.dtype)
    return torch.cat([weight, mean.expand(size - len(weight), *weight.shape[1:])])


def is_among(name: str, targets: Any) -> bool:
    """Whether a list of PEFT's `targets`, which are ends of names, selects the module `name`."""
    return not isinstance(targets, str) and any(f".{name}".endswith(f".{target}") for target in targets or ())

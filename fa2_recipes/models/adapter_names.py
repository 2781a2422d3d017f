"""Fits an adapter's names to a multimodal model whose towers are not loaded.

An adapter of such a model names the modules of the checkpoint's own class, as in `model.language_model.layers.0`.
Many were trained on the text model alone and say `model.layers.0`: format 1 runs on Qwen3.5, and whatever was loaded
with AutoModelForCausalLM. Those are renamed as they are read.
"""

import re
import warnings
from collections.abc import Callable
from typing import Any

from peft import LoraConfig
from torch import Tensor, nn
from transformers import PreTrainedModel

from fa2_recipes.inspection.architecture import base_of
from fa2_recipes.models.towers import WithoutTowers, absent, decoder_name

_PEFT_PREFIX = "base_model.model."
_NAMING_FIELDS = (
    "target_modules", "target_parameters", "exclude_modules", "modules_to_save", "rank_pattern", "alpha_pattern",
    "trainable_token_indices",
)  # fmt: skip


def fit_settings(lora: LoraConfig, model: PreTrainedModel) -> None:
    """Changes `lora` so that it selects the same modules in `model` and in the whole checkpoint."""
    if not isinstance(model, WithoutTowers):
        return
    rename = _renamer(model)
    for field in _NAMING_FIELDS:
        value = getattr(lora, field)
        if isinstance(value, dict):
            setattr(lora, field, {rename(name): setting for name, setting in value.items()})
        elif isinstance(value, list | set) and all(isinstance(name, str) for name in value):
            setattr(lora, field, type(value)(map(rename, value)))
    # A tower has its own `q_proj` and `norm`, which these names would also match once the towers are there.
    towers = f"({'|'.join(map(re.escape, absent(model))) or 'no_tower'})(\\..*)?"
    if isinstance(excluded := lora.exclude_modules or (), str):
        lora.exclude_modules = excluded if towers in excluded else f"{excluded}|{towers}"
    else:
        lora.exclude_modules = "|".join([*(f"(.*\\.)?{re.escape(name)}" for name in sorted(excluded)), towers])
    warnings.filterwarnings("ignore", "You have passed exclude_modules=.* but no modules were excluded")
    if lora.modules_to_save:
        lora.modules_to_save = [full for name in lora.modules_to_save for full in _full_names(name, model)]


def fit_weights(stored: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """A training checkpoint's tensors under the names that `model` has, less those of the towers."""
    return split_towers(renamed(stored, model), model)[0]


def renamed(stored: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """An adapter's or a training checkpoint's tensors under the names that `model` has."""
    if not isinstance(base := base_of(model), WithoutTowers):
        return stored
    rename = _renamer(base)
    return {
        _PEFT_PREFIX * key.startswith(_PEFT_PREFIX) + rename(key.removeprefix(_PEFT_PREFIX)): value
        for key, value in stored.items()
    }


def split_towers(stored: dict[str, Tensor], model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The `renamed` tensors of the text model, and those of the towers that are not attached."""
    base = base_of(model)
    towers = tuple(f"{name}." for name in absent(base)) if isinstance(base, WithoutTowers) else ()
    theirs = {key: value for key, value in stored.items() if key.removeprefix(_PEFT_PREFIX).startswith(towers)}
    return {key: value for key, value in stored.items() if key not in theirs}, theirs


def _renamer(model: Any) -> Callable[[str], str]:
    outer, decoder = model.base_model_prefix, decoder_name(model)
    inner, parts = decoder.rpartition(".")[2], "|".join(name for name, _ in model.get_decoder().named_children())
    towers = "|".join(name.rpartition(".")[2] for name in model.towers)
    rules = [
        # The text model alone, and wrappers as they were before transformers 4.52.
        (rf"^({outer}|{inner}\.model)\.(?=({parts})(\.|$))", f"{decoder}."),
        (rf"^{inner}\.(?=lm_head)", ""),
        (rf"^(?=({towers})\.)", f"{outer}."),
        # CLIP and SigLIP had one more level before transformers 5.
        (r"(?<=\.vision_tower\.)vision_model\.", ""),
    ]

    def rename(name: str) -> str:
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        return name

    return rename


def _full_names(target: str, model: PreTrainedModel) -> list[str]:
    """PEFT has no way to exclude a module from `modules_to_save`. It finds tied ones by their short names."""
    matches = {name: module for name, module in model.named_modules() if f".{name}".endswith(f".{target}")}
    is_tied = any(
        module in (model.get_input_embeddings(), model.get_output_embeddings()) for module in matches.values()
    )
    return [target] if is_tied else list(matches)

"""Writes a model with its adapter merged in. One weight at a time is fp32, and one shard at a time is in memory."""

import copy
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from bitsandbytes.nn import Linear4bit
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save
from transformers.pytorch_utils import Conv1D

from fa2_recipes.data.tokens import scored
from fa2_recipes.errors import InputError
from fa2_recipes.generation.answering import stop_ids
from fa2_recipes.models import classes, experts, four_bit_experts, portable, stored_forms, towers, vision_tower
from fa2_recipes.models.four_bit import dequantized
from fa2_recipes.precision.policy import frozen_weights
from fa2_recipes.reporting import card
from fa2_recipes.system.hardware import dtype_name
from fa2_recipes.trained.saved import SavedModel
from fa2_recipes.trained.variants import Variants
from fa2_recipes.training.model_files import write_index

SHARD_BYTES = 2 * 10**9
_LAYER = re.compile(r".*?\.\d+\.")


def write(variants: Variants, folder: Path, dtype: torch.dtype, shard_bytes: int = SHARD_BYTES) -> None:
    """Fills `folder` with the weights, the configs and the tokenizer. The loaded model stays as it is."""
    model = variants.model.get_base_model() if isinstance(variants.model, PeftModel) else variants.model
    blank = _blank(variants, model)
    with torch.no_grad():
        tied = _still_tied(model, blank)
        dtypes = {name: wanted for name, _, wanted in frozen_weights(blank, dtype)}
        names = {name for name in blank.state_dict() if towers.is_held(blank, name)} - tied
        weights = (
            (name, _stored(name, weight, dtypes.get(name))) for name, weight in _weights(model, blank) if name in names
        )
        _write_shards(folder, blank, weights, shard_bytes)

    config, tokenizer = blank.config, variants.tokenizer
    config.architectures = [type(blank).__name__]
    config.dtype = config.get_text_config().dtype = dtype
    if variants.run.objective.head.writes_text:
        config.get_text_config().eos_token_id = stop_ids(model, tokenizer)[0]
        write_generation_config(model, tokenizer, folder)
    # Code that was not trusted here must not reach a converter or a server that trusts this folder.
    if not variants.run.trust_remote_code:
        vars(config).pop("auto_map", None)
    if blank.is_remote_code():
        custom_object_save(blank, folder, config=config)
    classes.write_class(blank, folder)
    towers.copy_processor(blank, folder)
    config.save_pretrained(folder)
    write_tokenizer(variants.run, tokenizer, folder)


def write_generation_config(model: Any, tokenizer: Any, folder: Path) -> None:
    """Saves the model's own settings for generation, with the template's end of turn among the stop tokens."""
    generation = copy.deepcopy(model.generation_config)
    generation.eos_token_id, generation.pad_token_id = stop_ids(model, tokenizer), tokenizer.pad_token_id
    # Not `save_pretrained`, which refuses the stray sampling settings that many published models have.
    generation.to_json_file(folder / "generation_config.json")


def write_tokenizer(run: SavedModel, tokenizer: Any, folder: Path) -> None:
    """Saves the tokenizer. It and any config in `folder` get the spelling that transformers 4.57 reads too."""
    if not run.trust_remote_code:
        tokenizer.init_kwargs.pop("auto_map", None)
    if not run.objective.head.writes_text:
        tokenizer = scored.tokenizer_for_servers(tokenizer)
    tokenizer.save_pretrained(folder)
    portable.respell(folder, tokenizer, [(str(run.folder), None), (run.base, run.revision)])


def write_card(run: SavedModel, folder: Path, merged_as: str | None, use: str | None = None) -> None:
    """`use` is Markdown that says how to run the model, if transformers does not load it."""
    facts: dict[str, Any] = {"base": run.base, "objective": run.objective, "step": run.step, "merged_as": merged_as}
    (folder / card.NAME).write_text(card.of_model(run.run_folder, **facts, use=use, files=folder), encoding="utf-8")


def _blank(variants: Variants, model: Any) -> Any:
    """The standard model that is to be written, without weights."""
    config = copy.deepcopy(model.config)
    stored_forms.forget(config)
    blank = classes.build(config, variants.run.objective.head, variants.run.trust_remote_code).requires_grad_(False)
    if isinstance(blank, towers.WithoutTowers):
        blank.source = model.source
        if vision_tower.is_attached(model):
            vision_tower.attach(blank)
    return blank


def _still_tied(model: Any, blank: Any) -> set[str]:
    """The name of the output layer's weight, if it needs no copy. Unties `blank` if training changed only one side."""
    head, embeddings = blank.get_output_embeddings(), blank.get_input_embeddings()
    if head is None or head.weight is not embeddings.weight:
        return set()
    names = {module: name for name, module in blank.named_modules()}
    if torch.equal(*(_merged(model.get_submodule(names[module])).weight.float() for module in (head, embeddings))):
        return {f"{names[head]}.weight"}
    blank.config.tie_word_embeddings = blank.config.get_text_config().tie_word_embeddings = False
    head.weight = nn.Parameter(head.weight.clone(), requires_grad=False)
    return set()


def _weights(module: nn.Module, blank: nn.Module, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Walks the standard model, taking each value from the same place in the trained one."""
    module = _merged(module)
    for name, _ in (*blank.named_parameters(recurse=False), *blank.named_buffers(recurse=False)):
        value = getattr(module, name)
        # Quantizing turns GPT-2's transposed layers into ordinary ones.
        is_transposed = name == "weight" and isinstance(blank, Conv1D) and not isinstance(module, Conv1D)
        yield prefix + name, value.T if is_transposed else value
    for name, child in blank.named_children():
        yield from _weights(getattr(module, name), child, f"{prefix}{name}.")


def _merged(module: Any) -> Any:
    """The plain module that computes what `module` does: a copy in fp32, if it is adapted or quantized."""
    if isinstance(module, AuxiliaryTrainingWrapper):
        return _merged(copy.deepcopy(module).float().unload_and_optionally_merge_module(True, False, None))
    if isinstance(module, Linear4bit):
        return dequantized(module)
    if stacks := experts.stacks(module):
        return _merged_experts(stacks)
    if not isinstance(module, BaseTunerLayer):
        return module
    if not isinstance(module.get_base_layer(), Linear4bit):
        layer = copy.deepcopy(module).float()
        if hasattr(layer, "unload_and_optionally_merge_module"):
            return layer.unload_and_optionally_merge_module(True, False, None)
        layer.merge()
        return layer.get_base_layer()
    # PEFT's own merge would quantize the sum again, which rounds most of the adapter away.
    dense, (name,) = dequantized(module.get_base_layer()), module.active_adapters
    if name in module.lora_variant:
        dense.weight.copy_(module.lora_variant[name].merge_safe(module, name, dense.weight))
    else:
        dense.weight.add_(module.scaling[name] * module.lora_B[name].weight @ module.lora_A[name].weight)
    if module.lora_bias[name]:
        if dense.bias is None:
            raise InputError("The adapter adds a bias to a layer that has none.", "Use it without merging.")
        dense.bias.add_(module.scaling[name] * module.lora_B[name].bias)
    return dense


def _merged_experts(stacks: list[experts.Stack]) -> nn.Module:
    """The sums are made on the CPU. One layer's experts in fp32 may be more than a small GPU has left."""
    owner, merged = stacks[0].owner, nn.Module()
    for name, value in (
        *owner.named_parameters(recurse=False),
        *owner.named_buffers(recurse=False),
        *owner.named_children(),
    ):
        setattr(merged, name, value)
    for stack in stacks:
        dense = four_bit_experts.dequantized(stack, torch.float32, "cpu")
        if layer := stack.adapter:
            (name,) = layer.active_adapters
            a, b = experts.by_expert(len(dense), *(x[name].weight.float().cpu() for x in (layer.lora_A, layer.lora_B)))
            dense.baddbmm_(*((a.mT, b.mT) if stack.is_transposed else (b, a)), alpha=layer.scaling[name])
        setattr(merged, stack.name, nn.Parameter(dense, requires_grad=False))
    return merged


def _stored(name: str, weight: Tensor, dtype: torch.dtype | None) -> Tensor:
    stored = weight.detach().to("cpu", dtype or weight.dtype, copy=True).contiguous()
    if dtype and not stored.isfinite().all():
        raise InputError(f"{name} has values that {dtype_name(dtype)} cannot hold.", "Take --dtype bf16 or fp32.")
    return stored


def _write_shards(folder: Path, blank: Any, weights: Iterator[tuple[str, Tensor]], shard_bytes: int) -> None:
    shards: list[Path] = []
    held: dict[str, Tensor] = {}
    keys = towers.attached_keys(blank)

    def flush(**untouched: Tensor) -> None:
        # Under the names of the published checkpoints, which other tools expect.
        named = {key: held.pop(name) for name, key in keys.items() if name in held} | untouched
        named |= {name: value.contiguous() for name, value in revert_weight_conversion(blank, held).items()}
        shards.append(folder / f"{len(shards)}.safetensors")
        save_file(named, shards[-1], metadata={"format": "pt"})
        held.clear()

    # A layer stays in one shard, because renaming may join or split its weights.
    for _, layer in groupby(weights, key=lambda item: found[0] if (found := _LAYER.match(item[0])) else item[0]):
        if sum(value.nbytes for value in held.values()) >= shard_bytes:
            flush()
        held.update(layer)
    flush(**towers.untouched(blank))

    names = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    if shards[1:]:
        write_index(folder, [path.rename(folder / name) for path, name in zip(shards, names, strict=True)])
    else:
        shards[0].rename(folder / "model.safetensors")

"""`export --format adapter`: a LoRA adapter as vLLM reads it, and how it fares on the base that vLLM will load.

vLLM passes over keys that it cannot map, and takes one rank and one scale for the whole adapter. So the keys are those
of the checkpoint's own class, and ranks and scales that differ by layer are worked into the weights.
"""

import copy
import gc
import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import pad
from transformers import GenerationConfig
from transformers.core_model_loading import dot_natural_key, revert_weight_conversion
from transformers.utils import GENERATION_CONFIG_NAME

from fa2_recipes import data
from fa2_recipes.config.data import DataConfig
from fa2_recipes.config.method import LORA, METHODS
from fa2_recipes.data.images.processing import ImageProcessing
from fa2_recipes.errors import GuardError, require
from fa2_recipes.export import answers, drift, merging
from fa2_recipes.lookup import hub
from fa2_recipes.models import adapters, classes, experts, stored_forms, vision_tower
from fa2_recipes.models.stored_adapter import StoredAdapter
from fa2_recipes.terminal import console
from fa2_recipes.trained.saved import SavedModel
from fa2_recipes.trained.variants import Variants

_MERGE = "Make a standard model with `fa2-recipes merge`, and serve that."
_NOT_SERVED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole modules beside LoRA",
    "trainable_token_indices": "rows of the embeddings (for special tokens, or an end token new to the base)",
    "lora_bias": "biases",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
}
# The values that vLLM's --max-lora-rank takes.
_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
# The families whose class in vLLM 0.36 sets `is_3d_moe_weight`, and so takes PEFT's stacks of experts. Others get
# keys for each expert, as their checkpoints have. Qwen3.5-MoE without its vision tower is one of those.
_STACKED = ("qwen3_5_moe", "qwen3_vl_moe", "gpt_oss", "gemma4", "gemma4_text", "gemma4_unified")
# The limits on an image's size that vLLM takes: those of Qwen and Gemma 4.
_IMAGE_SETTINGS = ("min_pixels", "max_pixels", "max_soft_tokens")
_PREFIX = "base_model.model."


def write(run: SavedModel, folder: Path) -> list[str]:
    """Fills `folder` with the adapter, the tokenizer and a card. Returns the flags that vLLM needs for it."""
    require(run.method.has_adapter, f"{run.name} trained all weights, so it has no adapter.", _MERGE)
    require(
        run.objective.head.writes_text, f"{run.name} is a reward model, whose score head is no part of LoRA.", _MERGE
    )
    config = run.data_config()
    base = classes.build(hub.model_config(config), run.objective.head, run.trust_remote_code)
    adapter = StoredAdapter(config, base, run.name)
    lora, stored = adapter.lora, adapter.tensors
    for setting, what in _NOT_SERVED.items():
        require(not getattr(lora, setting), f"{run.name} has trained {what}, which vLLM cannot serve.", _MERGE)
    cause = f"{run.name} has trained the vision tower, which vLLM would leave out."
    require(not vision_tower.is_among(base, stored), cause, _MERGE)
    require(not adapter.is_resized, f"{run.name} has resized its base's embeddings, which vLLM cannot do.", _MERGE)
    require(not adapter.changes_base, f"{run.name} also changes its base's own weights, which vLLM cannot do.", _MERGE)

    for_images = _image_flags(run, config, base.config)

    with torch.device("meta"):
        model = adapters.attach(base, lora)
    owners = {stack.owner for _, stack in experts.all_stacks(model) if stack.adapter}
    is_whole = all(stack.adapter for _, stack in experts.all_stacks(model) if stack.owner in owners)
    require(is_whole, f"{run.name} has LoRA on only some projections of an expert, which vLLM cannot serve.", _MERGE)
    lora = model.peft_config["default"]
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)}
    usual = lora.r, lora.lora_alpha / (lora.r**0.5 if lora.use_rslora else lora.r)
    if any((layer.r["default"], layer.scaling["default"]) != usual for layer in layers.values()):
        lora, stored = _with_one_rank(lora, layers, stored)
    if base.config.model_type not in _STACKED:
        stored = _by_expert(lora, base, layers, stored)
    require(lora.r <= _RANKS[-1], f"{run.name} has the rank {lora.r}, above vLLM's {_RANKS[-1]}.", _MERGE)

    lora.base_model_name_or_path, lora.revision, lora.inference_mode = run.base, run.revision, True
    lora.task_type = "CAUSAL_LM"
    lora.save_pretrained(str(folder))
    weights = {key: value.contiguous().clone() for key, value in stored.items() if ".lora_" in key}
    save_file(weights, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    tokenizer = data.load_tokenizer(config)
    merging.write_tokenizer(run, tokenizer, folder)
    if hub.find_file(run.base, GENERATION_CONFIG_NAME, run.revision):
        base.generation_config = GenerationConfig.from_pretrained(run.base, revision=run.revision)
    merging.write_generation_config(base, tokenizer, folder)
    if config.has_images:
        ImageProcessing(config, base.config).save(folder)
    merging.write_card(run, folder, merged_as=None)
    flags = [*for_images, "--enable-lora", "--max-lora-rank", str(min(rank for rank in _RANKS if rank >= lora.r))]
    # Without this flag, vLLM serves the adapter and leaves these two layers out.
    tables = (base.get_input_embeddings(), base.get_output_embeddings())
    return flags + ["--enable-lora-embedding-modules"] * any(layer in tables for layer in layers.values())


def check(run: SavedModel, allow_failure: bool) -> None:
    """Raises if a QLoRA adapter is another model on the unquantized base, which is what vLLM loads."""
    run = copy.copy(run)
    # What counts is how a run was trained, whatever --load_in_4bit says.
    run.method = METHODS[run.flags.get("method", run.method.name)]
    stored = stored_forms.settings_of(hub.model_config(run.data_config()))
    if not run.method.quantizes_base or (stored and not stored_forms.named_by(stored)):
        console.say("drift", "not measured: vLLM loads the same base weights that the adapter was trained on")
        return
    variants = Variants(run, None)
    probe, chats = drift.Probe(variants), answers.chats(variants)
    trained = answers.greedy(variants, chats)
    del variants
    gc.collect()
    unquantized = copy.copy(run)
    unquantized.method = LORA
    served = Variants(unquantized, None)
    is_small = probe.report("serving it on the 16-bit base", probe.distance_to(served.model))
    share = answers.report("on the 16-bit base, the adapter", chats, answers.greedy(served, chats), trained)
    cause = "The adapter was trained on the base in 4 bits, and is another model on the 16-bit base that vLLM loads"
    if is_small and share >= answers.ENOUGH:
        console.say("check", "the adapter carries over to the 16-bit base")
    elif allow_failure:
        console.warn(f"{cause}. It is saved, as --allow_failed_check asks")
    else:
        fix = "`fa2-recipes merge` keeps the trained model. To serve an adapter, train it with --method lora. "
        raise GuardError(f"{cause}. Nothing was saved.", fix + "--allow_failed_check saves this one all the same.")


def command(run: SavedModel, folder: Path, flags: list[str]) -> str:
    """How to serve the adapter in `folder`, with the `flags` that `write` returned."""
    module = f"{folder.name}={folder}"
    if module.count("=") > 1 or "," in module or module.startswith("-"):
        module = json.dumps({"name": folder.name, "path": str(folder)})
    words = ["vllm", "serve", run.base, *(["--revision", run.revision] if run.revision else [])]
    words += [*flags, "--lora-modules", module]
    # vLLM would take these from the base, and the run may have trained with another template or end of turn.
    words += ["--tokenizer", str(folder), "--chat-template", str(folder / "chat_template.jinja")]
    words += ["--generation-config", str(folder)]
    return shlex.join(words + ["--trust-remote-code"] * run.trust_remote_code)


def _image_flags(run: SavedModel, config: DataConfig, architecture: Any) -> list[str]:
    """vLLM loads the base's processor, so it must be told where the run sized images otherwise."""
    if not config.has_images or not (changes := ImageProcessing(config, architecture).changes):
        return []
    settings = {name: changes[name] for name in _IMAGE_SETTINGS if name in changes}
    require(bool(settings), f"{run.name} has a --max_pixels that vLLM cannot be given for this family.", _MERGE)
    return ["--mm-processor-kwargs", json.dumps(settings)]


def _with_one_rank(
    lora: LoraConfig, layers: dict[str, Any], stored: dict[str, Tensor]
) -> tuple[LoraConfig, dict[str, Tensor]]:
    """The same adapter with the highest rank in each layer, filled up with zeros, and with a scale of 1."""
    rank, weights = max(layer.r["default"] for layer in layers.values()), {}
    for name, layer in layers.items():
        keys = [f"{name}.lora_embedding_{x}" if layer.lora_embedding_A else f"{name}.lora_{x}.weight" for x in "AB"]
        a, b = _unstacked(layer, *(stored[key].float() for key in keys))
        weights[keys[0]] = pad(a, (0, 0, 0, rank - a.size(1))).flatten(0, 1)
        weights[keys[1]] = pad(b * layer.scaling["default"], (0, rank - b.size(2))).permute(1, 2, 0).flatten(1)
    lora = copy.deepcopy(lora)
    lora.r, lora.lora_alpha, lora.use_rslora, lora.rank_pattern, lora.alpha_pattern = rank, rank, False, {}, {}
    return lora, weights


def _by_expert(lora: LoraConfig, base: Any, layers: dict[str, Any], stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Gives each expert the projections that it has in the checkpoint's files, in the weights and in `lora`."""
    weights = dict(stored)
    for name, layer in layers.items():
        if getattr(layer, "num_experts", 1) > 1:
            stack = f"{name.removeprefix(_PREFIX).removesuffix('.base_layer')}.{layer.parameter_name}"
            keys = revert_weight_conversion(base, {stack: layer.get_param()})
            require(len(keys) > 1, f"vLLM cannot read LoRA on the experts of {base.config.model_type}.", _MERGE)
            a, b = _unstacked(layer, *(weights.pop(f"{name}.lora_{x}.weight") for x in "AB"))
            weights |= _expert_keys(sorted(keys, key=dot_natural_key), a, b)
    if weights.keys() != stored.keys():
        lora.target_modules = {key.partition(".lora_")[0].rpartition(".")[2] for key in weights}
        lora.target_parameters = None
    return weights


def _expert_keys(keys: list[str], a: Tensor, b: Tensor) -> Iterator[tuple[str, Tensor]]:
    """`keys` are in the order of the stack's rows: by expert, and the gate before the up projection."""
    parts = len(keys) // len(a)
    for at, rows in enumerate(b.flatten(0, 1).chunk(len(keys))):
        name = _PREFIX + keys[at].removesuffix(".weight")
        yield f"{name}.lora_A.weight", a[at // parts]
        yield f"{name}.lora_B.weight", rows


def _unstacked(layer: Any, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return experts.by_expert(getattr(layer, "num_experts", 1), a, b)

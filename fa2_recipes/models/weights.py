"""Reads a model's weights straight onto a device. Training and the use of a finished run both load here."""

import copy
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, GenerationConfig, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME

from fa2_recipes.attention.interface import without_misleading_warnings
from fa2_recipes.config.objective import Head
from fa2_recipes.errors import InputError, first_line
from fa2_recipes.lookup import hub
from fa2_recipes.models import (
    classes,
    dry_run,
    expert_products,
    experts,
    four_bit,
    four_bit_experts,
    shelf,
    stored_forms,
    towers,
)
from fa2_recipes.models.checkpoint import Checkpoint, one_at_a_time, require_readable
from fa2_recipes.terminal import console


def usual_attention(architecture: Any) -> str | None:
    """None is transformers' own choice. That is sdpa, which has no soft-capping."""
    return "eager" if getattr(architecture.get_text_config(), "attn_logit_softcapping", None) else None


@shelf.shared
def read(
    name: str,
    *,
    revision: str | None,
    trust_remote_code: bool,
    dtype: torch.dtype,
    device: torch.device | str,
    head: Head,
    quantize: bool,
    attention: str | None = None,
    old_experts: bool = False,
    sharded: bool = False,
    trains: bool = False,
) -> tuple[PreTrainedModel, bool]:
    """The model, and whether its reward head is new.

    `quantize` is NF4 with double quantization. It takes the experts and no router, or with `old_experts` what format 1
    took: the routers that are linear layers, and no experts. `sharded` says that each weight is cut down as it arrives.
    `trains` says that the weights will change, so that a `Shelf` must not share them.
    """
    dry_run.end_here()
    source = {"revision": revision, "trust_remote_code": trust_remote_code}
    # An adapter records this name, and must find its base from any working directory.
    place = str(Path(name).resolve()) if Path(name).is_dir() else name
    try:
        # The load report's findings are given below, in one line.
        with hub.explained(name), without_misleading_warnings("LOAD REPORT"), ExitStack() as loading:
            require_readable(name, revision)
            hub.fetch(name, revision, "model.safetensors.index.json", "model.safetensors", "generation_config.json")
            architecture = AutoConfig.from_pretrained(name, **source)
            if not head.writes_text:
                classes.give_one_score(architecture)
            options: dict[str, Any] = {
                "config": architecture,
                "dtype": dtype,
                "device_map": {"": device},
                "attn_implementation": attention or usual_attention(architecture),
                # The default fetches kernels from the Hub, and fails without a network.
                "use_kernels": False,
                "output_loading_info": True,
                # They are refused below, by name.
                "ignore_mismatched_sizes": True,
            }
            stored = stored_forms.settings_of(architecture)
            if form := stored_forms.named_by(stored):
                console.say("weights", f"{name} is stored in {form.NAME}, and is dequantized a layer at a time")
                stored_forms.forget(architecture)
            if stored or quantize or sharded:
                skeleton = classes.build(copy.deepcopy(architecture), head, trust_remote_code)
            checkpoint = Checkpoint(name, revision, stored) if stored else None
            unpacked, stored_as = set[str](), None
            if stored and checkpoint and not form:
                stored["llm_int8_skip_modules"] = four_bit.unquantized_layers(checkpoint, skeleton)
                unpacked = four_bit.keys_without_a_layer(checkpoint, skeleton)
                if any(".experts." in key for key in unpacked):
                    stored_as = stored.get("bnb_4bit_quant_type", "fp4")
            elif quantize:
                routers = [] if old_experts else experts.router_layers(skeleton)
                options["quantization_config"] = four_bit.nf4(skeleton, spared=routers)
            packs_experts = quantize and not old_experts and any(experts.modules(skeleton))
            if packs_experts:
                loading.enter_context(four_bit_experts.quantizing(stored_as))
            if packs_experts or form or unpacked or sharded:
                loading.enter_context(one_at_a_time())
                checkpoint = checkpoint or Checkpoint(name, revision)
                state = checkpoint.unread(dtype, options["device_map"][""], unpacked)
                model, report = _from_state(type(skeleton), place, revision, state, options)
            else:
                model, report = classes.model_class(architecture, head).from_pretrained(place, **source | options)
    except SafetensorError as error:
        raise InputError(f"The weights of {name} are damaged: {first_line(error)}", "Restore them.") from error
    except torch.OutOfMemoryError as error:
        fix = "Free the GPU or take a larger one. `fa2-recipes plan` shows what a run needs."
        raise InputError(f"The weights of {name} do not fit in the GPU's memory.", fix) from error
    of_head = () if head.writes_text else ("score.",)
    new = {key for key in report["missing_keys"] if key.startswith(of_head)}
    if missing := sorted(set(report["missing_keys"]) - new):
        cause = f"{name} lacks {len(missing)} weights, such as {missing[0]}. They would be random."
        raise InputError(cause, "Restore it from a copy, or name a whole causal language model.")
    if report["mismatched_keys"]:
        key, found, wanted = min(report["mismatched_keys"])
        cause = f"{key} of {name} is {tuple(found)}, and the model needs {tuple(wanted)}."
        raise InputError(cause, "Restore it from a copy, or name a whole causal language model.")
    if unused := sorted(key for key in report["unexpected_keys"] if key.startswith(of_head)):
        cause = f"The head of {name} has {unused[0]}, and a reward model's head is one layer without a bias."
        raise InputError(cause, "Name the language model that it was made from.")
    for weight in map(model.get_parameter, sorted(new)):
        # From the seed alone: each device's own generator would give other values.
        values = torch.randn(weight.shape, generator=torch.Generator().manual_seed(torch.initial_seed()))
        weight.data.copy_(values * getattr(architecture.get_text_config(), "initializer_range", 0.02))
    four_bit.dequantize_unfit_layers(model, dtype)
    expert_products.install(model)
    if (
        output := model.get_output_embeddings()
    ) is not None and output.weight is not model.get_input_embeddings().weight:
        # Some configs claim a tie that their weights do not have, and PEFT believes the config.
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    if isinstance(model, towers.WithoutTowers):
        model.source = place, revision, stored
        for key, weight in model.named_parameters():
            weight.requires_grad_(weight.requires_grad and towers.is_text(model, key))
    return model, bool(new)


def _from_state(model_class: Any, name: str, revision: str | None, state: Any, options: dict[str, Any]) -> Any:
    """`from_pretrained` with weights that are read in turn. transformers' own reader would keep the files in memory."""
    model, report = model_class.from_pretrained(None, state_dict=state, **options)
    model.name_or_path = model.config.name_or_path = name
    if model.can_generate() and hub.find_file(name, GENERATION_CONFIG_NAME, revision):
        model.generation_config = GenerationConfig.from_pretrained(name, revision=revision)
    return model, report

"""Loads a base model straight onto the device, after everything that can be refused without its weights."""

import copy
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    BitsAndBytesConfig,
    PreTrainedModel,
    set_seed,
)

from fa2_recipes import console, hardware, hub
from fa2_recipes.attention import choice
from fa2_recipes.attention.interface import packing_obstacle, without_misleading_warnings
from fa2_recipes.config import TrainConfig
from fa2_recipes.errors import InputError, first_line
from fa2_recipes.models import adapters


def load(config: TrainConfig, dtype: torch.dtype, *, reward: bool = False) -> PreTrainedModel:
    """The model of `config`, with its adapter unless the method is `full`. With `reward`, it has a `score` head."""
    if config.strategy.startswith("zero") and dtype == torch.float16:
        cause = "In fp16, DeepSpeed scales and skips steps by itself, where the guards cannot see it."
        raise InputError(cause, "Take --strategy fsdp or ddp.")
    empty = skeleton(config, reward=reward)
    packed = config.fast and not reward and packing_obstacle(empty) is None
    attention = choice.choose(config.attention, empty, dtype, packed)
    # Packed passes bring their own attention. Any other call, such as generate, gets the model's usual one.
    usual = "sdpa" if _has_sdpa(empty) else "eager"
    lora = adapters.settings(config, empty, reward=reward)
    set_seed(config.seed)
    model = _base(config, dtype, usual if packed else attention.stock_name, reward)
    # Again, because loading draws more or fewer random numbers with the method and the device.
    set_seed(config.seed)
    model = adapters.attach(model, lora, config.adapter) if lora else model
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    size = f"{trainable:,} weights train; the base has {empty.num_parameters():,}"
    console.say("model", f"{hub.base_name(config)}, {config.method}: {size}")
    return model


def skeleton(config: TrainConfig, *, reward: bool = False) -> PreTrainedModel:
    """The base model's modules without weights."""
    architecture = copy.deepcopy(hub.model_config(config))
    _check_quantization(config, getattr(architecture, "quantization_config", None))
    if reward:
        architecture.num_labels = 1
    with hub.explained(hub.base_name(config)), torch.device("meta"):
        return _auto_class(reward).from_config(architecture, trust_remote_code=config.trust_remote_code)


def trainable_skeleton(config: TrainConfig, *, reward: bool = False) -> PreTrainedModel:
    """What `load` would give, without weights."""
    empty = skeleton(config, reward=reward)
    lora = adapters.settings(config, empty, reward=reward)
    with torch.device("meta"):
        return adapters.attach(empty, lora) if lora else empty


def _auto_class(reward: bool) -> Any:
    return AutoModelForSequenceClassification if reward else AutoModelForCausalLM


def _has_sdpa(model: PreTrainedModel) -> bool:
    return model._supports_sdpa and not getattr(model.config.get_text_config(), "attn_logit_softcapping", None)


def _check_quantization(config: TrainConfig, stored: dict[str, Any] | None) -> None:
    if stored is None:
        return
    name = hub.base_name(config)
    if not stored.get("load_in_4bit"):
        cause = f"{name} is quantized with {stored.get('quant_method')}, and not as bitsandbytes' 4 bits."
        raise InputError(cause, "Name the model that it was made from.")
    if config.method != "qlora":
        cause = f"{name} is stored in 4 bits, so --method {config.method} cannot have its 16-bit weights."
        raise InputError(cause, "Take --method qlora, or name the model that it was made from.")


def _base(config: TrainConfig, dtype: torch.dtype, attention: str, reward: bool) -> PreTrainedModel:
    name = hub.base_name(config)
    sharded = config.strategy == "fsdp"
    options: dict[str, Any] = {"num_labels": 1} if reward else {}
    if config.method == "qlora" and not hasattr(hub.model_config(config), "quantization_config"):
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            # FSDP shards floating-point tensors only.
            bnb_4bit_quant_storage=dtype if sharded else torch.uint8,
        )
    # A model that FSDP will shard may not fit one GPU: it moves there a layer at a time.
    device = torch.device("cpu") if sharded and config.method != "qlora" else hardware.device()
    try:
        # The load report's findings are given below, in one line.
        with hub.explained(name), without_misleading_warnings("LOAD REPORT"):
            model, report = _auto_class(reward).from_pretrained(
                # The adapter records this name, and must find its base from any working directory.
                str(Path(name).resolve()) if Path(name).is_dir() else name,
                revision=hub.base_revision(config),
                trust_remote_code=config.trust_remote_code,
                dtype=torch.float32 if config.method == "full" else dtype,
                device_map={"": device},
                attn_implementation=attention,
                # The default fetches kernels from the Hub, and fails without a network.
                use_kernels=False,
                output_loading_info=True,
                **options,
            )
    except SafetensorError as error:
        raise InputError(f"The weights of {name} are damaged: {first_line(error)}", "Fetch them again.") from error
    except torch.OutOfMemoryError as error:
        fix = "`fa2-recipes plan` with the same flags shows what is needed. --method qlora needs least."
        raise InputError(f"The weights of {name} do not fit in the GPU's memory.", fix) from error
    missing = sorted(report["missing_keys"])
    if reward and any(key.startswith("score.") for key in missing):
        console.say("head", "the score head is new, as expected for a reward model: it trains in fp32 and is saved")
    if missing := [key for key in missing if not (reward and key.startswith("score."))]:
        cause = f"{name} lacks {len(missing)} weights, such as {missing[0]}. They would be random."
        raise InputError(cause, "Name a whole causal language model.")
    return model

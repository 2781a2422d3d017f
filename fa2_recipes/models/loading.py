"""Loads a base model straight onto the device, after everything that can be refused without its weights."""

import copy
from typing import Any

import torch
from peft import LoraConfig
from torch import Tensor
from transformers import PreTrainedModel, set_seed

from fa2_recipes import parallel
from fa2_recipes.attention import choice
from fa2_recipes.attention.interface import packing_obstacle
from fa2_recipes.config import TrainConfig
from fa2_recipes.config.objective import SCORE, TOKENS, Head
from fa2_recipes.data.tokens.special import embedding_rows
from fa2_recipes.errors import InputError, refusing
from fa2_recipes.inspection.architecture import base_of
from fa2_recipes.lookup import hub
from fa2_recipes.models import (
    adapter_weights,
    adapters,
    classes,
    dora_norms,
    eight_bit,
    end_rows,
    expert_adapter,
    experts,
    four_bit_experts,
    stored_forms,
    towers,
    vision_tower,
    vocabulary,
    weights,
)
from fa2_recipes.models.stored_adapter import StoredAdapter
from fa2_recipes.precision.policy import four_bit_layers
from fa2_recipes.stored import identity
from fa2_recipes.system import hardware
from fa2_recipes.terminal import console


def load(config: TrainConfig, dtype: torch.dtype, *, reward: bool = False) -> PreTrainedModel:
    """The model of `config`, with its adapter unless the method is `full`. With `reward`, it has a `score` head."""
    strategy, method, head = parallel.named(config.strategy), config.chosen_method, SCORE if reward else TOKENS
    strategy.check(dtype)
    if config.frozen_products:
        hardware.require_fp8(dtype)
    empty = skeleton(config, head)
    if method.quantizes_base and any(name.endswith(".dt_proj") for name, _ in empty.named_modules()):
        raise InputError("Mamba layers read their weights directly, so they cannot be 4-bit.", "Take --method lora.")
    packed = config.fast and packing_obstacle(empty) is None
    attention = choice.choose(config.attention, empty, dtype, packed)
    # Packed passes bring their own attention. Any other call, such as generate, gets the model's usual one.
    stock_attention = None if packed else attention.stock_name
    lora, stored = _adapter(config, empty, head)
    if lora and config.adapter:
        console.say("adapter", f"going on from {config.adapter}; its settings (rank {lora.r}) replace the --lora flags")
        _explain_method(config)
    tokens = embedding_rows(config)
    if config.special_tokens or config.lora_target_modules != ("all-linear",):
        # So that a refusal comes before the weights are read.
        with torch.device("meta"):
            _trainable(copy.deepcopy(empty), lora, tokens, stored)
    set_seed(config.seed)
    with strategy.loading():
        model = _base(config, dtype, stock_attention, head)
    # Again, because loading draws more or fewer random numbers with the method and the device.
    set_seed(config.seed)
    with strategy.loading():
        ends = end_rows.to_train(model, lora, config.end_token_ids)
        model = _trainable(model, lora, (tokens[0] + ends, tokens[1]), stored)
        if stored:
            adapter_weights.restore(model, stored)
        if not config.rounds_dora_norms:
            dora_norms.keep_exact(model, is_new=not stored)
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    size = f"{trainable:,} weights train; the base has {empty.num_parameters():,}"
    console.say("model", f"{hub.base_name(config)}, {config.method}: {size}")
    expert_adapter.explain(config, model)
    if isinstance(loaded := base_of(model), towers.WithoutTowers) and (
        names := ", ".join(name.rpartition(".")[2] for name in towers.absent(loaded))
    ):
        console.say("towers", f"{names}: loaded only if rows need them; a saved model gets them unchanged")
    return model


def skeleton(config: TrainConfig, head: Head = TOKENS) -> PreTrainedModel:
    """The base model's modules without weights."""
    architecture = copy.deepcopy(hub.model_config(config))
    _check_quantization(config, stored_forms.settings_of(architecture))
    with hub.explained(hub.base_name(config)):
        return classes.build(architecture, head, config.trust_remote_code)


def trainable_skeleton(config: TrainConfig, head: Head = TOKENS) -> PreTrainedModel:
    """What `load` would give, without weights."""
    empty = skeleton(config, head)
    (lora, stored), tokens = _adapter(config, empty, head), embedding_rows(config)
    with torch.device("meta"):
        return _trainable(empty, lora, tokens, stored)


def _adapter(config: TrainConfig, empty: PreTrainedModel, head: Head) -> tuple[LoraConfig | None, dict[str, Tensor]]:
    """The settings of the adapter to train, if there is one, and the tensors of --adapter."""
    expert_adapter.check(config)
    if not config.chosen_method.has_adapter:
        return None, {}
    if config.adapter:
        adapters.check_base(config)
        adapter = StoredAdapter(config, empty)
        lora, stored = adapter.lora, adapter.tensors
        if config.chosen_method.quantizes_base or config.frozen_products:
            adapters.require_dense_base(lora, "Take --method lora, without --frozen_products.")
    else:
        lora, stored = adapters.new(config, empty), {}
    if (
        vision_tower.is_among(empty, stored or lora.target_modules or ())
        and parallel.named(config.strategy).shards_state
    ):
        # Each process runs the tower as often as its own images need, and shards are gathered by all together.
        cause = f"An adapter on the vision tower cannot train under --strategy {config.strategy}."
        fix = "`merge` the adapter and give the result as --model" if stored else "leave --train_vision out"
        raise InputError(cause, f"Take --strategy ddp, or {fix}.")
    lora.task_type, lora.revision = head.peft_task, hub.base_revision(config)
    return lora, stored


def _explain_method(config: TrainConfig) -> None:
    if config.method != config.auto_method:
        return
    if identity.run_of(str(config.adapter)):
        console.say("method", f"{config.method}, as in the adapter's run")
    elif not config.chosen_method.quantizes_base:
        console.say("method", "lora, since the way that the adapter was started needs the base's 16-bit weights")
    else:
        console.say("method", "qlora, the default. The adapter names none: if its base was 16-bit, add --method lora")


def _trainable(
    model: PreTrainedModel, lora: LoraConfig | None, tokens: tuple[list[int], int], stored: dict[str, Tensor]
) -> PreTrainedModel:
    """`model` with rows for all tokens and with its adapter. `tokens` has the ids whose rows train, and the total."""
    ids, size = tokens
    vocabulary.grow(model, size)
    if lora is None:
        return model
    lora = copy.deepcopy(lora)
    vocabulary.train_rows(lora, model, ids)
    with refusing("PEFT refuses this adapter", "Change the --lora flags.", (ValueError,)):
        return adapters.attach(model, lora, stored, ids)


def _check_quantization(config: TrainConfig, stored: dict[str, Any] | None) -> None:
    if stored is None or stored_forms.named_by(stored):
        return
    name = hub.base_name(config)
    if not stored.get("load_in_4bit"):
        cause = f"{name} is quantized with {stored.get('quant_method')}, and not as bitsandbytes' 4 bits, FP8 or MXFP4."
        raise InputError(cause, "Name the model that it was made from.")
    if not config.chosen_method.quantizes_base:
        cause = f"{name} is stored in 4 bits, so --method {config.method} cannot have its 16-bit weights."
        raise InputError(cause, "Take --method qlora, or name the model that it was made from.")


def _base(config: TrainConfig, dtype: torch.dtype, attention: str | None, head: Head) -> PreTrainedModel:
    quantize, device = config.chosen_method.quantizes_base, hardware.device()
    in_8_bits = not quantize and config.frozen_products == "fp8"
    model, new_head = weights.read(
        hub.base_name(config),
        revision=hub.base_revision(config),
        trust_remote_code=config.trust_remote_code,
        dtype=dtype if config.chosen_method.has_adapter else torch.float32,
        device="cpu" if in_8_bits else device,
        head=head,
        quantize=quantize,
        attention=attention,
        old_experts=hub.has_old_experts(config),
        sharded=parallel.named(config.strategy).shards_weights,
        trains=not config.chosen_method.has_adapter,
    )
    if in_8_bits:
        eight_bit.move(model, device)
        console.say("weights", "the decoder's linear layers are kept in FP8, with a scale for each output")
    if quantize:
        _explain_experts(config, model)
    if new_head:
        console.say("head", "the score head is new, as expected for a reward model: it trains in fp32 and is saved")
    return model


def _explain_experts(config: TrainConfig, model: PreTrainedModel) -> None:
    stacks = [stack for _, stack in experts.all_stacks(model)]
    if packed := sum(stack.shape.numel() for stack in stacks if stack.quant_state):
        console.say("experts", f"{packed:,} weights were quantized to NF4 as they loaded")
    linear = sum(layer.in_features * layer.out_features for _, layer in four_bit_layers(model))
    if (dense := sum(weight.numel() for weight in model.parameters() if weight.dim() == 3)) > linear:
        reasons = [reason for stack in stacks if (reason := four_bit_experts.obstacle(stack))]
        if hub.has_old_experts(config):
            reasons = ["they train whole" if config.trains_experts_whole else "the earlier run was trained so"]
        reason = reasons[0] if reasons else "their module is of an unknown kind"
        console.warn(f"{dense:,} weights of experts stay in full width: {reason}")

"""What the fused layers cover."""

import importlib.util
from collections.abc import Iterator
from typing import Any

from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import PreTrainedModel

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def projections(layer: Any) -> dict[str, list[nn.Module]]:
    """A decoder layer's linear modules, grouped by the input that they share."""
    attention, mlp = layer.self_attn, layer.mlp
    return {
        "qkv": [attention.q_proj, attention.k_proj, attention.v_proj],
        "out": [attention.o_proj],
        "gate_up": [mlp.gate_proj, mlp.up_proj],
        "down": [mlp.down_proj],
    }


def fusing_obstacle(model: nn.Module, base: PreTrainedModel, strategy: str) -> str | None:
    """Why the fused layers would not compute what the plain modules do, or None. Needs no weights."""
    if importlib.util.find_spec("triton") is None:
        return "the fused layers need Triton, which is not installed"
    uncovered = next(_uncovered(model, base, strategy), None)
    return uncovered and f"the fused layers do not cover {uncovered}"


def _uncovered(model: nn.Module, base: PreTrainedModel, strategy: str) -> Iterator[str]:
    config = base.config
    if config.model_type not in FAMILIES:
        yield f"the {config.model_type} family"
    if not isinstance(model, PeftModel):
        yield "full fine-tuning"
    if strategy != "ddp":
        yield f"--strategy {strategy}"
    if config.hidden_act != "silu":
        yield f"the activation {config.hidden_act}"
    if config.attention_dropout:
        yield "attention dropout"
    covered = set()
    groups = [group for layer in base.model.layers for group in projections(layer).values()]
    adapted = [[module for module in group if isinstance(module, LoraLayer)] for group in groups]
    if any(len({module.scaling.get("default") for module in group}) > 1 for group in adapted):
        yield "LoRA scales that differ among q, k and v, or between gate and up"
    for module in (module for group in adapted for module in group):
        if list(module.lora_A) != ["default"]:
            yield "several adapters"
        if module.lora_variant:
            yield "DoRA and other variants of LoRA"
        if getattr(module.lora_dropout["default"], "p", 0):
            yield "LoRA dropout"
        covered |= {module.lora_A["default"].weight, module.lora_B["default"].weight}
    for name, weight in model.named_parameters():
        if weight.requires_grad and weight not in covered:
            yield f"training {name.removeprefix('base_model.model.')}"

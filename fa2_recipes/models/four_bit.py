"""Loading in bitsandbytes' 4 bits, from 16-bit weights or from a checkpoint that is stored that way."""

import re
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import get_keys_to_not_convert

from fa2_recipes.models import four_bit_values
from fa2_recipes.models.checkpoint import Checkpoint, renamer
from fa2_recipes.parallel.shard_loading import gathered
from fa2_recipes.precision.policy import four_bit_layers
from fa2_recipes.system import hardware


def nf4(skeleton: PreTrainedModel, spared: list[str]) -> BitsAndBytesConfig:
    """The settings that quantize every linear layer but the head and those in `spared`."""
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        llm_int8_skip_modules=[*get_keys_to_not_convert(skeleton), *spared] if spared else None,
    )


def unquantized_layers(checkpoint: Checkpoint, skeleton: PreTrainedModel) -> list[str]:
    """The value of `llm_int8_skip_modules` that fits a stored 4-bit checkpoint.

    The list in its config has the names of the class that saved it, and knows no new head. The tensors tell the truth.
    """
    packed = set(map(renamer(skeleton), checkpoint.four_bit_keys()))
    linear = (name for name, module in skeleton.named_modules() if isinstance(module, nn.Linear | Conv1D))
    return [f"{re.escape(name)}$" for name in linear if f"{name}.weight" not in packed]


def keys_without_a_layer(checkpoint: Checkpoint, skeleton: PreTrainedModel) -> set[str]:
    """The stored 4-bit weights that belong to no linear layer of `skeleton`.

    transformers 4 had a linear layer for each expert and router. Version 5 has stacks and bare parameters there.
    """
    rename, modules, loaded = renamer(skeleton), skeleton.named_modules(), skeleton.state_dict().keys()
    linear = {f"{name}.weight" for name, module in modules if isinstance(module, nn.Linear | Conv1D)}
    others = loaded - linear
    return {key for key in checkpoint.four_bit_keys() if rename(key) in others}


def dequantize_unfit_layers(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Gives the layers that cannot stay packed their 4-bit values as dense weights in `dtype`.

    The losses read the head's weight directly. And on a CPU, bitsandbytes may misread a layer whose width is no
    multiple of the block: see `four_bit_values`.
    """
    head, on_cpu = model.get_output_embeddings(), hardware.device().type == "cpu"
    for name, layer in list(four_bit_layers(model)):
        if layer is head or (on_cpu and layer.in_features % layer.weight.quant_state.blocksize):
            with gathered(layer):
                model.set_submodule(name, dequantized(layer).to(dtype))


def dequantized(layer: Any) -> nn.Linear:
    """A frozen fp32 layer that computes what the 4-bit `layer` does."""
    weight = four_bit_values.values(layer.weight.data, layer.weight.quant_state, torch.float32)
    dense = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    dense.weight = nn.Parameter(weight, requires_grad=False)
    if layer.bias is not None:
        dense.bias = nn.Parameter(layer.bias.to(torch.float32, copy=True), requires_grad=False)
    return dense

"""Loading in bitsandbytes' 4 bits, from 16-bit weights or from a checkpoint that is stored that way."""

import copy
import re
from typing import Any

import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import get_keys_to_not_convert

from fa2_recipes.models.checkpoint import Checkpoint, renamer
from fa2_recipes.parallel.loading import gathered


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


def dequantize_head(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """The losses read the head's weight directly, so a head that is stored in 4 bits gets `dtype`."""
    if isinstance(head := model.get_output_embeddings(), Linear4bit):
        with gathered(head):
            model.set_output_embeddings(dequantized(head).to(dtype))


def dequantized(layer: Any) -> nn.Linear:
    """A frozen fp32 layer that computes what the 4-bit `layer` does."""
    state = copy.copy(layer.weight.quant_state)
    state.dtype = torch.float32
    dense = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    dense.weight = nn.Parameter(dequantize_4bit(layer.weight.data, state), requires_grad=False)
    if layer.bias is not None:
        dense.bias = nn.Parameter(layer.bias.to(torch.float32, copy=True), requires_grad=False)
    return dense

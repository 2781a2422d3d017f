"""Lets a family whose activations pass 65,504, the largest number of fp16, compute its products in fp16 all the same.

In these families the large values are the residual stream, the MLP's gated product, and the outputs of attention and
of the MLP. They are all kept in fp32. So is Gemma 4's per-layer input, which reads the stream itself. A norm stands
before every other product, and its input is small again.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fa2_recipes.models import families

# A product's result is at most the length of its input times that of a weight's row. So rows up to 1,000 long are safe.
_LONGEST_INPUT = 64


def needs_care(base: PreTrainedModel, dtype: torch.dtype) -> bool:
    family = families.of(base.config)
    return dtype == torch.float16 and family is not None and family.overflows_fp16


def prevent(base: PreTrainedModel) -> None:
    """Adds hooks to the stock modules, with or without an adapter. In exact arithmetic they change nothing."""
    family, decoder = families.of(base.config), base.get_decoder()
    assert family is not None
    if getattr(decoder, "keeps_stream_in_fp32", False):
        return
    decoder.keeps_stream_in_fp32 = True
    for layer in decoder.layers:
        layer.register_forward_pre_hook(lambda _, inputs: (inputs[0].float(), *inputs[1:]))
        for name in family.mlp.inputs:
            layer.get_submodule(f"{family.mlp.module}.{name}").register_forward_hook(lambda _, __, out: out.float())
        names = [f"{part.module}.{part.output}" for part in (family.attention, family.mlp)]
        if (own := family.layer_input) and hasattr(layer, own.output):
            names += [*own.inputs, own.output]
        for linear in map(layer.get_submodule, names):
            if linear.bias is None:
                scaling = _Scaling()
                linear.register_forward_pre_hook(scaling.shrink)
                linear.register_forward_hook(scaling.restore)


class _Scaling:
    """Divides each token's input to a linear layer by a power of two, and multiplies its output by that in fp32."""

    def shrink(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        length = torch.linalg.vector_norm(inputs[0].detach(), dim=-1, keepdim=True, dtype=torch.float32)
        self._scale = (length / _LONGEST_INPUT).clamp(min=1).log2().ceil().exp2()
        return (inputs[0] / self._scale, *inputs[1:])

    def restore(self, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        return output.float() * vars(self).pop("_scale")

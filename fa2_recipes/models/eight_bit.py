"""The base of `--method lora --frozen_products fp8`: its decoder's linear layers hold only the FP8 values."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear


class EightBitLinear(nn.Linear):
    """Outside the fused blocks, as when the model generates, it multiplies by the dense form of its weight."""

    scales: Tensor

    def __init__(self, layer: nn.Linear, device: torch.device) -> None:
        from fa2_recipes.ops import fp8

        super().__init__(layer.in_features, layer.out_features, bias=False, device="meta")
        values, scales = fp8.rounded(layer.weight.detach().to(device))
        # As bytes, so that nothing takes the values for floats to cast.
        self.weight = nn.Parameter(values.view(torch.uint8), requires_grad=False)
        self.register_buffer("scales", scales)
        self.bias, self.compute_dtype = layer.bias, layer.weight.dtype

    def dense(self) -> Tensor:
        return self.weight.view(torch.float8_e4m3fn).float().mul_(self.scales[:, None]).to(self.compute_dtype)

    def forward(self, input: Tensor) -> Tensor:
        y = _Product.apply(input.to(self.compute_dtype), self)
        return y if self.bias is None else y + self.bias.to(y.dtype)


class _Product(torch.autograd.Function):
    """Keeps no dense weight for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: EightBitLinear) -> Tensor:
        ctx.layer = layer
        return linear(x, layer.dense())

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return dy @ ctx.layer.dense(), None


def layers(model: Any) -> Iterator[tuple[str, nn.Linear]]:
    """The linear layers of the decoder's layers, by their names there."""
    return ((name, one) for name, one in model.get_decoder().layers.named_modules() if isinstance(one, nn.Linear))


def move(model: Any, device: torch.device) -> None:
    """Moves a 16-bit `model` to `device`, where its linear layers arrive one at a time and stay in 8 bits."""
    holder = model.get_decoder().layers
    for name in [name for name, _ in layers(model)]:
        holder.set_submodule(name, EightBitLinear(holder.get_submodule(name), device))
    model.to(device)

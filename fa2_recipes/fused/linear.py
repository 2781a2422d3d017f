"""Reads a stock linear layer through PEFT's wrappers, and says what the fused products cannot take."""

from collections.abc import Iterator
from typing import Any

from peft.tuners.lora import LoraLayer
from peft.utils import ModulesToSaveWrapper
from torch import nn

ADAPTER = "default"


def in_use(module: Any) -> Any:
    """`module`, or the trainable copy that PEFT has put in its place."""
    if not isinstance(module, ModulesToSaveWrapper):
        return module
    return module.original_module if module.disable_adapters else module.modules_to_save[ADAPTER]


class Linear:
    """It holds modules and not their weights, which FSDP replaces whenever it gathers a layer."""

    def __init__(self, module: Any) -> None:
        self.module = module = in_use(module)
        is_adapted = isinstance(module, LoraLayer) and ADAPTER in module.lora_A and not module.disable_adapters
        self.base: Any = module.get_base_layer() if isinstance(module, LoraLayer) else module
        self.rank: int = module.r[ADAPTER] if is_adapted else 0
        self.scale: float = module.scaling[ADAPTER] if is_adapted else 1.0
        self.dropout: Any = module.lora_dropout[ADAPTER] if is_adapted else None
        self.rate: float = getattr(self.dropout, "p", 0.0)
        self.halves: list[Any] = [module.lora_A[ADAPTER], module.lora_B[ADAPTER]] if is_adapted else []
        self.magnitude: Any = module.lora_magnitude_vector[ADAPTER] if is_adapted and module.use_dora[ADAPTER] else None


def uncovered(group: list[Linear]) -> Iterator[str]:
    """What keeps these layers, which read one input, from being computed as one product."""
    adapted = [linear for linear in group if linear.rank]
    for linear in group:
        if not isinstance(linear.base, nn.Linear):
            yield f"a {type(linear.base).__name__} for a projection"
        if isinstance(linear.module, LoraLayer) and list(linear.module.lora_A) != [ADAPTER]:
            yield "several adapters"
    for linear in adapted:
        if linear.module.lora_bias[ADAPTER] or (linear.module.lora_variant and linear.magnitude is None):
            yield "a variant of LoRA other than DoRA and rsLoRA"
    if len({(linear.scale, linear.rate, linear.rate and linear.rank) for linear in adapted}) > 1:
        yield "adapters that read one input and differ in their scale, or in their rank under dropout"

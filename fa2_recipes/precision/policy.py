"""The four steps that put a model and its trainer under the precision rule."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from fa2_recipes.errors import InputError
from fa2_recipes.inspection import internals
from fa2_recipes.inspection.architecture import overridden
from fa2_recipes.system import hardware
from fa2_recipes.system.hardware import DTYPES, dtype_name
from fa2_recipes.terminal import console

PURE_HALF = (
    "In bf16 most updates are smaller than the gap between two values and round away; "
    "in fp16 Adam's squared gradients underflow and the weights turn to NaN."
)


def to_plan_with(precision: str) -> torch.dtype:
    """The dtype that memory is counted in before a run. On a CPU, auto stands for the bf16 of most GPUs."""
    return DTYPES.get(precision) or (hardware.automatic_dtype() if hardware.device().type == "cuda" else torch.bfloat16)


def choose(precision: str = "auto") -> torch.dtype:
    """The compute dtype for `auto`, `bf16`, `fp16` or `fp32` on this machine. Prints the reason."""
    on_gpu, native, device = hardware.device().type == "cuda", hardware.has_native_bf16(), hardware.name()
    reason = "as asked"
    if precision == "auto":
        precision = dtype_name(hardware.automatic_dtype())
        reason = f"the {device} has {'' if native else 'no '}native bf16"
    elif precision not in DTYPES:
        cause = f"The precision {precision!r} is not offered. Nor is pure half precision. {PURE_HALF}"
        raise InputError(cause, "Take auto, bf16, fp16 or fp32: what trains stays fp32 in each.")
    elif precision == "fp16" and not on_gpu:
        raise InputError("fp16 needs loss scaling, which needs a GPU.", "Take --precision auto.")
    elif precision == "bf16" and on_gpu and not native:
        raise InputError(f"The {device} has no bf16.", "Take --precision auto, which is fp16 with loss scaling.")
    elif precision == "bf16" and not native:
        reason = "as asked, though this CPU only emulates it and fp32 is much faster"
    scaling = " with loss scaling" if precision == "fp16" else ""
    console.say("precision", f"{precision} arithmetic{scaling}, fp32 trainable weights: {reason}")
    return DTYPES[precision]


def set_compute_dtype(model: nn.Module, dtype: torch.dtype) -> None:
    """Step 1: the 4-bit layers and experts compute in `dtype`, whatever a pre-quantized checkpoint says."""
    for _, _, state in four_bit_stacks(model):
        state.dtype = dtype
    for name, layer in four_bit_layers(model):
        if getattr(layer.weight, "quant_state", None) is None:
            # transformers does this to a new head that has a bias. Its first call would fail on a bare assertion.
            fix = 'Keep a new head out of it, as in BitsAndBytesConfig(..., llm_int8_skip_modules=["score"]).'
            raise InputError(f"{name} was made a 4-bit layer, but holds no 4-bit weights.", fix)
        layer.compute_dtype = dtype
        layer.compute_type_is_set = True
        # The backward pass dequantizes to this dtype.
        layer.weight.quant_state.dtype = dtype
        # On some CPUs the first evaluation would repack the weight for a kernel that has no backward pass.
        layer.support_avx512bf16_for_cpu = False


def cast_frozen(model: nn.Module, dtype: torch.dtype) -> None:
    """Step 2: the other frozen weights take `dtype`, but for those that the model needs in fp32.

    Each parameter is cast in place, so tied weights stay tied. Buffers are left alone: `model.to(dtype)` would round
    the rotary frequencies.
    """
    for _, weight, wanted in frozen_weights(model, dtype):
        weight.data = weight.data.to(wanted)


def autocast_args(dtype: torch.dtype) -> dict[str, bool]:
    """Step 3: the fields of a trainer's config that give it autocast in `dtype`, and loss scaling in fp16."""
    return {
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "use_cpu": hardware.device().type == "cpu",
    }


@contextmanager
def fp32_trainable(model: nn.Module) -> Iterator[None]:
    """Step 4, around a trainer's constructor: the trainable weights leave it in fp32, with every bit they had.

    TRL's constructors round a quantized model's adapter to bf16. Casting back afterwards would keep the rounding, so
    the tensors themselves are held and put back.
    """
    held = {weight: weight.data for weight in model.parameters() if weight.requires_grad}
    before = dict(model.named_parameters())
    yield
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = held.get(weight, weight.data).to(weight.device, torch.float32)
    # TRL's copy of an adapter for DPO's reference misses embedding LoRA and rounds `modules_to_save`.
    weights = dict(model.named_parameters())
    for name, weight in weights.items():
        source = weights.get(_REFERENCE.sub(".default", name))
        if name not in before and source is not None and source is not weight:
            weight.data = source.data.clone()
    # With DoRA, that copy must also compute its norms as the adapter does, or the two differ at the start.
    modules: dict[str, Any] = dict(model.named_modules())
    for name, module in modules.items():
        if name.endswith(".lora_magnitude_vector.ref"):
            module.get_weight_norm = modules[_REFERENCE.sub(".default", name)].get_weight_norm


_REFERENCE = re.compile(r"\.ref(?=\.|$)")


def four_bit_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    from bitsandbytes.nn import Linear4bit

    return ((name, layer) for name, layer in model.named_modules() if isinstance(layer, Linear4bit))


def four_bit_stacks(model: nn.Module) -> Iterator[tuple[str, Any, Any]]:
    """The name, the packed bytes and the `QuantState` of each 4-bit stack of experts."""
    for prefix, module in model.named_modules():
        for name, state in vars(module).get("quant_states", {}).items():
            yield f"{prefix}.{name}", getattr(module, name), state


def frozen_weights(model: nn.Module, dtype: torch.dtype) -> Iterator[tuple[str, nn.Parameter, torch.dtype]]:
    """Each frozen floating-point weight, with the dtype that it should have when arithmetic runs in `dtype`."""
    # 4-bit weights may be stored in a float tensor, which is how FSDP shards them.
    packed = {id(layer.weight) for _, layer in four_bit_layers(model)}
    packed |= {id(weight) for _, weight, _ in four_bit_stacks(model)}
    keep = {name for module in model.modules() for name in internals.fp32_patterns(module, dtype)}
    for name, weight in model.named_parameters():
        if weight.requires_grad or not weight.is_floating_point() or id(weight) in packed or _REFERENCE.search(name):
            continue
        stays = any(re.search(pattern.replace("*", ".*"), name) for pattern in keep)
        yield name, weight, torch.float32 if stays else dtype


def without_input_copies(model: nn.Module) -> AbstractContextManager[None]:
    """Keeps PEFT from copying each layer's input to fp32, only for autocast to copy it back.

    PEFT's own `disable_input_dtype_casting` fails on a model with trainable token rows, whose layer has no such switch.
    """
    switch = "cast_input_dtype_enabled"
    return overridden(*((layer, switch, False) for layer in model.modules() if getattr(layer, switch, False)))

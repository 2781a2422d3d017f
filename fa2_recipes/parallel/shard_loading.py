"""Loads a model that is larger than a process's memory, by cutting each matrix down to a shard as it arrives.

transformers still reads, converts and quantizes each one. Its parameter then keeps the shard aside, and shows a
placeholder of the whole shape that takes no memory. So the model looks as usual to PEFT, to the recipe and to the
trainer's constructor, until the strategy takes the shards over.
"""

import functools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from fa2_recipes.errors import InputError
from fa2_recipes.parallel import sharding
from fa2_recipes.system import hardware, processes


@contextmanager
def in_shards() -> Iterator[None]:
    """Inside, `from_pretrained` and `get_peft_model` leave each process with its shard. Every process must enter."""
    marks: list[Tensor] = []

    def on_weight(_module: nn.Module, _name: str, weight: Any) -> None:
        if getattr(weight, "_is_hf_initialized", False) and weight.dim() > 1 and not (weight.is_meta or is_cut(weight)):
            # transformers ties two stored weights only if they are equal, so for now a placeholder tells them apart.
            marks.append(torch.zeros(()) if _is_packed(weight) else weight.data.sum())
            cut(weight, marks[-1])
            hardware.trim_heap()

    def on_module(_parent: nn.Module, name: str, child: nn.Module) -> None:
        # PEFT is wrapping `child`. DoRA, `modules_to_save` and trainable tokens start from its values.
        if name in ("base_layer", "original_module") and child is not None:
            wrapping.close()
            hardware.trim_heap()
            wrapping.enter_context(gathered(child))

    with (
        register_module_parameter_registration_hook(on_weight),
        register_module_module_registration_hook(on_module),
        ExitStack() as wrapping,
    ):
        yield
    for mark in marks:
        mark.fill_(torch.nan)
    _zeros.cache_clear()


@contextmanager
def gathered(*modules: nn.Module) -> Iterator[None]:
    """Inside, the weights of `modules` are whole, and may be changed or replaced. Every process must enter."""
    places = [
        (owner, name)
        for module in modules
        for owner in module.modules()
        for name, weight in owner.named_parameters(recurse=False)
        if is_cut(weight)
    ]
    make_whole(getattr(owner, name) for owner, name in places)
    yield
    for owner, name in places:
        cut(getattr(owner, name))


@contextmanager
def gathering_in_forward(model: nn.Module) -> Iterator[None]:
    """Inside, a model that is still cut can run forward, with one layer whole at a time."""

    def cut_all(weights: list[nn.Parameter], *_: Any) -> None:
        for weight in weights:
            cut(weight)

    with ExitStack() as hooks:
        for module, weights in sharding.units(model).items():
            own = list(filter(is_cut, weights))
            hooks.enter_context(module.register_forward_pre_hook(lambda *_, own=own: make_whole(own)))
            hooks.enter_context(module.register_forward_hook(functools.partial(cut_all, own), always_call=True))
        yield


def is_cut(weight: Tensor) -> bool:
    return hasattr(weight, "own_rows")


def cut(weight: Any, shown: Tensor | None = None) -> None:
    """Keeps this process's rows of `weight` aside. Reading it now gives NaN or `shown`, and zeros if it is 4-bit."""
    if is_cut(weight) or processes.count() == 1:
        return
    values = weight.data
    weight.own_rows = sharding.rows(values).clone()
    if _is_packed(weight):
        # bitsandbytes' kernels take any tensor for contiguous, and would read past a single element.
        weight.data = _zeros(values.shape, values.dtype, values.device)
    else:
        weight.data = (values.new_full((), torch.nan) if shown is None else shown).expand(values.shape)


def make_whole(weights: Iterable[Any], own_rows_only: bool = False) -> None:
    """Undoes `cut`. With `own_rows_only`, for a reader of nothing else, the other rows stay unset and untouched."""
    for weight in filter(is_cut, weights):
        shard = vars(weight).pop("own_rows")
        is_placeholder = _is_packed(weight) or weight.untyped_storage().nbytes() == weight.element_size()
        # A cast leaves the placeholder's NaN. Other values are the recipe's own, and stay.
        if not is_placeholder and not weight.isnan().all():
            if weight.isnan().any():
                cause = "The recipe has made a weight from one that was already sharded, and got NaN."
                raise InputError(cause, "Make that change beforehand, save the model, and give it as --model.")
        elif own_rows_only and not _is_packed(weight):
            weight.data = weight.new_empty(weight.shape)
            sharding.rows(weight.data).copy_(shard)
        else:
            weight.data = sharding.join(shard, weight.shape).to(weight.dtype)


def _is_packed(weight: Tensor) -> bool:
    return hasattr(weight, "quant_state") or not weight.is_floating_point()


@functools.cache
def _zeros(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=device)

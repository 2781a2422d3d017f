"""FSDP2: shards a model's layers, and makes shards whole again for saving."""

from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from fa2_recipes import hardware, processes
from fa2_recipes.architecture import base_of
from fa2_recipes.precision.policy import four_bit_layers


def shard(model: nn.Module, accelerator: Accelerator, dtype: torch.dtype) -> None:
    """Shards `model` in place.

    Accelerate's own FSDP2 set-up reduces gradients in half precision, and on a CPU it silently runs DDP. So the
    sharding is done here, and accelerate adds autocast, the optimizer's wrapper and loss scaling.
    """
    for _, layer in four_bit_layers(model):
        # FSDP shards floating-point tensors only. The bytes stay as they are.
        layer.weight.data, layer.quant_storage = layer.weight.data.flatten().view(dtype)[:, None], dtype
    everything_trains = all(weight.requires_grad for weight in model.parameters())
    policy = MixedPrecisionPolicy(
        # Whole layers travel in the compute dtype. Beside an adapter they are in it already, or are 4-bit.
        param_dtype=dtype if everything_trains else None,
        reduce_dtype=torch.float32,
        # It would round the rotary tables, which a full fp32 model makes in fp32.
        cast_forward_inputs=False,
    )
    mesh = init_device_mesh(hardware.device().type, (processes.count(),))
    layer_classes = base_of(model)._no_split_modules or ()
    layers = [module for module in model.modules() if type(module).__name__ in layer_classes]
    for module in (*reversed(layers), model):
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    # Marked as prepared, the model gets no DDP wrapper from the Trainer.
    accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)


def whole(value: Any) -> Any:
    """`value` itself, or the whole of a sharded tensor. Every process must ask."""
    if not isinstance(value, DTensor):
        return value
    if not value.placements[0].is_shard(0):
        return value.full_tensor()
    # `full_tensor` crashes when it gathers GPU tensors over gloo, as processes that share a GPU do.
    local, rows = value.to_local().detach(), -(-len(value) // processes.count())
    padded = torch.cat([local, local.new_zeros(rows - len(local), *value.shape[1:])])
    parts = [torch.empty_like(padded) for _ in range(processes.count())]
    dist.all_gather(parts, padded)
    return torch.cat(parts)[: len(value)]


def collected(value: Any) -> Any:
    """Like `whole`, but kept only in the first process's host memory."""
    value = whole(value)
    return (value.detach().cpu() if processes.rank() == 0 else None) if torch.is_tensor(value) else value


def like(weight: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`values`, which are whole, laid out as `weight` is."""
    if isinstance(weight, DTensor) and values.shape == weight.shape:
        return distribute_tensor(values.to(weight.device), weight.device_mesh, weight.placements, src_data_rank=None)
    return values

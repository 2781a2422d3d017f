"""Converts between whole tensors and shards. A shard is one process's run of rows, as FSDP cuts them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from fa2_recipes.inspection import internals
from fa2_recipes.inspection.architecture import base_of
from fa2_recipes.system import processes


def units(model: nn.Module) -> dict[nn.Module, list[nn.Parameter]]:
    """The modules whose weights are gathered together, each with those weights: the layers, and last the model."""
    layer_classes = internals.layer_class_names(base_of(model))
    layers = [module for module in model.modules() if type(module).__name__ in layer_classes]
    found: dict[nn.Module, list[nn.Parameter]] = {}
    taken: set[nn.Parameter] = set()
    for module in (*reversed(layers), model):
        found[module] = [weight for weight in module.parameters() if weight not in taken]
        taken.update(found[module])
    return found


def rows(tensor: Tensor, rank: int | None = None) -> Tensor:
    """A view of the rows that one process keeps, by default this one. The last processes may get none."""
    count, rank = -(-len(tensor) // processes.count()), processes.rank() if rank is None else rank
    return tensor[rank * count : (rank + 1) * count]


def join(shard: Tensor, shape: torch.Size) -> Tensor:
    """The whole tensor of which each process gives its `rows`."""
    joined = shard.new_empty(shape)
    rows(joined).copy_(shard)
    # Broadcasts, because all_gather takes a second buffer, and DTensor's crashes on GPU tensors over gloo.
    for rank in range(processes.count()):
        if processes.count() > 1 and len(part := rows(joined, rank)):
            dist.broadcast(part, rank)
    return joined


def whole(value: Any) -> Any:
    """`value` itself, or the whole of a sharded tensor. Every process must ask."""
    if not isinstance(value, DTensor):
        return value
    if not value.placements[0].is_shard(0):
        return value.full_tensor()
    return join(value.to_local().detach(), value.shape)


def like(weight: Tensor, values: Tensor) -> Tensor:
    """`values`, which are whole, laid out as `weight` is."""
    if isinstance(weight, DTensor) and values.shape == weight.shape:
        return distribute_tensor(values.to(weight.device), weight.device_mesh, weight.placements, src_data_rank=None)
    return values

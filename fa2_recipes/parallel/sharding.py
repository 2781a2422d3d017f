"""Converts between whole tensors and the shards that FSDP keeps."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, distribute_tensor

from fa2_recipes import processes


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

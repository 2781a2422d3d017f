"""Which path a model takes, and how much memory it needs there. `plan` and the trainers both ask here."""

from dataclasses import dataclass

import torch
from datasets import Dataset
from torch import nn

from fa2_recipes.architecture import base_of
from fa2_recipes.attention.interface import packing_obstacle
from fa2_recipes.config import TrainConfig
from fa2_recipes.config.objective import Objective
from fa2_recipes.execution import footprint, memory
from fa2_recipes.fused.coverage import fusing_obstacle


@dataclass(frozen=True)
class Route:
    path: footprint.Path
    reason: str

    def __str__(self) -> str:
        name = {"fused": "packed rows, fused layers", "packed": "packed rows", "padded": "stock TRL, padded rows"}
        return f"{name[self.path]}: {self.reason}"


def choose(model: nn.Module, config: TrainConfig, objective: Objective) -> Route:
    if not config.fast:
        return Route("padded", "--fast is false")
    if objective.head == "score":
        return Route("padded", "the score head pools whole rows")
    if obstacle := packing_obstacle(base_of(model)):
        return Route("padded", f"the model cannot be packed safely, as {obstacle}")
    if obstacle := fusing_obstacle(model, base_of(model), config.strategy):
        return Route("packed", obstacle)
    return Route("fused", "they cover this model and its adapter")


def needs(
    model: nn.Module,
    config: TrainConfig,
    objective: Objective,
    path: footprint.Path,
    dtype: torch.dtype,
    datasets: list[Dataset],
    processes: int,
) -> tuple[footprint.Footprint, memory.Workload]:
    workload = memory.Workload(datasets, config.batch_size, processes, packed=path != "padded")
    # DPO keeps the adapter's first values, and DDP keeps buckets of gradients.
    copies = (objective.needs_reference and keeps_start(config)) + (processes > 1 and config.strategy == "ddp")
    return footprint.measure(
        model,
        path=path,
        dtype=dtype,
        quantized=config.method == "qlora",
        keys_per_token=workload.keys_per_token,
        copies=copies,
        weight_shards=processes if config.strategy in ("fsdp", "zero3") else 1,
        state_shards=processes if config.strategy != "ddp" else 1,
    ), workload


def keeps_start(config: TrainConfig) -> bool:
    """Whether DPO can keep the first values of what trains, and so compute its reference a step at a time."""
    return config.method != "full" and config.strategy == "ddp"

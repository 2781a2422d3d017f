"""Refuses a run that cannot fit in memory, before its weights are fetched."""

from datasets import Dataset

from fa2_recipes.config import TrainConfig
from fa2_recipes.config.objective import Objective
from fa2_recipes.config.train import parse_size
from fa2_recipes.execution import memory, route
from fa2_recipes.execution.workload import has_images
from fa2_recipes.models.loading import trainable_skeleton
from fa2_recipes.precision.policy import to_plan_with
from fa2_recipes.system import hardware, processes


def check_memory(
    config: TrainConfig, objective: Objective, datasets: list[Dataset], count: memory.Needs = memory.needs
) -> None:
    model = trainable_skeleton(config, objective.head)
    dtype = to_plan_with(config.precision)
    way = route.choose(model, route.ForwardSettings.of(config, objective, images=has_images(datasets)), dtype)
    needs = count(model, config, objective, way, dtype, datasets, processes.count())
    budget = parse_size(config.max_memory) if config.max_memory else min(processes.gather(hardware.available_memory()))
    host = min(processes.gather(hardware.offload_memory()))
    if budget < memory.least(*needs, host):
        raise memory.too_little(*needs, budget, host)

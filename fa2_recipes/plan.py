"""Show the memory that a run needs and the settings that it would choose. Loads no weights and needs no GPU.

python -m fa2_recipes.plan --model Qwen/Qwen2.5-14B-Instruct --data chats.jsonl --max_memory 24GiB
"""

import importlib
from dataclasses import dataclass, fields, replace
from typing import Literal

from fa2_recipes import cli, distill, dpo, grpo, kto
from fa2_recipes.config import TrainConfig, recipes
from fa2_recipes.config.model import check_again
from fa2_recipes.config.objective import Objective
from fa2_recipes.config.train import parse_size
from fa2_recipes.errors import InputError, require
from fa2_recipes.terminal import console

_CARDS = ("16GiB", "24GiB", "48GiB", "80GiB")


@dataclass(kw_only=True)
class Config(dpo.Config, grpo.Config, distill.Config, objective=Objective("plan", rows="sft")):
    """It takes every recipe's flags, so a training command or its YAML file can be planned as it stands.

    The Config of the recipe that is planned checks them.
    """

    task: recipes.Name = "sft"
    """The recipe to plan."""
    loss_type: tuple[Literal[dpo.Loss, kto.Loss, grpo.Loss], ...] = ("sigmoid",)  # type: ignore[assignment]
    """As in dpo, kto or grpo."""
    desirable_weight: float | None = None
    """As in kto."""
    undesirable_weight: float | None = None
    """As in kto."""
    processes: int = 1
    """The number of GPUs."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.processes > 0, f"--processes is {self.processes}.", "Give a number above 0.")


def _recipe(config: Config) -> TrainConfig:
    """The flags as the recipe would have them, with its own defaults and checks."""
    recipe = importlib.import_module(f"fa2_recipes.{config.task}").Config
    defaults, flags = {one.name: one.default for one in fields(config)}, {}
    for one in (one for one in fields(recipe) if one.name in defaults):
        value, default = getattr(config, one.name), defaults[one.name]
        if one.default == default or one.name in config.typed_flags or value != default:
            # dpo adds up several losses, and the other recipes take one.
            flags[one.name] = " ".join(value) if one.name == "loss_type" else value
    own = {"task", "processes", *(one.name for one in fields(recipe))}
    if foreign := [f"--{name}" for name in defaults if name not in own and getattr(config, name) != defaults[name]]:
        cause = f"The plan is for {config.task}, which has no {', '.join(foreign)}."
        raise InputError(cause, "Name the recipe with --task, or leave these flags out.")
    planned = recipe(**flags)
    planned.borrows_max_length = config.borrows_max_length
    return planned


def main(config: Config) -> None:
    check_again(config)
    recipe = _recipe(config)

    from fa2_recipes import data
    from fa2_recipes.execution import memory, route
    from fa2_recipes.execution.workload import has_images
    from fa2_recipes.models.loading import trainable_skeleton
    from fa2_recipes.objectives.rollouts import require_room
    from fa2_recipes.precision.policy import to_plan_with
    from fa2_recipes.runs import count_tools
    from fa2_recipes.runs.rewards import RowRewards
    from fa2_recipes.system import hardware
    from fa2_recipes.trained.teacher import Teacher

    objective = recipe.recipe_objective.under(recipe)
    count_tools(recipe)
    rows = data.prepare(recipe, objective.rows)
    model = trainable_skeleton(recipe, objective.head)
    dtype = to_plan_with(config.precision)
    datasets = [dataset for dataset in (rows.train, rows.eval) if dataset is not None]
    way = route.choose(model, route.ForwardSettings.of(recipe, objective, images=has_images(datasets)), dtype)
    console.say("path", str(way))
    if config.tools or config.environment:
        objective = replace(objective, tool_tokens=RowRewards((), rows, recipe).tool_tokens)
    if objective.answers:
        require_room(model, datasets, objective.answer_tokens, objective.tool_tokens)
    needs = Teacher(recipe, rows).needs if objective.needs_teacher else memory.needs
    footprint, workload = needs(model, recipe, objective, way, dtype, datasets, config.processes)
    least = memory.least(footprint, workload)
    parts = {
        "weights" + ", with the teacher's" * objective.needs_teacher: footprint.weights,
        **({"of which the vision tower": footprint.tower.weights} if footprint.tower.weights else {}),
        "gradients and optimizer state": footprint.state,
        "buffers and the longest row, at the least": least - footprint.weights - footprint.state,
        "the smallest --max_memory that works": least,
    }
    if footprint.step_cache:
        parts["the cache for all answers of a step, which is freed for training"] = footprint.step_cache
    console.table("Memory per GPU", ("what", "size"), [(n, memory.gib(b)) for n, b in parts.items()], stderr=False)

    budgets = [parse_size(size) for size in ([config.max_memory] if config.max_memory else _CARDS)]
    if not config.max_memory and hardware.device().type == "cuda":
        budgets = [hardware.available_memory()]
    choices = []
    for budget in budgets:
        if budget < least and len(budgets) > 1:
            choices.append((memory.gib(budget), "", "does not fit"))
        else:
            plan = memory.choose(footprint, workload, budget)
            choices.append((memory.gib(budget), memory.gib(plan.highest(workload)), plan.describe(workload)))
    console.table("What a run would choose", ("budget", "peak", "settings"), choices, stderr=False)


if __name__ == "__main__":
    cli.run(main, Config)

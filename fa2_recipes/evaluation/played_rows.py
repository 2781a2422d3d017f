"""Plays an episode for each row that is scored, and grades it while its environment is open."""

import shlex
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from fa2_recipes.config.episode_flags import EpisodeFlags, words_of
from fa2_recipes.config.fields import key_values
from fa2_recipes.errors import InputError
from fa2_recipes.evaluation.grading import Graded, Grader, samples
from fa2_recipes.evaluation.metrics.metric import Metric, of_environment
from fa2_recipes.generation.engine import Engine
from fa2_recipes.objectives.rollouts import own_episodes
from fa2_recipes.rollouts.equipment import Equipment
from fa2_recipes.rollouts.playing import Player, Rules, jointly
from fa2_recipes.system import processes
from fa2_recipes.terminal import console
from fa2_recipes.trained.saved import SavedModel

_MOST_AT_ONCE = 256
"""The most environments that are open together."""


def equipment_for(runs: Sequence[SavedModel], config: Any, here: bool = False) -> Equipment | None:
    """What the flags in `config` name, with the first run's limits as defaults. No other file is imported."""
    flags = EpisodeFlags.of(config)
    for run in runs:
        if lacking := lacks(run, flags):
            console.warn(f"{run.name} was trained with {lacking}, and answers here without that")
    return Equipment.of(flags, runs[0].flags, here)


def lacks(run: SavedModel, flags: EpisodeFlags) -> str:
    """What the run was trained with and `flags` leave out, or ""."""
    missing = {name: run.flags.get(name) for name in ("tools", "environment") if not getattr(flags, name)}
    was_given = len(missing) == 2 and run.record.get("results", {}).get("plays_episodes")
    return shlex.join(words_of(missing)) or "tools or an environment" * bool(was_given)


def require_environment(run: SavedModel, flags: EpisodeFlags) -> None:
    """A run's own tasks cannot be answered without their environment."""
    if run.record.get("data", {}).get("has_environment") and not flags.environment:
        fix = f"Name it again, as no file is imported unasked: {lacks(run, flags)}. Or give other rows with --data."
        raise InputError(f"The rows that {run.name} held out are the tasks of an environment.", fix)


def rounds_of_calls(run: SavedModel) -> int | None:
    given = key_values("trainer_args", run.flags.get("trainer_args", ())).get("max_tool_calling_iterations", "")
    return int(given) if given.isdecimal() else None


def with_rewards(metrics: Sequence[Metric], equipment: Equipment | None) -> list[Metric]:
    """`metrics`, and the reward that each environment gives."""
    own = [of_environment(name) for name in equipment.rewards] if equipment else []
    for twice in {metric.name for metric in own} & {metric.name for metric in metrics}:
        raise InputError(f"The name {twice} is taken by the environment's reward.", "Rename the function.")
    return [*metrics, *own]


def readers(metrics: Sequence[Metric], equipment: Equipment | None) -> list[Metric]:
    """All that can ask for a row's columns."""
    return [*metrics, *([Metric("--environment", lambda _: [], reads=equipment.reads)] if equipment else [])]


def graded(player: Player, engine: Engine, grader: Grader, rules: Rules, label: str, seed: int) -> Graded:
    """Of this process's share of the questions, which is every Nth."""
    count, found = grader.generations, Graded()
    size = max(_MOST_AT_ONCE // count, 1) * processes.count()
    for first in range(0, len(grader.questions), size):
        places = range(len(grader.questions))[first + processes.rank() : first + size : processes.count()]
        some = grader.of_some([at in places for at in range(first + size)])
        asked = [question for question in some.questions for _ in range(count)]
        seeds = [(seed, at, answer) for at in places for answer in range(count)]
        with player.equipment.stage() as stage:
            episodes = own_episodes(engine, player, stage, label, asked, rules, seeds)
            found += jointly(engine, lambda: some.grade(episodes) if episodes else [])  # noqa: B023 (called at once)
    return found


def figures(rows: Graded) -> dict[str, Any]:
    """The means over the episodes. There are none for plain answers."""
    turns = [one["episode"]["turns"] for row in rows for one in samples(row) if "episode" in one]
    counts = {
        "episode_turns": lambda turn: turn["role"] == "assistant",
        "episode_calls": lambda turn: turn["role"] == "tool",
        "episode_failed_calls": lambda turn: turn.get("failed", False),
    }
    return {name: {"value": fmean(sum(map(is_one, own)) for own in turns)} for name, is_one in counts.items() if turns}

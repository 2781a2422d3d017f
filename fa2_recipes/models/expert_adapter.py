"""Decides whether a new adapter covers the experts of a mixture of experts, and with what rank and scale."""

import math
import re
from collections.abc import Iterable
from typing import Any

from transformers import PreTrainedModel

from fa2_recipes.config import TrainConfig
from fa2_recipes.errors import require
from fa2_recipes.models import experts
from fa2_recipes.terminal import console

TARGET = "experts"
"""The word in --lora_target_modules that names the stacks of experts."""


def check(config: TrainConfig) -> None:
    """Raises if --lora_expert_r is given to a run that makes no new adapter for experts."""
    cause, fix = f"--lora_expert_r is {config.lora_expert_r}, but", "Leave it out."
    if config.lora_expert_r:
        require(config.chosen_method.has_adapter, f"{cause} --method full trains no adapter.", fix)
        require(not config.adapter, f"{cause} --adapter keeps its own ranks.", fix)
        require(not config.trains_experts_whole, f"{cause} --lora_modules_to_save trains the experts whole.", fix)


def fields(config: TrainConfig, skeleton: PreTrainedModel, targets: list[str]) -> dict[str, Any]:
    """The fields of PEFT's `LoraConfig` that adapt the experts, or none. Raises if the flags cannot take effect."""
    stacks = sorted({".".join(name.split(".")[-2:]) for name, _ in experts.all_stacks(skeleton)})
    is_named = bool(stacks) and TARGET in targets
    is_targeted = is_named or (bool(stacks) and "all-linear" in targets)
    if config.lora_expert_r:
        cause = f"--lora_expert_r is {config.lora_expert_r}, but"
        require(bool(stacks), f"{cause} this model has no stacks of experts.", "Leave it out.")
        require(is_targeted, f"{cause} --lora_target_modules leaves the experts out.", f"Add `{TARGET}` to that list.")
    if config.lora_expert_r == 0:
        cause = "--lora_target_modules names the experts, and --lora_expert_r 0 leaves them out."
        require(not is_named, cause, "Drop one of the two.")
        return {}
    if any(is_inside(name, config.lora_modules_to_save) for name, _ in experts.all_stacks(skeleton)):
        cause = "--lora_target_modules names the experts, and --lora_modules_to_save trains them whole."
        require(not is_named, cause, "Drop one of the two.")
        return {}
    if flag := is_targeted and _obstacle(config):
        fix = f"Leave {flag} out, or keep the adapter off the experts with --lora_expert_r 0."
        require(not (is_named or config.lora_expert_r), f"PEFT cannot apply {flag} to experts.", fix)
    if flag or not is_targeted:
        return {}
    rank = config.lora_expert_r or max(1, config.lora_r // (experts.active(skeleton.config.get_text_config()) or 1))
    share = rank / config.lora_r
    alpha = config.lora_alpha * (math.sqrt(share) if config.use_rslora else share)
    # PEFT may add patterns that begin with a dot. The first that matches counts, and they are saved sorted.
    pattern = f"({'|'.join(map(re.escape, stacks))})"
    return {"target_parameters": stacks, "rank_pattern": {pattern: rank}, "alpha_pattern": {pattern: alpha}}


def is_ruled_out(config: TrainConfig) -> bool:
    """Whether the flags allow no adapter on experts."""
    return config.lora_expert_r == 0 or config.trains_experts_whole or _obstacle(config) is not None


def is_inside(name: str, modules: Iterable[str]) -> bool:
    """Whether `name` is, or lies in, one of `modules`. Those are given by the ends of their names."""
    return any(f".{module}." in f".{name}." for module in modules)


def explain(config: TrainConfig, model: Any) -> None:
    """Says what adapter the experts of `model` have got."""
    stacks = [stack for _, stack in experts.all_stacks(model)]
    if not stacks or not config.chosen_method.has_adapter or any(stack.weight.requires_grad for stack in stacks):
        return
    is_wanted = (
        config.lora_expert_r is None and not config.adapter and "all-linear" in ",".join(config.lora_target_modules)
    )
    if ranks := sorted({stack.adapter.r["default"] for stack in stacks if stack.adapter}):
        console.say("experts", f"each has an adapter of rank {' or '.join(map(str, ranks))}")
    elif (flag := _obstacle(config)) and is_wanted:
        console.warn(
            f"the experts get no adapter, because PEFT cannot apply {flag} to them. "
            f"Leave {flag} out to train them too, or confirm with --lora_expert_r 0"
        )
    else:
        console.say("experts", "they have no adapter")


def _obstacle(config: TrainConfig) -> str | None:
    return "--use_dora" if config.use_dora else "--lora_dropout" if config.lora_dropout else None

"""Tries the optimizer and the schedule on one small layer.

The Trainer makes them only as it starts, by when --overwrite has removed the earlier run.
"""

import copy
import math
from typing import Any

import torch
from transformers import Trainer, get_scheduler
from transformers.trainer_optimizer import is_optimizer_factory

from fa2_recipes.system import hardware

# What TRL, transformers and the optimizers' libraries raise for a setting that they cannot use.
REFUSALS = (ValueError, TypeError, LookupError, ArithmeticError, AssertionError, ImportError, RuntimeError)


def take_a_step(args: Any, steps: int) -> None:
    """Raises one of REFUSALS unless TRL's config `args` gives a finite update, and a schedule over `steps` steps."""
    # bitsandbytes keeps the state of fewer than 4,096 weights in 32 bits, and would not try its 8-bit code.
    model = torch.nn.Sequential(torch.nn.Linear(64, 64, device=hardware.device()))
    optimizer_class, options = Trainer.get_optimizer_cls_and_kwargs(args, model)
    if is_optimizer_factory(optimizer_class):
        optimizer = optimizer_class()(model, **options)
    else:
        weights = options.pop("params", None) or options.pop("model", None) or model.parameters()
        optimizer = optimizer_class(weights, **options)
    if hasattr(optimizer, "train"):
        optimizer.train()
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise ValueError("the optimizer's first step gives weights that are not finite")
    warmup = args.get_warmup_steps(steps)
    schedule = get_scheduler(args.lr_scheduler_type, optimizer, warmup, steps, args.lr_scheduler_kwargs)
    for factor in getattr(schedule, "lr_lambdas", ()):
        for step in (warmup, *range(0, steps, max(1, steps // 100)), steps):
            if not 0 <= factor(step) < math.inf:
                raise ValueError(f"the schedule scales the learning rate by {factor(step)} at step {step}")


def unread_optim_args(args: Any) -> list[str]:
    """The KEY=VALUE pairs of `optim_args` without which transformers makes the same optimizer."""

    def optimizer_with(pairs: list[str]) -> str:
        other = copy.copy(args)
        other.optim_args = ",".join(pairs)
        return repr(Trainer.get_optimizer_cls_and_kwargs(other, torch.nn.Sequential(torch.nn.Linear(1, 1))))

    pairs = args.optim_args.split(",") if args.optim_args else []
    return [pair for pair in pairs if optimizer_with([one for one in pairs if one != pair]) == optimizer_with(pairs)]

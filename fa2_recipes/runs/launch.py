"""Joins the processes that a launcher has started."""

import os
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from accelerate import PartialState
from transformers import TrainingArguments

from fa2_recipes import parallel
from fa2_recipes.config import TrainConfig
from fa2_recipes.config.fields import key_values
from fa2_recipes.errors import InputError
from fa2_recipes.system import hardware, processes
from fa2_recipes.terminal import console


def join(config: TrainConfig) -> bool:
    """Refuses a launch that does not suit `--strategy`. Returns whether it made the process group."""
    hardware.avoid_fragmentation()
    if any(os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("FSDP", "DEEPSPEED")):
        cause = "The launcher sets up FSDP or DeepSpeed itself, which would not keep the precision rule."
        raise InputError(cause, "Launch with `accelerate launch --multi_gpu` or torchrun, and give --strategy.")
    strategy, backend = parallel.named(config.strategy), processes.backend()
    strategy.check()
    if backend is None:
        if strategy.shards_state:
            fix = "Start it with `torchrun --nproc_per_node N -m fa2_recipes.RECIPE ...`."
            raise InputError(f"--strategy {config.strategy} needs a launcher.", fix)
        if torch.cuda.device_count() > 1:
            console.say("processes", f"one, on the first of {torch.cuda.device_count()} GPUs; torchrun uses them all")
        return False
    if hardware.device().type == "cuda":
        torch.cuda.set_device(hardware.device())
        if backend == "gloo":
            # Without this, accelerate tells DDP that process N has GPU N, though they share.
            os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"
    # Accelerate passes this argument on, under the only name that PyTorch 2.11 knows.
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
    is_new, timeout = not dist.is_initialized(), _timeout(config)
    PartialState(cpu=hardware.device().type == "cpu", backend=backend, timeout=timeout)
    console.say("processes", f"{processes.count()}, with {config.strategy} over {backend}")
    return is_new


def _timeout(config: TrainConfig) -> timedelta:
    """How long a process waits for the others. The Trainer would set this too late, when the group exists."""
    text = key_values("trainer_args", config.trainer_args).get("ddp_timeout", str(TrainingArguments.ddp_timeout))
    if not text.isdecimal() or int(text) == 0:
        raise InputError(f"ddp_timeout is {text}.", "Give a whole number of seconds, above 0.")
    return timedelta(seconds=int(text))

"""The fields of TRL's config: our defaults, then the recipe's, then `--trainer_args`."""

import dataclasses
import json
import math
import typing
from pathlib import Path
from typing import Any

import torch
from pydantic import PydanticSchemaGenerationError, TypeAdapter, ValidationError
from transformers import Trainer, get_scheduler
from transformers.integrations import get_available_reporting_integrations

from fa2_recipes import cli, hardware, processes
from fa2_recipes.config import TrainConfig
from fa2_recipes.data import Prepared
from fa2_recipes.errors import InputError, did_you_mean, first_line
from fa2_recipes.precision.policy import PURE_HALF

_REFUSED = {
    f"It would break the precision rule, which has no pure half-precision mode. {PURE_HALF} Use --precision.": (
        "bf16 fp16 bf16_full_eval fp16_full_eval model_init_kwargs accelerator_config"
    ),
    "It is chosen from the memory budget. Set --batch_size and --max_memory.": (
        "per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps auto_find_batch_size "
        "gradient_checkpointing gradient_checkpointing_kwargs activation_checkpointing activation_checkpointing_kwargs "
        "activation_offloading average_tokens_across_devices dataloader_drop_last"
    ),
    "Packing and kernels are chosen by --fast and --attention.": (
        "packing packing_strategy eval_packing padding_free use_liger_kernel liger_kernel_config torch_compile "
        "torch_compile_backend torch_compile_mode use_cpu"
    ),
    "Use --strategy.": "fsdp fsdp_config deepspeed parallelism_config",
    "The rows are prepared before TRL sees them. See --chat_template, --train_on, --columns and --max_length.": (
        "chat_template_path dataset_text_field dataset_kwargs eos_token truncation_mode completion_only_loss "
        "assistant_only_loss shuffle_dataset"
    ),
    "The reference is the model at its start, and is computed once for each pair.": (
        "precompute_ref_log_probs precompute_ref_batch_size sync_ref_model"
    ),
    "The run looks after its checkpoints and logs every step itself. See --save_steps.": (
        "resume_from_checkpoint save_only_model save_on_each_node ignore_data_skip enable_jit_checkpoint "
        "load_best_model_at_end logging_nan_inf_filter logging_strategy logging_steps include_num_input_tokens_seen"
    ),
    "It needs whole logits or padded rows, which the trainers do not make.": (
        "label_smoothing_factor neftune_noise_alpha"
    ),
    "Optimizers that update layer by layer step before the guards have seen the gradients.": "optim_target_modules",
    "Upload the finished folder with `hf upload`.": "push_to_hub hub_token",
}
# Changing one of these changes no weight.
ONLY_LOGGING = {
    *("run_name", "project", "log_level", "log_level_replica", "log_on_each_node", "disable_tqdm", "ddp_timeout"),
    *("eval_strategy", "eval_steps", "eval_delay", "eval_on_start", "save_strategy", "save_total_limit"),
}


def build(config: TrainConfig, folder: Path, config_class: type, own: dict[str, Any], rows: Prepared) -> dict[str, Any]:
    _check_trackers(config.report_to)
    evaluates = rows.eval is not None
    per_epoch = -(-len(rows.train) // config.batch_size)
    steps = config.max_steps if config.max_steps > 0 else math.ceil(config.num_train_epochs * per_epoch)
    settings: dict[str, Any] = {
        "output_dir": str(folder),
        "seed": config.seed,
        "num_train_epochs": config.num_train_epochs,
        "max_steps": config.max_steps,
        "lr_scheduler_type": "cosine",
        # Rounded down, since a warm-up's first step has a rate of 0 and a short run cannot spare it.
        "warmup_steps": int(0.03 * steps),
        # A batch is one whole step. The trainer splits it, and picks what to recompute.
        "per_device_train_batch_size": config.batch_size,
        "per_device_eval_batch_size": config.batch_size,
        "activation_checkpointing": False,
        "max_length": None,
        # No autocast until step 3 of the recipe asks for it.
        "bf16": False,
        "use_cpu": hardware.device().type == "cpu",
        "ddp_backend": processes.backend(),
        "ddp_broadcast_buffers": False,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        "report_to": list(config.report_to),
        "eval_on_start": evaluates,
        "eval_strategy": "steps" if evaluates else "no",
        "eval_steps": -(-steps // 4) if evaluates else None,
        "save_strategy": "steps" if config.save_steps else "no",
        "save_steps": config.save_steps or 500,
        "save_total_limit": 2,
    }
    settings |= own | _trainer_args(config, config_class)
    if not evaluates and (settings["eval_on_start"] or settings["eval_strategy"] != "no"):
        raise InputError("--trainer_args asks for evaluation, but no rows are held out.", "Give --eval_data.")
    if settings.get("beta", 1) <= 0:
        raise InputError(f"--beta is {settings['beta']}.", "Give a number above 0.")
    try:
        _try_out(config_class(**settings))
    except (ValueError, TypeError, ImportError) as error:
        raise InputError(f"TRL refuses these settings: {first_line(error)}", "Check --trainer_args.") from error
    return settings


def _try_out(args: Any) -> None:
    """The Trainer makes its optimizer and schedule only as it starts, after --overwrite has removed the earlier run."""
    model = torch.nn.Sequential(torch.nn.Linear(1, 1))
    Trainer.get_optimizer_cls_and_kwargs(args, model)
    optimizer = torch.optim.SGD(model.parameters(), args.learning_rate)
    get_scheduler(args.lr_scheduler_type, optimizer, 1, 2, args.lr_scheduler_kwargs)


def _trainer_args(config: TrainConfig, config_class: type) -> dict[str, Any]:
    types = {field.name: field.type for field in dataclasses.fields(config_class) if field.init}
    flags = {field.name for field in dataclasses.fields(config)}
    values = {}
    for key, text in cli.key_values("trainer_args", config.trainer_args).items():
        if key not in types:
            fix = did_you_mean(key, types) or f"TRL's documentation of {config_class.__name__} lists its fields."
            raise InputError(f"--trainer_args names {key!r}, which {config_class.__name__} does not have.", fix)
        if key in flags:
            raise InputError(f"--trainer_args names {key}, which is a flag.", f"Write --{key} {text}.")
        for reason, keys in _REFUSED.items():
            if key in keys.split():
                raise InputError(f"--trainer_args {key}={text} is refused.", reason)
        values[key] = _value(key, text, types[key])
    if values.get("train_sampling_strategy", "random") not in ("random", "sequential"):
        raise InputError("That train_sampling_strategy only saves padding.", "Take random or sequential.")
    return values


def _value(key: str, text: str, kind: Any) -> Any:
    """`text` read as JSON if the field's type takes that, and else as it stands."""
    try:
        readings = [json.loads(text.lower().replace("none", "null") if text.isalpha() else text), text]
    except ValueError:
        readings = [text]
    try:
        adapter = TypeAdapter(str if str in typing.get_args(kind) and readings[0] == text else kind)
    except PydanticSchemaGenerationError:
        return readings[0]
    for reading in readings:
        try:
            return adapter.validate_python(reading)
        except ValidationError as error:
            problem = error.errors()[0]["msg"]
    raise InputError(f"--trainer_args {key}={text} has the wrong type.", f"{problem}.")


def _check_trackers(names: tuple[str, ...]) -> None:
    if missing := set(names) - {"none"} and set(names) - {"none", *get_available_reporting_integrations()}:
        name = min(missing)
        raise InputError(f"--report_to {name} is unknown or not installed.", f"Run `pip install {name}`.")

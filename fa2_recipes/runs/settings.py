"""The fields of TRL's config: our defaults, then the recipe's, then `--trainer_args`."""

import copy
import dataclasses
import inspect
import json
import math
import typing
from pathlib import Path
from typing import Any

from pydantic import PydanticSchemaGenerationError, TypeAdapter, ValidationError
from transformers.integrations import INTEGRATION_TO_CALLBACK, get_available_reporting_integrations

from fa2_recipes.config import Objective, TrainConfig, trl_fields
from fa2_recipes.config.fields import key_values
from fa2_recipes.config.lora import LoraFlags
from fa2_recipes.data import Prepared
from fa2_recipes.errors import InputError, all_at_once, did_you_mean, refusing
from fa2_recipes.lookup import adapter_files, hub
from fa2_recipes.runs import rehearsal
from fa2_recipes.system import hardware, processes
from fa2_recipes.terminal import console

# TRL checks these choices only once it trains.
_CHOICES = {
    "train_sampling_strategy": ("random", "sequential"),
    "scale_rewards": ("group", "batch", "none", "true", "false"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
    "importance_sampling_level": ("token", "sequence"),
    "f_divergence_type": ("reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"),
    **dict.fromkeys(
        ("log_level", "log_level_replica"), ("passive", "detail", "debug", "info", "warning", "error", "critical")
    ),
}
_SMOOTHED = ("robust", "udpo", "aot", "aot_unpaired", "exo_pair", "simpo")
# Changing one of these changes no weight.
ONLY_LOGGING = {
    *("run_name", "project", "log_level", "log_level_replica", "log_on_each_node", "disable_tqdm", "ddp_timeout"),
    *("eval_strategy", "eval_steps", "eval_delay", "eval_on_start", "save_strategy", "save_total_limit"),
    *("log_completions", "num_completions_to_print"),
}


def build(config: TrainConfig, folder: Path, config_class: type, own: dict[str, Any], rows: Prepared) -> dict[str, Any]:
    """The fields for `config_class`, checked so far that training with them can begin."""
    given, evaluates = own | _trainer_args(config, config_class), rows.eval is not None
    objective = _checked_objective(config, config_class, given)
    per_epoch = -(-len(rows.train) // objective.rows_per_step(config.batch_size)) * given.get("num_iterations", 1)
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
        **({"max_length": None} if hasattr(config_class, "max_length") else {}),
        # No autocast until step 3 of the recipe asks for it.
        "bf16": False,
        "use_cpu": hardware.device().type == "cpu",
        "ddp_backend": processes.backend(),
        "ddp_broadcast_buffers": False,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        "report_to": _trackers(config.report_to),
        "eval_on_start": evaluates,
        "eval_strategy": "steps" if evaluates else "no",
        "eval_steps": -(-steps // 4) if evaluates else None,
        "save_strategy": "steps" if config.save_steps else "no",
        "save_steps": config.save_steps or 500,
        "save_total_limit": 2,
    }
    settings |= given | _round_size(config, given)
    # TRL wants whole groups in it. The trainer makes its evaluation steps itself.
    settings["per_device_eval_batch_size"] *= settings.get("num_generations_eval") or 1
    if settings["eval_strategy"] == "no" and "eval_on_start" not in given:
        settings["eval_on_start"] = False
    # The run picks its best weights itself. These two features of the Trainer need to know the metric as well.
    if settings["save_strategy"] == "best" or settings["lr_scheduler_type"] in ("reduce_lr_on_plateau", "greedy"):
        settings.setdefault("metric_for_best_model", f"eval_{config.best_metric}")
        settings.setdefault("greater_is_better", config.best_is_greatest)
    if not evaluates and (settings["eval_on_start"] or settings["eval_strategy"] != "no"):
        raise InputError("The settings ask for evaluation, but no rows are held out.", "Give --eval_data.")
    if (flag := config.flag_that_needs_evaluations) and settings["eval_strategy"] == "no":
        raise InputError(f"--{flag} needs evaluations, and --eval_strategy is no.", "Leave one of them out.")
    for key, value in given.items():
        if not (key == "beta" and value == 0 and objective.answer_tokens):  # GRPO and distillation take 0.
            trl_fields.check_numbers(key, value, key)
        if key in _CHOICES and str(value).lower() not in _CHOICES[key]:
            raise InputError(f"{key} is {value!r}.", f"Give one of: {', '.join(_CHOICES[key])}.")
    fix = f"Check {', '.join(given) or '--trainer_args'}."
    with refusing("TRL refuses these settings", fix, rehearsal.REFUSALS):
        rehearsal.take_a_step(config_class(**settings), steps)
    return settings


def _round_size(config: TrainConfig, given: dict[str, Any]) -> dict[str, Any]:
    """Turns generation_batch_size into steps. TRL would count --batch_size once for each process."""
    if not (size := given.get("generation_batch_size")):
        return {}
    steps, cause = size // config.batch_size, f"generation_batch_size is {size}"
    if size % config.batch_size:
        raise InputError(f"{cause}, and a step takes {config.batch_size} answers.", "Give a multiple of --batch_size.")
    if given.get("steps_per_generation") not in (None, steps):
        raise InputError(f"{cause}, which makes steps_per_generation {steps}.", "Give only one of the two.")
    return {"generation_batch_size": None, "steps_per_generation": steps}


def _checked_objective(config: TrainConfig, config_class: type, given: dict[str, Any]) -> Objective:
    """Checks the values that TRL will get. A copied recipe may have dropped or renamed the flags for them."""
    objective, effective = config.recipe_objective, copy.copy(config)
    defaults = {name: getattr(config_class, name) for name in objective.flags if hasattr(config_class, name)}
    vars(effective).update(defaults | vars(config) | {name: given[name] for name in objective.flags if name in given})
    objective.check(effective)
    return objective.under(effective)


def refuse_unread(args: Any) -> None:
    """Refuses the fields of TRL's config `args` that its loss or its optimizer would not read."""
    if getattr(args, "label_smoothing", 0) and not set(args.loss_type) & set(_SMOOTHED):
        cause = f"--loss_type {' '.join(args.loss_type)} does not use --label_smoothing."
        raise InputError(cause, f"Leave it out, or take one of: {', '.join(_SMOOTHED)}.")
    if unread := rehearsal.unread_optim_args(args):
        raise InputError(f"--optim {args.optim.value} does not read --optim_args {','.join(unread)}.", "Leave it out.")


def refuse_contradictions(config: TrainConfig) -> None:
    """Refuses the LoRA flags of the command line that ask for another adapter than the run will have.

    Those of a file are passed over, since --method or --adapter may be meant to overrule it.
    """
    if config.chosen_method.has_adapter and not config.adapter:
        return
    stored = hub.adapter_settings(config.adapter) if config.adapter else {}
    if config.adapter and config.train_vision:
        stored = stored | {"train_vision": adapter_files.has_vision(config.adapter)}
    reason = "--adapter keeps its own settings" if config.adapter else "--method full trains no adapter"
    merge = " For an adapter of another shape, `merge` this one and give the result as --model."
    for name in sorted(config.command_flags & inspect.get_annotations(LoraFlags).keys()):
        value, own = getattr(config, name), stored.get(name, stored.get(name.removeprefix("lora_")))
        if isinstance(value, tuple):
            layers = f"all-linear {own} {stored.get('target_parameters')}" if stored else ""
            is_met = all(part in layers for word in value for part in word.split(","))
        else:
            is_met = (value or None) == (own or None)
        if not is_met:
            raise InputError(f"--{name} cannot take effect: {reason}.", "Leave it out." + merge * bool(stored))


def pass_over(config: TrainConfig, config_class: type, settings: dict[str, Any]) -> list[str]:
    """Names the settings for parts that this run does not have, and returns their names."""
    lora = [name for name in inspect.get_annotations(LoraFlags) if getattr(config, name) != getattr(LoraFlags, name)]
    words = key_values("trainer_args", config.trainer_args)
    found = {"the run does without them": list(filter(trl_fields.is_unused, words))}
    if config.max_new_tokens and not config.metric:
        found["no --metric is named"] = ["max_new_tokens"]
    if not any(getattr(config, name, None) for name in ("tools", "environment")):
        found["no flag names tools"] = [*words.keys() & {"max_tool_calling_iterations"}]
    if not config.chosen_method.has_adapter or config.adapter:
        found["--adapter keeps its own settings" if config.adapter else "--method full trains no adapter"] = lora
    elif config.lora_dropout and settings.get("disable_dropout", getattr(config_class, "disable_dropout", False)):
        found["TRL turns dropout off in this recipe, unless --disable_dropout is false"] = ["lora_dropout"]
    for reason in filter(found.get, found):
        console.say("settings", f"passed over, as {reason}: {', '.join(found[reason])}")
    return sorted(name for names in found.values() for name in names)


def _trainer_args(config: TrainConfig, config_class: type) -> dict[str, Any]:
    types = {field.name: field.type for field in dataclasses.fields(config_class) if field.init}
    flags = {field.name for field in dataclasses.fields(config)}
    values, problems = {}, []
    for key, text in key_values("trainer_args", config.trainer_args).items():
        if key in trl_fields.ALSO_TRAINER_ARGS or (trl_fields.is_unused(key) and key not in flags):
            continue
        if key in flags:
            problems.append((f"--trainer_args names {key}, which is a flag.", f"Write --{key} {text}."))
        elif reason := trl_fields.DECIDED.get(key) or trl_fields.UNSUPPORTED.get(key):
            problems.append((f"--trainer_args {key} is refused.", reason))
        elif key not in types:
            fix = did_you_mean(key, types, cutoff=0.8) or "TRL's documentation lists its fields."
            problems.append((f"{config_class.__name__} has no field {key!r}.", fix))
        else:
            values[key] = _value(key, text.lower() if key in trl_fields.CHOICES else text, types[key])
    if problems:
        raise all_at_once(problems)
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
    raise InputError(f"{key}={text} has the wrong type.", f"{problem}.")


def _trackers(names: tuple[str, ...]) -> list[str]:
    for name in sorted(set(names) - {"none", "all"}):
        if name not in get_available_reporting_integrations():
            fix = did_you_mean(name, INTEGRATION_TO_CALLBACK) or f"Give one of: {', '.join(INTEGRATION_TO_CALLBACK)}."
            fix = f"Run `pip install {name}`." if name in INTEGRATION_TO_CALLBACK else fix
            raise InputError(f"--report_to {name} is unknown or not installed.", fix)
    return get_available_reporting_integrations() if "all" in names else [name for name in names if name != "none"]

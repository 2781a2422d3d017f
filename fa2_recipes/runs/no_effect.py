"""Finds the settings that a run accepts though they change nothing, given its other settings."""

import copy
import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

from fa2_recipes import console
from fa2_recipes.config import TrainConfig, trl_fields
from fa2_recipes.config.fields import key_values
from fa2_recipes.config.lora import LoraFlags
from fa2_recipes.runs import rehearsal

Reasons = Iterator[tuple[str, str]]

_SMOOTHED = ("robust", "udpo", "aot", "aot_unpaired", "exo_pair", "simpo")
_NO_WARMUP = ("constant", "reduce_lr_on_plateau", "greedy")


def warn(config: TrainConfig, config_class: type, settings: dict[str, Any]) -> list[str]:
    """Warns of each flag or --trainer_args key that was set and does nothing. Returns their names."""
    args = config_class(**settings)
    changed = [field.name for field in dataclasses.fields(config) if getattr(config, field.name) != field.default]
    # A flag that is typed as 0 or false asks for nothing.
    changed += [name for name in config.typed_flags if getattr(config, name)]
    given = {*changed, *key_values("trainer_args", config.trainer_args)}
    reasons = trl_fields.UNUSED
    for found in (
        _adapter(config, args),
        _loss(args),
        _groups(args),
        _optimizer(args),
        _timing(args),
        _scoring(config, args),
        _rows(config, args),
    ):
        reasons = reasons | dict(found)
    idle = {name: reason for name, reason in reasons.items() if name in given}
    for reason in dict.fromkeys(idle.values()):
        names = [f"--{name}" for name in idle if idle[name] == reason]
        console.warn(f"{', '.join(names)} {'has' if len(names) == 1 else 'have'} no effect: {reason}")
    unread = _unread_optim_args(args)
    if unread:
        console.warn(f"--optim_args {','.join(unread)} has no effect with --optim {args.optim.value}")
    return sorted({*idle, *["optim_args"] * (bool(unread) and len(unread) == len(args.optim_args.split(",")))})


def _adapter(config: TrainConfig, args: Any) -> Reasons:
    names = inspect.get_annotations(LoraFlags)
    if config.method == "full":
        yield from dict.fromkeys(names, "--method full trains no adapter").items()
    elif config.adapter:
        yield from dict.fromkeys(names, "--adapter keeps its own settings").items()
    elif getattr(args, "disable_dropout", False):
        yield "lora_dropout", "TRL turns dropout off in this recipe, unless --disable_dropout is false"


def _loss(args: Any) -> Reasons:
    if not hasattr(args, "f_divergence_type"):
        return
    if not set(args.loss_type) & set(_SMOOTHED):
        yield "label_smoothing", f"only the losses {', '.join(_SMOOTHED)} use it"
    if "discopop" not in args.loss_type:
        yield "discopop_tau", "only --loss_type discopop uses it"
    if args.f_divergence_type != "alpha_divergence":
        yield "f_alpha_divergence_coef", "only --f_divergence_type alpha_divergence uses it"


def _groups(args: Any) -> Reasons:
    if not hasattr(args, "num_generations"):
        return
    once = "each answer is trained on once, by the model that wrote it, so every probability ratio is 1"
    names = ["epsilon", "epsilon_high", "delta", "importance_sampling_level"]
    # A bound below 1 does change a ratio of 1. CISPO's is epsilon_high itself, which defaults to epsilon.
    if args.loss_type == "cispo":
        bound = "epsilon" if args.epsilon_high is None else "epsilon_high"
        names = [name for name in names if name != bound]
    elif args.delta is not None and args.delta < 1:
        names.remove("delta")
    names += ["off_policy_mask_threshold", "vespo_k_pos", "vespo_k_neg", "vespo_lambda_pos", "vespo_lambda_neg"]
    yield from dict.fromkeys([*names, "sapo_temperature_pos", "sapo_temperature_neg"], once).items()
    if not args.beta:
        yield "use_bias_correction_kl", "--beta is 0"
    if args.multi_objective_aggregation == "normalize_then_sum":
        yield "scale_rewards", "--multi_objective_aggregation normalize_then_sum scales them itself"
    if args.eval_strategy == "no" and not args.eval_on_start:
        yield "num_generations_eval", "nothing is evaluated"


def _optimizer(args: Any) -> Reasons:
    for name in ("adam_beta1", "adam_beta2", "adam_epsilon"):
        if _same_optimizer(args, name, getattr(args, name) / 2 + 0.25e-3):
            yield name, f"--optim {args.optim.value} is not given Adam's settings"
    schedule = args.lr_scheduler_type.value
    if schedule in _NO_WARMUP and args.warmup_steps:
        yield "warmup_steps", f"--lr_scheduler_type {schedule} has no warm-up"
    if schedule.startswith("constant") and args.lr_scheduler_kwargs:
        yield "lr_scheduler_kwargs", f"--lr_scheduler_type {schedule} has no options"


def _timing(args: Any) -> Reasons:
    if args.max_steps > 0:
        yield "num_train_epochs", "--max_steps takes its place"
    if args.eval_strategy != "steps":
        yield "eval_steps", f"--eval_strategy is {args.eval_strategy.value}"
    if args.eval_strategy == "no" and args.eval_delay:
        yield "eval_delay", "--eval_strategy is no"
    if args.save_strategy != "steps":
        yield "save_steps", f"--save_strategy is {args.save_strategy.value}"


def _rows(config: TrainConfig, args: Any) -> Reasons:
    if hasattr(args, "num_generations"):
        yield "pad_to_multiple_of", "sampled answers are packed, or padded to the longest"
    elif config.fast:
        yield "pad_to_multiple_of", "packed rows are not padded, and only --fast false asks for padded ones"
    if args.train_sampling_strategy == "sequential":
        yield "data_seed", "--train_sampling_strategy sequential does not shuffle"


def _scoring(config: TrainConfig, args: Any) -> Reasons:
    if not config.metric:
        yield "max_new_tokens", "only --metric generates answers"
    if not (config.loads_best or config.early_stopping_patience or args.metric_for_best_model):
        reason = "nothing ranks the evaluations without --load_best_model_at_end or --early_stopping_patience"
        yield from dict.fromkeys(("metric_for_best_model", "greater_is_better"), reason).items()


def _unread_optim_args(args: Any) -> list[str]:
    """transformers reads only some of these KEY=VALUE pairs, and for some optimizers only."""
    pairs = args.optim_args.split(",") if args.optim_args else []
    return [pair for pair in pairs if _same_optimizer(args, "optim_args", ",".join(p for p in pairs if p != pair))]


def _same_optimizer(args: Any, name: str, value: Any) -> bool:
    other = copy.copy(args)
    setattr(other, name, value)
    return rehearsal.optimizer_of(other) == rehearsal.optimizer_of(args)

"""What becomes of each field of TRL's configs and script arguments.

The names are written out, because importing TRL takes seconds and a mistyped flag should be answered at once. A test
compares them with the installed TRL.
"""

import math
import re
from collections.abc import Callable, Collection
from typing import TypeVar

from fa2_recipes.errors import InputError

T = TypeVar("T")


def _by_field(groups: dict[T, str]) -> dict[str, T]:
    return {name: about for about, names in groups.items() for name in names.split()}


PRECISION_RULE = (
    "The precision rule has no pure half-precision mode: in bf16 most updates round away, and in fp16 the weights "
    "turn to NaN. Use --precision."
)
RENAMED = {
    "model_name_or_path": "model",
    "model_revision": "revision",
    "dataset_name": "data",
    "dataset_train_split": "dataset_split",
    "test_split_size": "eval_fraction",
    "chat_template_path": "chat_template",
    "teacher_model_revision": "teacher_revision",
}
OLDER_NAMES = {"max_seq_length": "max_length", "torch_dtype": "dtype", "evaluation_strategy": "eval_strategy"}
RENAMED |= OLDER_NAMES
# The run sets these itself. As flags or keys they are translated or passed over, and --trainer_args refuses them.
DECIDED = _by_field(
    {
        PRECISION_RULE: "bf16 fp16 dtype",
        "It is chosen from the memory budget. Set --batch_size and --max_memory.": (
            "per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps auto_find_batch_size "
            "gradient_checkpointing gradient_checkpointing_kwargs activation_checkpointing "
            "activation_checkpointing_kwargs activation_offloading average_tokens_across_devices dataloader_drop_last"
        ),
        "Packing and kernels are chosen by --fast and --attention.": (
            "packing packing_strategy eval_packing padding_free use_liger_kernel liger_kernel_config torch_compile "
            "torch_compile_backend torch_compile_mode use_cpu attn_implementation"
        ),
        "Use --method.": "use_peft load_in_4bit use_bnb_nested_quant bnb_4bit_quant_storage lora_task_type",
        "Use --strategy.": "fsdp fsdp_config ignore_bias_buffers",
        "The rows are prepared before TRL sees them. See --chat_template, --train_on, --columns and --max_length.": (
            "chat_template_path dataset_text_field dataset_kwargs eos_token completion_only_loss assistant_only_loss "
            "shuffle_dataset dataset_test_split dataset_streaming streaming"
        ),
        "The reference is computed once for each row.": "precompute_ref_log_probs precompute_ref_batch_size",
        "The run looks after its checkpoints and logs every step itself. See --save_steps.": (
            "save_only_model save_on_each_node enable_jit_checkpoint logging_nan_inf_filter logging_strategy "
            "logging_steps include_num_input_tokens_seen"
        ),
    }
)
# These ask for something that a run cannot do. They are refused, except as a flag or key that `is_harmless`.
UNSUPPORTED = _by_field(
    {
        PRECISION_RULE: "bf16_full_eval fp16_full_eval accelerator_config",
        f"Give dtype, attn_implementation and revision as keys of their own. {PRECISION_RULE}": "model_init_kwargs",
        "QLoRA holds the base in 4-bit NF4. Take --method qlora or lora.": "load_in_8bit bnb_4bit_quant_type",
        "Name layers with --lora_target_modules.": "lora_target_parameters",
        "Use --strategy zero2, zero3 or fsdp, which keep the precision rule.": "deepspeed parallelism_config",
        "List the data sets after --data, and weigh them with --data_weights.": "datasets",
        "A row that is too long keeps its start. See --max_length.": "truncation_mode",
        "The reference is the model at its start.": "sync_ref_model",
        "The same command goes on from the last checkpoint in --output_dir. To start from another, use --adapter.": (
            "resume_from_checkpoint ignore_data_skip"
        ),
        "It needs whole logits or padded rows, which the trainers do not make.": (
            "label_smoothing_factor neftune_noise_alpha"
        ),
        "Optimizers that update layer by layer step before the guards have seen the gradients.": "optim_target_modules",
        "It would be stored in run.json. Run `hf auth login`, or set HF_TOKEN.": "hub_token",
    }
)
# Nothing reads these, so they are named in one line and passed over.
UNUSED = {
    *("dataloader_num_workers", "dataloader_pin_memory", "dataloader_persistent_workers", "dataloader_in_order"),
    *("dataloader_prefetch_factor", "dataloader_multiprocessing_context", "remove_unused_columns", "label_names"),
    *("length_column_name", "dataset_num_proc", "prediction_loss_only", "eval_do_concat_batches", "batch_eval_metrics"),
    *("eval_use_gather_object", "eval_accumulation_steps", "include_for_metrics", "do_train", "do_eval", "do_predict"),
    *("local_rank", "logging_first_step", "torch_empty_cache_steps", "ref_model_mixup_alpha", "ref_model_sync_steps"),
    *("hub_strategy", "hub_always_push", "hub_revision"),
}
# The rest reach TRL as they are, through --trainer_args.
CHOICES = {*("lr_scheduler_type", "optim", "eval_strategy", "save_strategy", "log_level", "log_level_replica")}
CHOICES |= {"train_sampling_strategy", "ddp_backend", "loss_type", "f_divergence_type"}
TEXT = CHOICES | {"run_name", "project", "trackio_space_id", "trackio_bucket_id", "pad_token"}
DPO_ONLY = {"loss_weights", "ld_alpha", "f_divergence_type", "f_alpha_divergence_coef", "use_weighting", "discopop_tau"}
FORWARDED = {
    *(TEXT | DPO_ONLY),
    *("lr_scheduler_kwargs", "warmup_steps", "optim_args", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("max_grad_norm", "tf32", "use_cache", "log_on_each_node", "disable_tqdm", "trackio_static_space_id", "debug"),
    *("eval_steps", "eval_delay", "eval_on_start", "save_total_limit"),
    *("restore_callback_states_from_checkpoint", "full_determinism", "data_seed", "skip_memory_metrics"),
    *("ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_broadcast_buffers", "ddp_static_graph", "ddp_timeout"),
    *("router_aux_loss_coef", "pad_to_multiple_of", "disable_dropout", "center_rewards_coefficient"),
}
# The fields that only TRL's GRPOConfig has.
_GRPO_DECIDED = _by_field(
    {
        "The run generates in batches itself, and keeps the adapter in fp32.": (
            "use_transformers_continuous_batching transformers_continuous_batching_config use_transformers_paged "
            "cache_implementation ds3_gather_for_generation"
        ),
        "The run writes a group of answers from each step to sampled_answers.jsonl, and the report shows some.": (
            "log_multimodal log_unique_prompts"
        ),
    }
)
GRPO_UNSUPPORTED = _by_field(
    {
        "Use --temperature, --top_p, --top_k, --min_p and --repetition_penalty.": "generation_kwargs",
        "The head computes in the dtype of --precision.": "cast_lm_head_to_fp32",
        "TRL takes this quantile for each micro-batch, so the update would depend on the memory.": (
            "top_entropy_quantile"
        ),
        "The entropy's weight is fixed. Set it with --entropy_coef.": "use_adaptive_entropy",
        "The sampled answers stay in the run folder.": "log_completions_hub_repo",
    }
)
_GRPO_UNUSED = {"entropy_coef_min", "entropy_coef_max", "entropy_coef_delta", "entropy_target"}
_GRPO_UNUSED |= {"use_vllm"}
_GRPO_CHOICES = {"scale_rewards", "multi_objective_aggregation", "importance_sampling_level"}
_GRPO_FORWARDED = {
    *(*_GRPO_CHOICES, "log_completions", "num_completions_to_print", "max_tool_calling_iterations"),
    *("num_iterations", "steps_per_generation", "generation_batch_size", "entropy_coef"),
    *("num_generations_eval", "top_p", "top_k", "min_p", "repetition_penalty", "use_bias_correction_kl"),
    *("epsilon", "epsilon_high", "delta", "sapo_temperature_neg", "sapo_temperature_pos", "off_policy_mask_threshold"),
    *("vespo_k_pos", "vespo_k_neg", "vespo_lambda_pos", "vespo_lambda_neg", "mask_truncated_completions"),
}
GRPO_ONLY = {*_GRPO_DECIDED, *GRPO_UNSUPPORTED, *_GRPO_UNUSED, *_GRPO_FORWARDED}
DECIDED |= _GRPO_DECIDED
UNSUPPORTED |= GRPO_UNSUPPORTED
UNUSED |= _GRPO_UNUSED
FORWARDED |= _GRPO_FORWARDED
CHOICES |= _GRPO_CHOICES
# Keys of earlier TRL releases, of open-r1 and of the alignment handbook. The first ones are translated. The others
# name a machine, a service or a kernel, or belong to a reward that is refused, and are passed over.
PUBLISHED = {
    *("warmup_ratio", "dataset_prompt_column", "text_column", "dataset_mixer", "dataset_mixture", "dataset_splits"),
    *("dataset_configs", "tokenizer_name_or_path", "num_processes", "hub_model_revision"),
    *("overwrite_output_dir", "logging_dir", "save_safetensors", "group_by_length", "preprocessing_num_workers"),
    *("dataset_batch_size", "use_liger", "use_flash_attention_2", "callbacks", "benchmarks", "push_to_hub_revision"),
    *("overwrite_hub_revision", "wandb_entity", "wandb_project", "wandb_run_group", "wandb_log_unique_prompts"),
}
GRPO_PUBLISHED = {
    *("reward_funcs", "cosine_min_value_wrong", "cosine_max_value_wrong", "cosine_min_value_correct"),
    *("cosine_max_value_correct", "cosine_max_len", "repetition_n_grams", "repetition_max_penalty", "code_language"),
    *("code_eval_test_batch_size", "code_eval_scoring_mode", "parallel_code_exec_per_proc", "code_provider"),
    *("ioi_provider", "e2b_router_url", "morph_router_url", "max_completion_len", "soft_punish_cache"),
}
ABSENT_REWARDS = {"cosine", "length", "repetition_penalty", "soft_overlong_punishment", "get_soft_overlong_punishment"}
ABSENT_REWARDS |= {"code", "binary_code", "ioi_code", "cf_code", "code_format"}
TEXT |= {"dataset_prompt_column", "text_column", "dataset_text_field"}
GRPO_ONLY |= GRPO_PUBLISHED
PUBLISHED |= GRPO_PUBLISHED
# Flags of ours that --trainer_args takes too, as it did before they were flags.
ALSO_TRAINER_ARGS = {"load_best_model_at_end", "metric_for_best_model", "greater_is_better"}
ALSO_TRAINER_ARGS |= {"push_to_hub", "hub_model_id", "hub_private_repo"}
SAMPLER_GAP = "sampling/sampling_logp_difference"
"""TRL's name for how far the sampler's log-probabilities lie from the trainer's. /mean and /max are logged."""
DPO_FLAGS = {"beta", "loss_type", "label_smoothing"}
KTO_WEIGHTS = {"desirable_weight", "undesirable_weight"}
GRPO_FLAGS = {"reward", "reward_weights", "num_generations", "max_completion_length", "temperature"}
GRPO_FLAGS |= {"beta", "loss_type"}
DISTILL_FLAGS = {"teacher", "teacher_revision", "teacher_load_in_4bit", "lmbda"}
DISTILL_FLAGS |= {"beta", "temperature", "max_completion_length"}
TEACHER = "teacher_model_name_or_path"
_TEACHER_DECIDED = dict.fromkeys((TEACHER, "teacher_model_revision"), "Use --teacher and --teacher_revision.")
DECIDED |= _TEACHER_DECIDED
UNSUPPORTED["teacher_model_init_kwargs"] = "Use --teacher_revision, --teacher_load_in_4bit and --precision."
UNSUPPORTED["seq_kd"] = (
    "Let the teacher write the answers with `fa2-recipes generate --keep best`, and give those rows."
)
# The fields of TRL's DistillationConfig and GKDConfig that the other recipes lack, or share only with grpo.
DISTILL_ONLY = {
    *(*_TEACHER_DECIDED, "teacher_model_init_kwargs", "top_p", "top_k", "min_p", "repetition_penalty", "use_vllm"),
    *("generation_kwargs", "cache_implementation", "ds3_gather_for_generation", "max_tool_calling_iterations"),
    *("log_completions", "num_completions_to_print", "log_unique_prompts", "seq_kd"),
}

_HARMLESS = {"truncation_mode": "keep_start", "bnb_4bit_quant_type": "nf4", "resume_from_checkpoint": "true"}
_HARMLESS |= {"top_entropy_quantile": "1"}
_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = _by_field(
    {
        ("above 0", lambda x: 0 < x < math.inf): (
            "beta discopop_tau adam_epsilon ddp_timeout ddp_bucket_cap_mb pad_to_multiple_of "
            "desirable_weight undesirable_weight num_generations_eval repetition_penalty delta "
            "sapo_temperature_neg sapo_temperature_pos num_iterations steps_per_generation generation_batch_size"
        ),
        ("of 0 or more", lambda x: 0 <= x < math.inf): (
            "weight_decay warmup_steps eval_delay eval_steps data_seed router_aux_loss_coef "
            "center_rewards_coefficient simpo_gamma cpo_alpha lr_scheduler_kwargs top_k epsilon epsilon_high"
        ),
        ("from 0 to below 1", lambda x: 0 <= x < 1): "adam_beta1 adam_beta2 label_smoothing",
        ("from 0 to 1", lambda x: 0 <= x <= 1): "ld_alpha min_p",
        ("above 0, and 1 at most", lambda x: 0 < x <= 1): "top_p",
        ("that is finite", math.isfinite): "f_alpha_divergence_coef loss_weights optim_args entropy_coef",
        ("such as 1, or 0 for no clipping", lambda x: not math.isnan(x)): "max_grad_norm",
    }
)


def known(flags: Collection[str]) -> set[str]:
    """The fields of any of TRL's configs that can be given besides these `flags`."""
    names = {*DECIDED, *UNSUPPORTED, *UNUSED, *FORWARDED, *PUBLISHED} - {*flags, *RENAMED}
    return names if "reward" in flags else names - {"reward_funcs"}


def is_unused(name: str) -> bool:
    """Whether nothing reads the field. Each release of TRL has other fields for vLLM."""
    return name in UNUSED or name.startswith("vllm_")


def is_off(text: str) -> bool:
    return text.lower() in ("", "false", "no", "off", "none", "null", "0", "0.0", "[]", "{}")


def is_harmless(key: str, text: str) -> bool:
    """Whether this value of an UNSUPPORTED field asks only for what a run does anyway."""
    return is_off(text) or text.lower().removesuffix(".0") == _HARMLESS.get(key)


def check_numbers(key: str, value: object, label: str) -> None:
    """Refuses a number that makes no sense for the field `key`, also one inside a list or a mapping."""
    if key not in _RANGES:
        return
    wanted, holds = _RANGES[key]
    for word in re.findall(r"[\w.+-]+", str(value)):
        try:
            number = float(word)
        except ValueError:
            continue
        if not holds(number):
            raise InputError(f"{label} is {value}.", f"Give a number {wanted}.")

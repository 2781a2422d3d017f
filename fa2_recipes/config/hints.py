"""What to tell someone who gave a flag or key that does not exist."""

from collections.abc import Collection

from fa2_recipes.config import recipes, trl_fields
from fa2_recipes.errors import did_you_mean

# What earlier releases of TRL, and other tools, call a setting.
_OTHER_NAMES = {
    "model": "base_model model_name model_id",
    "run": "model adapter",
    "reward": "reward_func rewards reward_model_name_or_path",
    "teacher": "teacher_model",
    "data": "dataset train_file train_data data_path",
    "eval_data": "validation_file eval_dataset",
    "eval_fraction": "val_set_size val_size",
    "max_length": "max_seq_len sequence_len cutoff_len max_completion_length",
    "learning_rate": "lr",
    "num_train_epochs": "epochs num_epochs",
    "batch_size": "micro_batch_size train_batch_size",
    "lora_r": "r rank lora_rank",
    "lora_target_modules": "target_modules lora_target",
    "precision": "bf16 fp16 mixed_precision bnb_4bit_compute_dtype",
    "optim": "optimizer",
    "lr_scheduler_type": "lr_scheduler scheduler",
}
_FOR_RECIPES = {
    "env": "Set these variables in the shell.",
    "accelerate_config": "Start the recipe with torchrun or `accelerate launch`.",
    "rpo_alpha": "In dpo, give --loss_type sigmoid sft, and weigh the two with --loss_weights.",
    **dict.fromkeys(trl_fields.DPO_FLAGS | trl_fields.DPO_ONLY, "It belongs to the dpo recipe."),
    **dict.fromkeys(recipes.SIMPO_FLAGS, "It belongs to `dpo --loss_type simpo`."),
    "seq_kd": "Let the teacher write the answers with `fa2-recipes generate`, and train on those.",
    **dict.fromkeys(trl_fields.DISTILL_FLAGS - trl_fields.GRPO_FLAGS, "It belongs to the distill recipe."),
    **dict.fromkeys(trl_fields.KTO_WEIGHTS, "It belongs to the kto recipe."),
    **dict.fromkeys(
        (trl_fields.GRPO_FLAGS | trl_fields.GRPO_ONLY) - trl_fields.DPO_FLAGS, "It belongs to the grpo recipe."
    ),
}


def for_unknown(name: str, known: Collection[str], prefix: str) -> str:
    """The fix for the unknown `name`. `prefix` is -- for a flag."""
    name = name.lower()
    for ours, others in _OTHER_NAMES.items():
        if ours in known and name in others.split():
            return f"Use {prefix}{ours}."
    if "trainer_args" in known and name in _FOR_RECIPES and name not in known:
        return _FOR_RECIPES[name]
    renamed = [theirs for theirs, ours in trl_fields.RENAMED.items() if ours in known]
    return did_you_mean(name, [*known, *renamed], prefix, cutoff=0.8) or "--help lists the ones that exist."

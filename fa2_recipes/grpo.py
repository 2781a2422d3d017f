"""Group relative policy optimization: teach a model from rewards for its own answers.

python -m fa2_recipes.grpo --model Qwen/Qwen2.5-3B-Instruct --data sums.csv --reward number
"""

from dataclasses import dataclass
from typing import Literal

from fa2_recipes import cli
from fa2_recipes.config import EpisodeFlags, GroupFlags, TrainConfig

Loss = Literal["dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"]


@dataclass(kw_only=True)
class Config(EpisodeFlags, GroupFlags, TrainConfig, objective="grpo"):
    """A field that you add here becomes a flag and a YAML key."""

    reward: tuple[str, ...] = ()
    """exact_match, contains, number, math, choice, json, tool_call, FILE.py:FUNCTION or a reward run. They add up."""
    batch_size: int = 64
    """Answers per optimizer step, over all processes. A multiple of --num_generations."""
    num_generations: int = 8
    """The answers that are sampled for each prompt."""
    max_completion_length: int = 256
    """The most tokens in a sampled answer. In an episode, those of tools and of the user count too."""
    temperature: float = 1.0
    """Higher values make the answers differ more."""
    learning_rate: float | None = None
    """The peak learning rate. Default: 5e-5 for an adapter, 1e-6 for --method full."""
    beta: float = 0.0
    """Above 0, the weight of a KL term that keeps the model close to its start. That takes one more pass."""
    loss_type: Loss = "dapo"
    """One of TRL's losses."""


def main(config: Config) -> None:
    # Imported here, so that --help and a mistyped flag answer at once.
    from trl import GRPOConfig

    from fa2_recipes import data, models, precision
    from fa2_recipes.fast import GRPOTrainer  # TRL's, with batched sampling and each prompt computed once
    from fa2_recipes.runs import Run, count_tools

    count_tools(config)  # their descriptions are part of each prompt
    rows = data.prepare(config, "grpo")
    with Run(config, "grpo", rows) as run:
        rewards = run.rewards(config.reward)  # also takes functions of your own
        names = ("num_generations", "max_completion_length", "temperature", "beta", "loss_type")
        own = {name: getattr(config, name) for name in names} | {"reward_weights": list(config.reward_weights) or None}
        own["scale_rewards"] = "none" if config.advantage == "rloo" else "group"
        own["learning_rate"] = config.learning_rate or (1e-6 if config.method == "full" else 5e-5)
        settings = run.settings(GRPOConfig, disable_dropout=True, **own)
        dtype = precision.choose(config.precision)
        model = models.load(config, dtype)

        # What trains is fp32. What is frozen is bf16. Arithmetic runs in bf16 under autocast.
        # 1. The 4-bit layers compute in that dtype. bitsandbytes' default is fp32.
        precision.set_compute_dtype(model, dtype)
        # 2. So do the other frozen weights. fp32 norms or embeddings would send fp32 into FlashAttention.
        precision.cast_frozen(model, dtype)
        # 3. The trainer gets autocast in it.
        settings |= precision.autocast_args(dtype)
        # 4. What trains stays fp32. TRL's constructor would round it to bf16, where small updates vanish.
        with precision.fp32_trainable(model):
            trainer = GRPOTrainer(
                model=model,
                args=GRPOConfig(**settings),
                reward_funcs=rewards,
                train_dataset=rows.train,
                eval_dataset=rows.eval,
                processing_class=rows.tokenizer,
                tools=config.tools,  # also takes functions, as in TRL
                environment_factory=config.environment,  # or a class
                recipe=config,
            )

        run.train(trainer)  # resumes, audits the four steps and every generation, and stops on a NaN
        run.save(trainer)


if __name__ == "__main__":
    cli.run(main, Config)

"""Supervised fine-tuning: teach a model the answers in your data.

python -m fa2_recipes.sft --model Qwen/Qwen2.5-3B-Instruct --data chats.jsonl
"""

from dataclasses import dataclass

from fa2_recipes import cli
from fa2_recipes.config import TrainConfig


@dataclass(kw_only=True)
class Config(TrainConfig, objective="sft"):
    """A field that you add here becomes a flag and a YAML key."""

    learning_rate: float | None = None
    """The peak learning rate. Default: 2e-4 for an adapter, 2e-5 for --method full."""


def main(config: Config) -> None:
    # Imported here, so that --help and a mistyped flag answer at once.
    from trl import SFTConfig

    from fa2_recipes import data, models, precision
    from fa2_recipes.fast import SFTTrainer  # TRL's, with packed rows and automatic micro-batches
    from fa2_recipes.runs import Run

    rows = data.prepare(config, "sft")
    with Run(config, "sft", rows) as run:
        settings = run.settings(
            SFTConfig,
            learning_rate=config.learning_rate or (2e-5 if config.method == "full" else 2e-4),
        )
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
            trainer = SFTTrainer(
                model=model,
                args=SFTConfig(**settings),
                train_dataset=rows.train,
                eval_dataset=rows.eval,
                processing_class=rows.tokenizer,
                recipe=config,
            )

        run.train(trainer)  # resumes, audits the four steps on live tensors, and stops on a NaN
        run.save(trainer)


if __name__ == "__main__":
    cli.run(main, Config)

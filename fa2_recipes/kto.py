"""Kahneman-Tversky optimization: teach a model from single answers that are labelled good or bad.

    python -m fa2_recipes.kto --adapter runs/my-sft --data thumbs.csv

One model is loaded. Its state at the start, with --adapter if there is one, is the reference.
"""

from dataclasses import dataclass
from typing import Literal

from fa2_recipes import cli
from fa2_recipes.config import TrainConfig

Loss = Literal["kto", "apo_zero_unpaired"]


@dataclass(kw_only=True)
class Config(TrainConfig, objective="kto"):
    """A field that you add here becomes a flag and a YAML key."""

    learning_rate: float | None = None
    """The peak learning rate. Default: 1e-5 for an adapter, 1e-6 for --method full."""
    beta: float = 0.1
    """Higher values keep the model closer to the reference."""
    loss_type: Loss = "kto"
    """One of TRL's losses. apo_zero_unpaired needs no estimate of the KL divergence, and so fewer passes."""
    desirable_weight: float | None = None
    """The weight of a good row. Default: what balances the classes, or 1 if the other weight is given."""
    undesirable_weight: float | None = None
    """The weight of a bad row, with the same default."""


def main(config: Config) -> None:
    # Imported here, so that --help and a mistyped flag answer at once.
    from trl import KTOConfig

    from fa2_recipes import data, models, precision
    from fa2_recipes.fast import KTOTrainer  # TRL's, with packed rows and one KL estimate for each step
    from fa2_recipes.runs import Run

    rows = data.prepare(config, "kto")
    balancing = {} if config.desirable_weight or config.undesirable_weight else rows.summary["labels"]
    with Run(config, "kto", rows) as run:
        settings = run.settings(
            KTOConfig,
            learning_rate=config.learning_rate or (1e-6 if config.method == "full" else 1e-5),
            beta=config.beta,
            loss_type=config.loss_type,
            desirable_weight=config.desirable_weight or balancing.get("desirable_weight", 1.0),
            undesirable_weight=config.undesirable_weight or balancing.get("undesirable_weight", 1.0),
            max_length=rows.summary["max_length"],  # The KL estimate joins prompts to other rows' answers.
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
            trainer = KTOTrainer(
                model=model,
                args=KTOConfig(**settings),
                train_dataset=rows.train,
                eval_dataset=rows.eval,
                processing_class=rows.tokenizer,
                recipe=config,
            )

        run.train(trainer)  # resumes, audits the four steps on live tensors, and stops on a NaN
        run.save(trainer)


if __name__ == "__main__":
    cli.run(main, Config)

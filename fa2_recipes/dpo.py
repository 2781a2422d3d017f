"""Direct preference optimization: teach a model to prefer the chosen answer of each pair.

    python -m fa2_recipes.dpo --adapter runs/my-sft --data pairs.jsonl

One model is loaded. Its state at the start, with --adapter if there is one, is the reference.
With --loss_type orpo or simpo there is none.
"""

from dataclasses import dataclass
from typing import Literal

from fa2_recipes import cli
from fa2_recipes.config import TrainConfig

Loss = Literal[
    "sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair",
    "sppo_hard", "aot", "aot_unpaired", "apo_zero", "apo_down", "discopop", "sft", "udpo", "orpo", "simpo",
]  # fmt: skip


@dataclass(kw_only=True)
class Config(TrainConfig, objective="dpo"):
    """A field that you add here becomes a flag and a YAML key."""

    learning_rate: float | None = None
    """The peak learning rate. Default: 1e-5 for an adapter, 1e-6 for --method full."""
    beta: float = 0.1
    """Higher values keep the model closer to the reference. It weighs ORPO's odds ratio, and scales SimPO's rewards."""
    loss_type: tuple[Loss, ...] = ("sigmoid",)
    """One of TRL's losses, or several to add up, weighed by --loss_weights [1,0.2]. orpo and simpo stand alone."""
    label_smoothing: float = 0.0
    """The share of pairs taken to be mislabelled, for robust, udpo, aot and simpo. exo_pair needs more than 0."""
    simpo_gamma: float = 0.5
    """For simpo: the margin by which the chosen answer's reward should lead."""
    cpo_alpha: float = 0.0
    """For simpo: the weight of an SFT term on the chosen answers."""


def main(config: Config) -> None:
    # Imported here, so that --help and a mistyped flag answer at once.
    from trl import DPOConfig

    from fa2_recipes import data, models, precision
    from fa2_recipes.fast import DPOTrainer, ReferenceFreeTrainer  # TRL's, with pairs that share their prompt
    from fa2_recipes.runs import Run

    rows = data.prepare(config, "dpo")
    with Run(config, "dpo", rows) as run:
        settings = run.settings(
            DPOConfig,
            learning_rate=config.learning_rate or (1e-6 if config.method == "full" else 1e-5),
            beta=config.beta,
            loss_type=list(config.loss_type),
            label_smoothing=config.label_smoothing,
        )
        dtype = precision.choose(config.precision)
        model = models.load(config, dtype)
        trainer_class = ReferenceFreeTrainer if config.loss_type[0] in ("orpo", "simpo") else DPOTrainer

        # What trains is fp32. What is frozen is bf16. Arithmetic runs in bf16 under autocast.
        # 1. The 4-bit layers compute in that dtype. bitsandbytes' default is fp32.
        precision.set_compute_dtype(model, dtype)
        # 2. So do the other frozen weights. fp32 norms or embeddings would send fp32 into FlashAttention.
        precision.cast_frozen(model, dtype)
        # 3. The trainer gets autocast in it.
        settings |= precision.autocast_args(dtype)
        # 4. What trains stays fp32. TRL's constructor would round it to bf16, where small updates vanish.
        with precision.fp32_trainable(model):
            trainer = trainer_class(
                model=model,
                args=DPOConfig(**settings),
                train_dataset=rows.train,
                eval_dataset=rows.eval,
                processing_class=rows.tokenizer,
                recipe=config,
            )

        run.train(trainer)  # resumes, audits the four steps on live tensors, and stops on a NaN
        run.save(trainer)


if __name__ == "__main__":
    cli.run(main, Config)

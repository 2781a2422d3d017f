"""Distillation: teach a small model the next-token probabilities of a large one.

    python -m fa2_recipes.distill --model Qwen/Qwen2.5-3B-Instruct --teacher Qwen/Qwen2.5-7B-Instruct --data asks.csv

The teacher scores a row's own answer if it has one. Otherwise the student answers, and the teacher scores that.
"""

from dataclasses import dataclass

from fa2_recipes import cli
from fa2_recipes.config import TrainConfig


@dataclass(kw_only=True)
class Config(TrainConfig, objective="distill"):
    """A field that you add here becomes a flag and a YAML key."""

    teacher: str | None = None
    """A model with the student's tokenizer: a Hub name, a folder, a run, or a LoRA adapter."""
    teacher_revision: str | None = None
    """The teacher's branch, tag or commit on the Hub."""
    teacher_load_in_4bit: bool | None = None
    """Hold the teacher in 4 bits. Default: only if it was trained or is stored so."""
    lmbda: float | None = None
    """The share of steps in which the student's own answers replace those of the rows. Default: none."""
    beta: float = 0.5
    """0 is the forward KL divergence, 1 the reverse one, and between them lies the Jensen-Shannon divergence."""
    temperature: float = 1.0
    """Divides both models' logits, in the loss and when the student samples."""
    max_completion_length: int = 256
    """The most tokens in an answer that the student samples."""
    learning_rate: float | None = None
    """The peak learning rate. Default: 2e-4 for an adapter, 2e-5 for --method full."""


def main(config: Config) -> None:
    # Imported here, so that --help and a mistyped flag answer at once.
    from trl import DistillationConfig

    from fa2_recipes import data, models, precision
    from fa2_recipes.fast import DistillationTrainer, Teacher  # TRL's, with packed rows and given answers too
    from fa2_recipes.runs import Run

    rows = data.prepare(config, "distill")
    teacher = Teacher(config, rows)  # refuses another tokenizer, and loads no weights
    with Run(config, "distill", rows, teacher) as run:
        own = {name: getattr(config, name) for name in ("beta", "temperature", "max_completion_length")}
        rate = config.learning_rate or (2e-5 if config.method == "full" else 2e-4)
        settings = run.settings(DistillationConfig, learning_rate=rate, **own)
        dtype = precision.choose(config.precision)
        with teacher.loading(dtype):  # a base that both have is loaded once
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
            trainer = DistillationTrainer(
                model=model,
                teacher=teacher,
                args=DistillationConfig(**settings),
                train_dataset=rows.train,
                eval_dataset=rows.eval,
                processing_class=rows.tokenizer,
                recipe=config,
            )

        run.train(trainer)  # resumes unless the teacher has changed, audits the four steps, and stops on a NaN
        run.save(trainer)


if __name__ == "__main__":
    cli.run(main, Config)

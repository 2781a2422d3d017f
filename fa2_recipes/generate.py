"""Answer a file of rows, with a trained run or with any model.

    python -m fa2_recipes.generate --run runs/my-sft --data rows.csv --output answers.jsonl

The output has the input's rows in their order. If the command is stopped, the same command goes on.
"""

from dataclasses import dataclass

from fa2_recipes import cli
from fa2_recipes.bulk.generate_flags import GenerateFlags


@dataclass(kw_only=True)
class Config(GenerateFlags):
    pass


def main(config: Config) -> None:
    from fa2_recipes.evaluation import metrics

    run = config.opened()
    rewards = metrics.load_rewards(config.reward, config.trust_remote_code) if config.reward else []

    from fa2_recipes.bulk import job

    job.answer_all(config, run, rewards)


if __name__ == "__main__":
    cli.run(main, Config)

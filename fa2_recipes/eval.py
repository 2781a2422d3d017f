"""Compare a trained model with its base, on the rows that its run held out or on other data.

python -m fa2_recipes.eval --run runs/my-sft --metric exact_match
"""

import json
from dataclasses import dataclass

from fa2_recipes import cli, console
from fa2_recipes.config.model import require
from fa2_recipes.config.opening import ComputeFlags, check_generation

__all__: list[str] = []


@dataclass(kw_only=True)
class Config(ComputeFlags):
    metric: tuple[str, ...] = ()
    """Scores an answer to every row: exact_match, contains, number, json, tool_call, or FILE.py:FUNCTION."""
    data: tuple[str, ...] = ()
    """Files, folders, globs or Hub data sets, all of whose rows are scored. Left out: the run's held-out rows."""
    dataset_split: str | None = None
    """The split of --data, where it has splits."""
    columns: tuple[str, ...] | None = None
    """Names the columns of --data, as in: prompt=ticket chosen=good. Default: as in the run."""
    encoding: str | None = None
    """The text encoding of --data, such as cp1252."""
    answers: int = 16
    """How many prompts each model answers without --metric. 0 gives only the loss."""
    max_new_tokens: int = 256
    """The most tokens in an answer."""
    json: bool = False
    """Print one JSON object, with every answer, in place of the tables."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.answers >= 0, f"--answers is {self.answers}.", "Give 0 or more.")
        check_generation(self.max_new_tokens)
        is_stray = not self.data and (self.dataset_split or self.columns is not None or self.encoding)
        cause = "--dataset_split, --columns and --encoding describe --data, which is missing."
        require(not is_stray, cause, "Add --data.")


def main(config: Config) -> None:
    from fa2_recipes import reporting
    from fa2_recipes.evaluation import metrics, tables
    from fa2_recipes.inference.saved import SavedModel

    run = SavedModel(config)
    chosen = metrics.load(config.metric, run.task)
    if chosen and config.answers != Config.answers:
        console.warn("--answers has no effect: --metric scores an answer to every row")

    from fa2_recipes.evaluation import held_out, measure
    from fa2_recipes.inference.variants import Variants, compute_dtype

    rows = (
        held_out.of_data(run, config.data, config.dataset_split, config.columns, config.encoding)
        if config.data
        else held_out.of_run(run)
    )
    console.say("data", f"{len(rows.rows):,} to score: {rows.source}")
    variants = Variants(run, compute_dtype(run, config.precision))
    result = measure.evaluate(variants, rows, chosen, config.answers, config.max_new_tokens)
    if config.json:
        print(json.dumps(result, indent=2))
    else:
        tables.show(result)
    if chosen and run.run_folder and run.is_as_finished:
        reporting.add_scores(run.run_folder, result, run.record)
    elif result["answers"] and not chosen:
        # The run's own metrics are only named, since one may be a file of code.
        names = run.flags.get("metric") or run.flags.get("reward") or [*metrics.BUILT_IN, "FILE.py:FUNCTION"]
        console.say("next", f"add --metric to score the answers themselves, with {' or '.join(names)}")


if __name__ == "__main__":
    cli.run(main, Config)

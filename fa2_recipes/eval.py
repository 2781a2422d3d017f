"""Compare a trained model with its base, or several runs with each other, on held-out rows or on other data.

python -m fa2_recipes.eval --run runs/my-sft --metric exact_match
python -m fa2_recipes.eval --run runs/first runs/second --metric number --temperature 0.7 --num_generations 8
"""

import json
from dataclasses import dataclass

from fa2_recipes import cli
from fa2_recipes.config.episode_flags import EpisodeFlags
from fa2_recipes.config.opening import ComputeFlags, check_generation
from fa2_recipes.config.sampling_flags import SamplingFlags
from fa2_recipes.errors import require
from fa2_recipes.terminal import console


@dataclass(kw_only=True)
class Config(EpisodeFlags, SamplingFlags, ComputeFlags):
    run: tuple[str, ...]  # type: ignore[assignment]
    """A finished run's folder, one of a run's checkpoint-N folders, or a LoRA adapter from elsewhere. Several are
    compared with each other, on the rows that none of them trained on."""
    metric: tuple[str, ...] = ()
    """Scores an answer to every row: exact_match, contains, number, math, choice, json, tool_call, the folder of a
    reward run, or FILE.py:FUNCTION."""
    data: tuple[str, ...] = ()
    """Files, folders, globs or Hub data sets, all of whose rows are scored. Left out: the run's held-out rows."""
    dataset_split: str | None = None
    """The split of --data, where it has splits."""
    columns: tuple[str, ...] | None = None
    """Names the columns of --data, as in: prompt=ticket chosen=good. Default: as in the run."""
    good_if: tuple[str, ...] | None = None
    """Says which value of a label or mask in --data means good, as in: label=1. Default: as in the run."""
    encoding: str | None = None
    """The text encoding of --data, such as cp1252."""
    image_root: str | None = None
    """The folder that the paths of the images in --data start from. Default: that of each data file."""
    answers: int = 16
    """How many prompts each model answers without --metric. 0 gives only the loss."""
    max_new_tokens: int | None = None
    """The most tokens in an answer. Default: room for the longest reference and for the run's
    --max_completion_length, and 256 or more."""
    json: bool = False
    """Print one JSON object, with every answer, in place of the tables."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.answers >= 0, f"--answers is {self.answers}.", "Give 0 or more.")
        require(bool(self.run), "--run is empty.", "Name a run.")
        require(len(set(self.run)) == len(self.run), "--run names a run twice.", "Name each once.")
        self.check_sampling()
        cause = "Several answers to a prompt, and the answers of several runs, are written only to be scored."
        is_asked = self.max_new_tokens or self.answers not in (0, Config.answers) or self.sampling != {"temperature": 0}
        require(
            bool(self.metric or self.environment) or not (self.num_generations > 1 or (self.run[1:] and is_asked)),
            cause,
            "Add --metric.",
        )
        if self.max_new_tokens is not None:
            check_generation(self.max_new_tokens)
        described = self.dataset_split or self.columns is not None or self.good_if or self.encoding or self.image_root
        cause = "--dataset_split, --columns, --good_if, --encoding and --image_root describe --data, which is missing."
        require(bool(self.data) or not described, cause, "Add --data.")


def main(config: Config) -> None:
    from fa2_recipes import reporting
    from fa2_recipes.evaluation import metrics, result_tables
    from fa2_recipes.trained.saved import SavedModel

    run, *others = runs = [SavedModel(config.of_run(name)) for name in config.run]
    # A reward model among the runs refuses a metric.
    objective = min((one.objective for one in runs), key=lambda one: one.head.writes_text)
    chosen = metrics.load(config.metric, objective, config.trust_remote_code)

    from fa2_recipes.evaluation import held_out, measure, played_rows, several_runs
    from fa2_recipes.trained.variants import Variants, compute_dtype

    for one in () if config.data else runs:
        played_rows.require_environment(one, config)
    equipment = played_rows.equipment_for(runs, config)
    require(objective.head.writes_text or not equipment, "A reward model plays no episodes.", "Leave the flags out.")
    chosen = played_rows.with_rewards(chosen, equipment)
    require(bool(chosen) or config.num_generations == 1, "The environment gives no reward.", "Add --metric.")
    if chosen and config.answers != Config.answers:
        console.warn("--answers has no effect: --metric scores an answer to every row")
    readers = played_rows.readers(chosen, equipment)
    reading = {
        name: getattr(config, name) for name in ("dataset_split", "columns", "good_if", "encoding", "image_root")
    }
    rows, *_ = held = [
        held_out.of_data(one, config.data, run, **reading) if config.data else held_out.of_run(one, readers)
        for one in runs
    ]
    rows.equipment = equipment
    if others:
        result = several_runs.compare(runs, held, chosen, config.precision, config.max_new_tokens, config)
        if config.json:
            print(json.dumps(result, indent=2))
        else:
            result_tables.show_runs(result)
        return
    console.say("data", f"{len(rows.rows):,} to score: {rows.source}")
    if trained := sum(rows.trained_rows):
        fate = "they are scored apart" if trained < len(rows.rows) else "they do not show how it does on new rows"
        console.say("data", f"the model was trained on the prompts of {trained:,} of them, so {fate}")
    variants = Variants(run, compute_dtype(run, config.precision))
    result = measure.evaluate(variants, rows, chosen, config.answers, config.max_new_tokens, config)
    if config.json:
        print(json.dumps(result, indent=2))
    else:
        result_tables.show(result, run.objective)
    is_as_trained = run.is_as_finished and "sampling" not in result and not played_rows.lacks(run, config)
    if chosen and run.run_folder and is_as_trained:
        reporting.add_scores(run.run_folder, result, run.record, rows.file_mode, rows.questions)
    elif result["answers"] and not chosen:
        # The run's own metrics are only named, since one may be a file of code.
        names = run.flags.get("metric") or run.flags.get("reward") or [*metrics.BUILT_IN, "FILE.py:FUNCTION"]
        console.say("next", f"add --metric to score the answers themselves, with {' or '.join(names)}")


if __name__ == "__main__":
    cli.run(main, Config)

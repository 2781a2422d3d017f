"""Makes sure that the trials of a sweep can be compared, and reads each one's score on each held-out row."""

import dataclasses
from pathlib import Path

from datasets import Dataset

from fa2_recipes import data
from fa2_recipes.batching.sequences import Origin
from fa2_recipes.config import DataConfig
from fa2_recipes.config.fields import key_values
from fa2_recipes.config.opening import OpenFlags
from fa2_recipes.config.scoring import score_name
from fa2_recipes.errors import InputError, require
from fa2_recipes.evaluation import held_out, measure, metrics
from fa2_recipes.evaluation.figures import scorer_of
from fa2_recipes.models.loading import skeleton
from fa2_recipes.objectives.rollouts import require_room
from fa2_recipes.reporting import history
from fa2_recipes.reporting.scores import ANSWERS, REWARDS
from fa2_recipes.rollouts.equipment import count_tools
from fa2_recipes.stored import records
from fa2_recipes.sweeping.standings import Criterion
from fa2_recipes.sweeping.trials import Grid, Trial
from fa2_recipes.trained.saved import SavedModel
from fa2_recipes.trained.variants import Variants, compute_dtype

_ADD_METRIC = "Add a --metric, which then ranks the trials."


def criterion(grid: Grid) -> Criterion:
    """The --metric that the recipe would pick its best step by, or else the objective's own held-out figure."""
    config = grid.trials[0].config
    if names := _metrics(grid.trials[0]):
        is_named = config.best_metric in names
        return Criterion(config.best_metric, config.best_is_greatest) if is_named else Criterion(names[0], True)
    objective, *others = (trial.config.recipe_objective.under(trial.config) for trial in grid.trials)
    name = scorer_of(objective).headline if objective.scorer else "reward" if objective.answers else ""
    require(bool(name), f"{objective.title} has no held-out figure for each row.", _ADD_METRIC)
    cause = f"The trials' losses each define the held-out {name} in their own way."
    require(all(other.scorer == objective.scorer for other in others), cause, _ADD_METRIC)
    for flag in grid.tried.keys() & objective.rescaled_by:
        require(False, f"--{flag} changes what the held-out {name} measures.", _ADD_METRIC)
    for trial in () if objective.scorer else grid.trials:
        is_off = key_values("trainer_args", trial.config.trainer_args).get("eval_strategy", "").lower() == "no"
        require(not is_off, f"--eval_strategy is no, so no trial gets a held-out {name}.", "Leave it out.")
    return Criterion(name, is_greatest=name in ("accuracy", "reward"))


def prepare(grid: Grid, ranked_by: Criterion) -> dict[Trial, str]:
    """Prepares the data, which the trials then find in the cache. Returns the fingerprint of each trial's rows.

    Raises unless all trials hold out the same rows.
    """
    flags = grid.tried.keys() & {"tools", "environment", *(field.name for field in dataclasses.fields(DataConfig))}
    prepared: dict[tuple[str, ...], data.Prepared] = {}
    fingerprints: dict[Trial, str] = {}
    first: Dataset | None = None
    for trial in grid.trials:
        objective = trial.config.recipe_objective.under(trial.config)
        is_new = (values := tuple(trial.values[flag] for flag in flags)) not in prepared
        with trial.named_in_errors():
            count_tools(trial.config)
            rows = prepared[values] = data.prepare(trial.config, objective.rows) if is_new else prepared[values]
            if rows.eval is None:
                raise InputError("A sweep needs held-out rows to rank by.", "Give --eval_data or --eval_fraction.")
            if objective.answers:
                require_room(skeleton(trial.config), [rows.train, rows.eval], objective.answer_tokens, 0)
        fingerprints[trial], first = rows.fingerprint, first or rows.eval
        if not is_new:
            continue
        both = f"{grid.trials[0].name} and {trial.name}"
        fix = "Run them as separate sweeps, and compare the best runs with `eval --run A B --data FILE`."
        fix = fix if trial.config.eval_data or trial.config.eval_split else "Name the held-out rows with --eval_data."
        require(_places(first) == _places(rows.eval), f"{both} would hold out different rows.", fix)
        if not ranked_by.is_greatest and not trial.config.metric:
            cause = f"{both} score different tokens, so the held-out {ranked_by.name} cannot rank them."
            require(_tokens(first) == _tokens(rows.eval), cause, _ADD_METRIC)
    return fingerprints


def scorer_files(grid: Grid, ranked_by: Criterion) -> list[str]:
    """The checksums of the user's files that give the ranking figure. Scores from before an edit are not comparable."""
    config, environment = grid.trials[0].config, ""
    words = [word for word in config.metric if score_name(word) == ranked_by.name]
    if not words:
        words, environment = list(getattr(config, "reward", ())), getattr(config, "environment", None) or ""
    scorers = metrics.load_rewards(words, config.trust_remote_code)
    found = [checksum for scorer in scorers for checksum in scorer.checksums().values()]
    path = Path(environment.rpartition(":")[0]).expanduser()
    return [*found, records.checksum(path)] if path.is_file() else found


def scores(folder: Path, trial: Trial, ranked_by: Criterion) -> dict[str, float]:
    """The score of the finished run in `folder` on each held-out row that has one."""
    (run,) = history.read_all([folder])
    if not trial.config.metric and run.objective.scorer:
        saved = SavedModel(OpenFlags(run=str(folder), trust_remote_code=trial.config.trust_remote_code))
        variants = Variants(saved, compute_dtype(saved, "auto"))
        held = held_out.of_run(saved, [])
        rows = {str(at): row for at, row in enumerate(held.rows) if not held.trained_rows[at]}
        return dict(zip(rows, measure.headline_by_row(variants, [*rows.values()]), strict=False)) if rows else {}
    lines = records.read_steps(folder / (ANSWERS if trial.config.metric else REWARDS))
    line = {one["step"]: one for one in lines}.get(run.saved_step)
    cause = f"{folder} was not evaluated at step {run.saved_step}, whose weights it saved."
    require(line is not None, cause, "Leave --eval_strategy and --eval_delay out.")
    assert line is not None
    values = [one["scores"][ranked_by.name] for one in line["answers"]] if trial.config.metric else line["rewards"]
    return {str(at): value for at, value in enumerate(values) if value is not None}


def _metrics(trial: Trial) -> list[str]:
    return [score_name(given) for given in trial.config.metric]


def _places(rows: Dataset) -> list[int]:
    return list(rows["record"])


def _tokens(rows: Dataset) -> dict[str, list[object]]:
    return rows.remove_columns(list(Origin._fields))[:]

"""Finds the run that a training command goes on with, for what must be known before its folder is opened."""

import dataclasses
import glob
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fa2_recipes.config import TrainConfig
from fa2_recipes.config.model import ModelConfig
from fa2_recipes.errors import InputError
from fa2_recipes.stored import migration, records
from fa2_recipes.terminal import console


def earlier_runs(config: ModelConfig, base: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    """The folders and the records of the runs that the command may go on with."""
    if not isinstance(config, TrainConfig):
        return
    # The default folder is named after the recipe, which the flags do not say.
    default = sorted(Path("runs").glob(f"*-{glob.escape(Path(base).name)}"))
    for folder in [Path(config.output_dir).expanduser()] if config.output_dir else default:
        with suppress(InputError):
            record = records.read_run(folder)
            is_ours = config.output_dir or record["config"].get("data") == list(config.data)
            begun_so = record["config"].get("overwrite") and record["status"] != "finished"
            if is_ours and (begun_so or not config.overwrite):
                yield folder, record


def keep_flags(config: ModelConfig, base: str, rows: str) -> None:
    """Gives the flags that the command leaves out the values that its run began with, where the default has changed."""
    if not isinstance(config, TrainConfig):
        return
    for folder, record in earlier_runs(config, base):
        can_go_on = record["status"] == "finished" or records.checkpoints(folder)
        kept = record.get("kept_flags", {})
        if can_go_on and record["data"].get("task") == rows and _is_same_recipe(config, record["config"].keys() - kept):
            # A copied recipe may lack a flag, and then does as it always did.
            for name, value in ((name, value) for name, value in kept.items() if hasattr(config, name)):
                now, default = (
                    getattr(config, name),
                    config.auto_method if name == "method" else getattr(type(config), name),
                )
                is_typed = name in config.typed_flags and name != "method" and now is not None
                if now == default != value and not is_typed:
                    console.say("run", f"{folder} keeps --{name} {value}, the default when it began")
                    setattr(config, name, value)
                    config.kept_from = str(folder)
            return


@contextmanager
def naming_earlier_run(config: ModelConfig, base: str) -> Iterator[None]:
    """Adds to a question about a column that the run in the folder began without that column, if it did."""
    try:
        yield
    except InputError as error:
        for folder, record in earlier_runs(config, base):
            if any(repr(name) in error.cause for name in migration.ignored_columns(record)):
                began = f"An earlier release began the run in {folder} without that column. To go on, keep it out."
                raise InputError(error.cause, f"{error.fix} {began}") from error
        raise


def _is_same_recipe(config: TrainConfig, flags: set[str]) -> bool:
    """Tells recipes that read the same rows apart by the flags that they add. A later release may add more."""
    shared = {field.name for field in dataclasses.fields(TrainConfig)}
    ours, theirs = {field.name for field in dataclasses.fields(config)} - shared, flags - shared
    return theirs <= ours and bool(theirs) == bool(ours)

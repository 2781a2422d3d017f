"""Runs the trials of a sweep one after another, and keeps what is known of them in the sweep's folder."""

import copy
import dataclasses
import gc
import io
import json
import shlex
import shutil
import sys
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from fa2_recipes.config.episode_flags import words_of
from fa2_recipes.errors import DivergedError, GuardError, InputError, Stopped, require
from fa2_recipes.lookup import hub
from fa2_recipes.models import dry_run
from fa2_recipes.models.shelf import Shelf
from fa2_recipes.reporting import history, page
from fa2_recipes.stored import records
from fa2_recipes.sweeping import comparing
from fa2_recipes.sweeping.standings import TITLE, Criterion, Standings
from fa2_recipes.sweeping.trials import Grid, Trial
from fa2_recipes.terminal import console

RECORD = "sweep.json"
Outcome = dict[str, Any]
"""A trial's `status` (finished, untrained, diverged or failed), and its `error`, or its `scores` and their `scorer`."""


def run(grid: Grid) -> None:
    """Trains the trials that are not done, ranks them all, and writes the page."""
    first = grid.trials[0].config
    base = "models" if {"model", "adapter"} & grid.tried.keys() else Path(hub.base_name(first)).resolve().name
    folder = Path(first.output_dir or f"runs/sweep-{grid.recipe}-{base}").expanduser()
    for trial in grid.trials:
        trial.config.output_dir = str(folder / trial.folder_name)
    criterion = comparing.criterion(grid)
    fingerprints = comparing.prepare(grid, criterion)
    is_new, lock = not folder.exists(), _claim(folder)
    try:
        _Series(grid, criterion, folder, fingerprints).run()
    finally:
        if is_new and list(folder.iterdir()) == [Path(lock.lock_file)]:
            shutil.rmtree(folder, ignore_errors=True)
        lock.release()


def _claim(folder: Path) -> FileLock:
    elsewhere, lock = "Give another --output_dir.", FileLock(folder / ".lock", timeout=0)
    require(not (folder / records.RUN).exists(), f"{folder} holds a {records.RUN} that no sweep wrote.", elsewhere)
    if (folder / RECORD).exists():
        fix = "Move it away, and the same command ranks the finished trials again. Or give another --output_dir."
        cause = f"{folder / RECORD} is damaged, or no sweep wrote it."
        require(_is_record(records.read_optional(folder / RECORD)), cause, fix)
    elif (folder / page.NAME).exists():
        is_ours = (folder / page.NAME).is_file() and TITLE.encode() in (folder / page.NAME).read_bytes()
        require(is_ours, f"{folder} holds a {page.NAME} that no sweep wrote.", elsewhere)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise InputError(f"Another command is using {folder}.", elsewhere) from error
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}.", elsewhere) from error
    return lock


def _is_record(record: dict[str, Any]) -> bool:
    outcomes = record.get("trials")
    return isinstance(outcomes, dict) and all(map(_is_outcome, outcomes.values()))


def _is_outcome(one: Any) -> bool:
    if not (isinstance(one, dict) and {"status", "command", "run"} <= one.keys()):
        return False
    scores = one.get("scores", None if one["status"] == "finished" else {})
    return isinstance(scores, dict) and all(isinstance(value, int | float) for value in scores.values())


class _Series:
    def __init__(self, grid: Grid, criterion: Criterion, folder: Path, fingerprints: dict[Trial, str]) -> None:
        self._grid, self._criterion, self._folder, self._shelf = grid, criterion, folder, Shelf()
        # Without the folder, so that a sweep which has moved goes on.
        self._commands = {
            trial: json.dumps(
                [dataclasses.asdict(trial.config) | {"output_dir": None}, fingerprints[trial]], default=str
            )
            for trial in grid.trials
        }
        self._scorer = comparing.scorer_files(grid, criterion)
        earlier = records.read_optional(folder / RECORD)
        # As in a single run, --overwrite starts anew unless it began the sweep that was stopped.
        starts_anew = grid.trials[0].config.overwrite and earlier.get("status") == "finished"
        self._outcomes: dict[str, Outcome] = {} if starts_anew else earlier.get("trials", {})

    def run(self) -> None:
        trials = self._grid.trials
        console.say("sweep", f"checking the settings of {len(trials)} trials")
        for trial in trials:
            if not self._is_settled(trial):
                self._check(trial)
        for number, trial in enumerate(trials, start=1):
            console.say("trial", f"{number} of {len(trials)}: {trial.name}", "bold magenta")
            self._outcomes[trial.folder_name] = self._outcome(trial) | {
                "values": trial.values,
                "command": self._commands[trial],
                "run": self._checksum(trial),
            }
            self._write({"status": "running"})
        self._conclude({trial: self._outcomes[trial.folder_name] for trial in trials})

    def _is_settled(self, trial: Trial) -> bool:
        """Whether its recipe would only train it once more.

        Without --overwrite, a finished trial goes through its recipe again, which notices a changed base.
        """
        known = self._outcomes.get(trial.folder_name, {})
        if (known.get("command"), known.get("run")) != (self._commands[trial], self._checksum(trial)):
            return False
        is_done = known["status"] != "failed" and known.get("scorer", self._scorer) == self._scorer
        return known["status"] == "diverged" or (trial.config.overwrite and is_done)

    def _check(self, trial: Trial) -> None:
        """Raises what the recipe would refuse before it reads the weights."""
        # The trial says it all again when it trains. But a model's own code is always named before it runs.
        messages = sys.stderr if trial.config.trust_remote_code else io.StringIO()
        with trial.named_in_errors(), redirect_stderr(messages), dry_run.until_weights():
            self._grid.main(copy.copy(trial.config))

    def _outcome(self, trial: Trial) -> Outcome:
        known, folder = self._outcomes.get(trial.folder_name, {}), self._folder / trial.folder_name
        if self._is_settled(trial):
            console.say("run", f"{folder} has {known['status']} already")
            return known
        try:
            self._train(trial)
            if records.read_run(folder)["status"] == "untrained":
                return {"status": "untrained"}
            if "scores" in known and known["run"] == self._checksum(trial):
                return known
            with self._shelf.in_use(keeps=False):
                scores = comparing.scores(folder, trial, self._criterion)
            return {"status": "finished", "scores": scores, "scorer": self._scorer}
        except (GuardError, InputError) as error:
            status = "diverged" if isinstance(error, DivergedError) else "failed"
            console.warn(f"{trial.name} {status}, and the other trials go on. {error}")
            return {"status": status, "error": error.cause}

    def _train(self, trial: Trial) -> None:
        # The last trial's trainer is held by reference cycles, and its memory must not count as this one's.
        gc.collect()
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        try:
            with self._shelf.in_use():
                self._grid.main(trial.config)
        except Stopped as stop:
            if stop.exit_code:
                raise
            console.say("run", stop.cause)
        finally:
            # transformers leaves its run open, and would log the next trial into it.
            if "wandb" in sys.modules:
                sys.modules["wandb"].finish()
        gc.collect()

    def _conclude(self, outcomes: dict[Trial, Outcome]) -> None:
        scores = {trial: one["scores"] for trial, one in outcomes.items() if one.get("scorer") == self._scorer}
        fates = {
            trial: "outdated" if "scores" in one else one["status"]
            for trial, one in outcomes.items()
            if trial not in scores
        }
        ranking = Standings(self._grid, self._criterion, scores, fates)
        table, remarks = ranking.table(), ranking.remarks()
        failed = [f"\n  {one.name}: {outcomes[one]['error']}" for one, fate in fates.items() if fate == "failed"]
        ranked = [
            {"trial": one.folder_name, **ranking.figures[one], "difference": ranking.differences.get(one)}
            for one in ranking.order
        ]
        about = {"ranked_by": self._criterion.name, "ranking": ranked, "remarks": remarks}
        self._write({"status": "failed" if failed else "finished"} | about)
        console.table(table.title, table.header, table.rows, stderr=False)
        for remark in remarks:
            console.terminal(stderr=False).print(console.plain(remark), soft_wrap=True)
        folders = [self._folder / trial.folder_name for trial in (*ranking.order, *fates) if self._checksum(trial)]
        if folders:
            html = page.render(history.read_all(folders), ranking=table, remarks=remarks)
            records.write_whole(self._folder / page.NAME, html, self._mode())
            console.say("report", str(self._folder / page.NAME))
        if failed:
            fix = "The warnings above give the fixes. The same command then trains only these trials."
            raise GuardError(f"These trials failed:{''.join(failed)}", fix)
        if "outdated" in fates.values():
            cause = f"The code behind {self._criterion.name} has changed since the outdated trials were scored."
            fix = (
                "Compare the trials' folders with `eval --run A B --metric ...`, or train them again with --overwrite."
            )
            raise GuardError(cause, fix)
        if not scores:
            raise GuardError("No trial gave a trained model.", "The warnings above say why. Try other values.")
        first = ranking.order[0]
        best = shlex.join([str(self._folder / first.folder_name), *words_of(vars(first.config))])
        console.say("next", f"python -m fa2_recipes.eval --run {best}")

    def _checksum(self, trial: Trial) -> str | None:
        """Changes whenever the trial's run does. None before it has begun."""
        path = self._folder / trial.folder_name / records.RUN
        return records.checksum(path) if path.is_file() else None

    def _mode(self) -> int:
        """What the sweep writes is as private as its runs are."""
        return records.shared_mode(*self._folder.glob(f"*/{records.RUN}"))

    def _write(self, about: dict[str, Any]) -> None:
        record = {"recipe": self._grid.recipe, "tried": self._grid.tried} | about | {"trials": self._outcomes}
        records.write_whole(self._folder / RECORD, json.dumps(record, indent=1), self._mode())

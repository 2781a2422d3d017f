"""Decides whether a folder may be used for a run: afresh, to resume, or not at all."""

import fnmatch
import os
import re
import shlex
import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fa2_recipes.config import TrainConfig
from fa2_recipes.data import Prepared
from fa2_recipes.errors import InputError, Stopped
from fa2_recipes.reporting import card
from fa2_recipes.reporting.scores import SCORES
from fa2_recipes.runs import comparison, storage
from fa2_recipes.stored import records
from fa2_recipes.terminal import console

LOCK, REPLACED = ".lock", ".replaced"
_ELSEWHERE = "Give another --output_dir"
# The names that a run may write, besides its checkpoints.
_WRITTEN = (
    "metrics.jsonl report.html README.md adapter_* model*.safetensors* config.json generation_config.json tokenizer* "
    "chat_template.jinja special_tokens_map.json *processor_config.json modeling_reward.py held_out_rows.parquet "
    "held_out_tokens.parquet held_out_answers.jsonl held_out_rewards.jsonl held_out_scores.json trained_prompts.npy "
    "held_out_images.parquet"
)


class RunFolder:
    """Used by the first process only. Nothing in the folder changes until `begin`."""

    def __init__(self, path: Path, config: TrainConfig, rows: Prepared) -> None:
        self.path, self.config, self._rows = path, config, rows
        self.earlier: dict[str, Any] | None = None
        """The record that the folder held."""
        self._lock = FileLock(path / LOCK, timeout=0)
        self._is_new = not path.exists()
        self._damaged: list[Path] = []
        self._has_moved_earlier = False
        self._spared: tuple[str, ...] = ()

    def open(self, record: dict[str, Any]) -> tuple[int, Path] | None:
        """Locks the folder. Returns the step and the checkpoint to resume from, if there is one."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout as error:
            raise InputError(f"Another run is using {self.path}.", f"{_ELSEWHERE}, or wait for it to end.") from error
        except OSError as error:
            raise InputError(f"Cannot write in {self.path}: {error.strerror}.", f"{_ELSEWHERE}.") from error
        if (self.path / records.RUN).exists():
            self.earlier = records.read_run(self.path)
        self._check_strangers()
        earlier = self.earlier
        if earlier and self._is_meant_to_go_on(earlier, record) and (checkpoint := self._resumable(earlier, record)):
            record |= {name: earlier[name].copy() for name in ("audit", "results")}
            record["files"] = sorted({*record["files"], *earlier["files"]})
            return checkpoint
        if kept := self.config.kept_from:
            cause = f"This command took the earlier defaults of the run in {kept}, but does not go on with that run."
            raise InputError(cause, f"{_ELSEWHERE}, or delete that folder, to start anew with today's defaults.")
        if earlier:
            self._check_inputs(record)
        return None

    def begin(self, record: dict[str, Any], step: int | None) -> None:
        """Clears away what the earlier run wrote after `step`, or all of it. No weights are deleted yet."""
        for path in self._damaged:
            console.say("run", f"{path} is set aside as {storage.set_aside(path)}, for you to mend or delete")
        if self.earlier and card.is_edited(self.path):
            # Now, while the record still is the one that the card was made from.
            records.write_whole(self.path / card.UNEDITED, card.unedited(self.path))
            self._spared = (card.NAME, card.UNEDITED)
            console.say("run", f"your edits of {self.path / card.NAME} are kept")
        if step is None and self.earlier:
            self._clear(self.earlier)
        records.write_run(self.path, record)
        self._metrics_before = (self.path / records.METRICS).read_text() if records.read_metrics(self.path) else ""
        records.rewind(self.path / records.METRICS, step)

    def undo(self, record: dict[str, Any]) -> bool:
        """For a run that ends before it has taken a step: puts back the run that it was to replace or to extend."""
        if self._has_moved_earlier:
            _remove(self._owned(record))
            for path in sorted((self.path / REPLACED).iterdir(), key=lambda path: path.name == records.RUN):
                path.replace(self.path / path.name)
            (self.path / REPLACED).rmdir()
        elif self.earlier and self.earlier["status"] == "finished" and not self.config.overwrite:
            _remove([self.path / name for name in {*record["files"]} - {*self.earlier["files"]}])
            records.write_whole(self.path / records.METRICS, self._metrics_before)
            records.write_run(self.path, self.earlier)
        else:
            return False
        return True

    def drop_replaced(self) -> None:
        """Deletes the run that --overwrite moved aside. Call it once the new run has something whole."""
        self._has_moved_earlier = False
        shutil.rmtree(self.path / REPLACED, ignore_errors=True)

    def close(self) -> None:
        if self._lock.is_locked:
            if self._is_new and [path.name for path in self.path.iterdir()] == [LOCK]:
                shutil.rmtree(self.path, ignore_errors=True)
            self._lock.release()

    def _is_meant_to_go_on(self, earlier: dict[str, Any], record: dict[str, Any]) -> bool:
        finished, has_checkpoints = earlier["status"] == "finished", bool(records.checkpoints(self.path))
        if not self.config.overwrite:
            return finished or has_checkpoints
        # The very command that began this run is given again, as from a shell's history or by a scheduler.
        return (
            has_checkpoints
            and not finished
            and bool(earlier["config"].get("overwrite"))
            and earlier.get("recipe_checksum", record["recipe_checksum"]) == record["recipe_checksum"]
            and comparison.has_same_length(earlier, record)
            and not comparison.changes(earlier, record, self.config)
            and not comparison.base_change(earlier, record)
        )

    def _resumable(self, earlier: dict[str, Any], record: dict[str, Any]) -> tuple[int, Path] | None:
        self._check_same(earlier, record)
        finished, steps = earlier["status"] == "finished", comparison.planned_steps(earlier)
        is_done = comparison.has_same_length(earlier, record) or comparison.planned_steps(record) == steps
        if finished and is_done and earlier["data"].get("fingerprint") == record["data"]["fingerprint"]:
            raise Stopped(f"{self.path} is already finished. --overwrite trains it again.", 0)
        if finished and is_done and self._has_same_files(earlier, record):
            cause = f"{self.path} is already finished, by an earlier release that read its data otherwise."
            raise Stopped(f"{cause} --overwrite trains it again, on the rows as they are read now.", 0)
        for step, path in records.checkpoints(self.path):
            if (damage := records.checkpoint_damage(path)) is None:
                self._check_release(earlier, record, self.path if finished else path)
                if self.config.overwrite:
                    console.say("run", "--overwrite began this very run, so it goes on; delete the folder to restart")
                return step, path
            console.warn(f"{path} is ignored: {damage}")
            self._damaged.append(path)
        if finished:
            self._check_release(earlier, record, self.path)
            raise InputError(
                f"{self.path} finished after {steps:,} steps, and holds no whole checkpoint to go on from.",
                f"Next time give --save_steps, which keeps the last checkpoint. For now, {self._further(self.path)}",
            )
        return None

    def _has_same_files(self, earlier: dict[str, Any], record: dict[str, Any]) -> bool:
        """Whether the command names its data as the run did, and no file of it was written after the run."""
        files = [source.content for source in self._rows.sources]
        files += [Path(name) for name in [self.config.chat_template] if name and os.path.isfile(name)]  # noqa: PTH113
        ended = (self.path / records.RUN).stat().st_mtime
        are_older = all(isinstance(file, Path) and file.stat().st_mtime <= ended for file in files)
        return are_older and comparison.names_same_rows(earlier, record)

    def _check_release(self, earlier: dict[str, Any], record: dict[str, Any], weights: Path) -> None:
        if obstacle := comparison.obstacle(earlier, record):
            cause = f"{self.path} is from an earlier release, and cannot go on: {obstacle}. The folder is untouched."
            raise InputError(cause, f"Go on with the release that began it. Or {self._further(weights)}")

    def _further(self, weights: Path) -> str:
        """How a new run starts from the `weights` of this run or of one of its checkpoints."""
        name = shlex.quote(str(weights))
        start = f"--adapter {name}" if self.config.chosen_method.has_adapter else f"--model {name}"
        if not self.config.chosen_method.has_adapter and weights != self.path:
            start = f"the --model that `fa2-recipes merge --run {name}` writes"
        return f"train its weights further with {start} and another --output_dir."

    def _clear(self, earlier: dict[str, Any]) -> None:
        """Moves the earlier run's files to `REPLACED` if it has weights, and else deletes them."""
        owned = self._owned(earlier)
        if not any(path.name.startswith("checkpoint-") or path.suffix == ".safetensors" for path in owned):
            _remove(owned)
            return
        self.drop_replaced()
        (self.path / REPLACED).mkdir()
        shutil.copy(self.path / records.RUN, self.path / REPLACED)
        self._has_moved_earlier = True
        # First, so that a crash in between leaves no finished run that lacks its weights.
        records.write_run(self.path, earlier | {"status": "interrupted"})
        for path in owned:
            path.rename(self.path / REPLACED / path.name)

    def _owned(self, record: dict[str, Any] | None) -> list[Path]:
        if record is None:
            return []
        # By listing the folder, so that a name in run.json can never reach outside it.
        names = (*record["files"], SCORES, card.UNEDITED, records.UPLOADS, records.RETRY)
        named = [path for path in self.path.iterdir() if path.name in names and path.name not in self._spared]
        return [path for _, path in records.checkpoints(self.path)] + named

    def _check_strangers(self) -> None:
        owned = self._owned(self.earlier)
        for path in sorted(self.path.iterdir()):
            clashes = any(fnmatch.fnmatchcase(path.name, name) for name in _WRITTEN.split())
            if (clashes or re.fullmatch(r"checkpoint-\d+", path.name)) and path not in owned:
                cause = f"{path} was not written by a run, and would be replaced."
                raise InputError(cause, f"{_ELSEWHERE}, or move it away.")

    def _check_inputs(self, record: dict[str, Any]) -> None:
        config, owned = self.config, [path.resolve() for path in (*self._owned(self.earlier), self.path / REPLACED)]
        models = record["base_model"], config.adapter, record.get("teacher", {}).get("place")
        for name in filter(None, (*models, config.chat_template, *config.data, *config.eval_data)):
            source = Path(name).resolve()
            is_model = name in models and source == self.path.resolve()
            if is_model or any(source.is_relative_to(path) for path in owned):
                raise InputError(f"This run reads {name}, which starting afresh would remove.", f"{_ELSEWHERE}.")

    def _check_same(self, earlier: dict[str, Any], record: dict[str, Any]) -> None:
        changes, base = comparison.changes(earlier, record, self.config), comparison.base_change(earlier, record)
        fix = f"Restore the old settings to resume. {_ELSEWHERE}, or add --overwrite, to start anew."
        if base and self.config.allow_changed_base:
            console.warn(f"{base}. It is taken, as --allow_changed_base asks")
        elif base:
            changes.append(base)
            fix += " --model may name a copy of the original base, and --allow_changed_base takes this one."
        if changes:
            raise InputError(f"{self.path} holds another run: {'; '.join(changes)}.", fix)


def _remove(paths: list[Path]) -> None:
    for path in paths:
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)

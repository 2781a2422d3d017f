"""Decides whether a folder may be used for a run: afresh, to resume, or not at all."""

import fnmatch
import json
import re
import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fa2_recipes import cli, records
from fa2_recipes.config import TrainConfig
from fa2_recipes.errors import InputError, Stopped
from fa2_recipes.runs import storage
from fa2_recipes.runs.settings import ONLY_LOGGING

LOCK = ".lock"
_ELSEWHERE = "Give another --output_dir"
# The names that a run may write, besides its checkpoints.
_WRITTEN = (
    "metrics.jsonl report.html README.md adapter_* model*.safetensors* config.json generation_config.json tokenizer* "
    "chat_template.jinja special_tokens_map.json"
)
# The rows, the adapter and the base's files are compared themselves, so their names may change too.
_MAY_CHANGE = {"output_dir", "overwrite", "max_memory", "report_to", "save_steps"}
_MAY_CHANGE |= {"data", "eval_data", "adapter", "revision"}


class RunFolder:
    """Used by the first process only. Nothing in the folder changes until `begin`."""

    def __init__(self, path: Path, config: TrainConfig) -> None:
        self.path, self.config = path, config
        self._lock = FileLock(path / LOCK, timeout=0)
        self._is_new = not path.exists()
        self._earlier: dict[str, Any] | None = None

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
            self._earlier = records.read_run(self.path)
        self._check_strangers()
        if self._earlier is None:
            return None
        finished = self._earlier["status"] == "finished"
        if not self.config.overwrite and (finished or storage.checkpoints(self.path)):
            self._check_same(self._earlier, record)
            if finished:
                raise Stopped(f"{self.path} is already finished. --overwrite trains it again.", 0)
            if checkpoint := storage.latest_checkpoint(self.path):
                record |= {name: self._earlier[name] for name in ("audit", "results")}
                return checkpoint
        self._check_inputs(record)
        return None

    def begin(self, record: dict[str, Any], step: int | None) -> None:
        """Removes what the earlier run wrote after `step`, or all of it."""
        if step is None:
            # First, so that a crash in between leaves no finished run that lacks its weights.
            if self._earlier:
                records.write_run(self.path, self._earlier | {"status": "interrupted"})
            for path in self._owned():
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        elif self._earlier:
            record["files"] = self._earlier["files"]
        records.write_run(self.path, record)
        records.rewind_metrics(self.path, -1 if step is None else step)

    def close(self) -> None:
        if self._lock.is_locked:
            if self._is_new and [path.name for path in self.path.iterdir()] == [LOCK]:
                shutil.rmtree(self.path, ignore_errors=True)
            self._lock.release()

    def _owned(self) -> list[Path]:
        if self._earlier is None:
            return []
        # By listing the folder, so that a name in run.json can never reach outside it.
        named = [path for path in self.path.iterdir() if path.name in self._earlier["files"]]
        return [path for _, path in storage.checkpoints(self.path)] + named

    def _check_strangers(self) -> None:
        owned = self._owned()
        for path in sorted(self.path.iterdir()):
            clashes = any(fnmatch.fnmatchcase(path.name, name) for name in _WRITTEN.split())
            if (clashes or re.fullmatch(r"checkpoint-\d+", path.name)) and path not in owned:
                cause = f"{path} was not written by a run, and would be replaced."
                raise InputError(cause, f"{_ELSEWHERE}, or move it away.")

    def _check_inputs(self, record: dict[str, Any]) -> None:
        config, owned = self.config, [path.resolve() for path in self._owned()]
        for name in filter(
            None, (record["base_model"], config.adapter, config.chat_template, *config.data, *config.eval_data)
        ):
            source = Path(name).resolve()
            is_model = name in (record["base_model"], config.adapter) and source == self.path.resolve()
            if is_model or any(source.is_relative_to(path) for path in owned):
                raise InputError(f"This run reads {name}, which starting afresh would remove.", f"{_ELSEWHERE}.")

    def _check_same(self, earlier: dict[str, Any], record: dict[str, Any]) -> None:
        before, now = _decisive(earlier), _decisive(json.loads(json.dumps(record, default=str)))
        # A flag that only one of two releases has is no change.
        changes = [
            f"{key} was {before[key]} and is now {now[key]}" for key in now if before.get(key, now[key]) != now[key]
        ]
        if earlier["data"].get("fingerprint") != record["data"]["fingerprint"]:
            changes.append("the data's rows or tokens differ")
        if earlier.get("base_identity") != record["base_identity"]:
            changes.append(
                f"the base's files were {earlier.get('base_identity')} and are now {record['base_identity']}"
            )
        if earlier.get("adapter_checksum") != record["adapter_checksum"]:
            changes.append("the weights of --adapter differ")
        if changes:
            cause = f"{self.path} holds another run: {'; '.join(changes)}."
            raise InputError(
                cause, f"Restore the old settings to resume. {_ELSEWHERE}, or add --overwrite, to start anew."
            )


def _decisive(record: dict[str, Any]) -> dict[str, Any]:
    config = record["config"] | {"model": record["base_model"]}
    extra = cli.key_values("trainer_args", config["trainer_args"])
    config["trainer_args"] = {key: value for key, value in extra.items() if key not in ONLY_LOGGING}
    return {"the recipe": record["task"]} | {f"--{key}": config[key] for key in config if key not in _MAY_CHANGE}

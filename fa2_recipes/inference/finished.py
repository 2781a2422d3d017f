"""Opens the folder of a finished run, or says what is wrong with it. Needs no torch, so a refusal comes at once."""

import dataclasses
import glob
import json
import os
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from fa2_recipes import hub, records
from fa2_recipes.config import DataConfig
from fa2_recipes.config.model import require
from fa2_recipes.errors import InputError, first_line

_RESTORE = "Restore it from a copy, or train again with --overwrite."
_UNFINISHED = {
    "running": "is still running, or was killed",
    "interrupted": "was interrupted",
    "failed": "failed",
}


class FinishedRun:
    def __init__(self, name: str) -> None:
        self.folder = Path(name).expanduser()
        self.record = records.read_run(self.folder)
        self._check_status()
        self.flags: dict[str, Any] = self.record["config"]
        self.task: str = self.record["task"]
        self.method: str = self.flags.get("method", "")
        self.precision: str = self.record["results"].get("precision", "")
        self.base: str = self.record.get("base_model", "")
        is_whole = (
            self.task in ("sft", "dpo", "reward")
            and self.method in ("qlora", "lora", "full")
            and self.precision in ("bf16", "fp16", "fp32")
            and isinstance(self.base, str)
            and bool(self.base)
        )
        cause = f"{self.folder / records.RUN} is damaged: it lacks the recipe, method, precision or base model."
        require(is_whole, cause, _RESTORE)
        self._check_files()
        self.revision: str | None = self.flags.get("revision")
        if self.method != "full":
            self.revision = hub.adapter_settings(str(self.folder)).get("revision")

    def check_base(self) -> None:
        fix = f"Put it back, or write its new place as base_model in {self.folder / records.RUN}."
        is_gone = Path(self.base).is_absolute() and not Path(self.base).is_dir()
        require(not is_gone, f"The base model of {self.folder} was in {self.base}, which is gone.", fix)

    def data_config(self, **changes: Any) -> DataConfig:
        """The run's data flags, with the tokenizer and the template that it saved."""
        known = {field.name for field in dataclasses.fields(DataConfig)} & self.flags.keys()
        flags = {name: self.flags[name] for name in known}
        flags |= {name: tuple(map(self.locate, flags.get(name, ()))) for name in ("data", "eval_data")}
        flags |= {"columns": tuple(flags.get("columns", ())), "chat_template": None}
        if self.method == "full":
            flags |= {"model": str(self.folder), "adapter": None, "revision": None}
        else:
            self.check_base()
            flags |= {"model": self.base, "adapter": str(self.folder), "revision": self.revision}
        return DataConfig(**flags | changes)

    def locate(self, name: str) -> str:
        """A path among the run's flags. It was relative to where the run was started, which may not be here."""
        output = Path(self.flags.get("output_dir") or f"runs/{self.folder.resolve().name}").parts
        folder = Path(os.path.abspath(self.folder)).parts  # noqa: PTH100 (links must stay as they are)
        if output and folder[-len(output) :] == output and len(folder) > len(output):
            path = Path(*folder[: -len(output)], name)
            if Path(*folder[: -len(output)]) != Path.cwd() and (path.exists() or glob.glob(str(path))):  # noqa: PTH207
                return str(path)
        return name

    def _check_status(self) -> None:
        status = self.record["status"]
        if status != "finished":
            what = _UNFINISHED.get(status, f"has the status {status!r}")
            raise InputError(
                f"The run in {self.folder} {what}, so it has no trained model.",
                "Let it finish: its training command goes on from the last checkpoint. "
                f"`fa2-recipes report --run {self.folder}` shows how far it came.",
            )

    def _check_files(self) -> None:
        weights = ("config.json",) if self.method == "full" else ("adapter_config.json", "adapter_model.safetensors")
        # Without its own tokenizer or template, the run would quietly get the base model's.
        kinds = ("tokenizer", "chat_template", "model")
        written = [name for name in self.record["files"] if isinstance(name, str) and name.startswith(kinds)]
        for name in dict.fromkeys([*weights, "tokenizer_config.json", *written]):
            path = self.folder / name
            require(path.is_file(), f"The run in {self.folder} has lost its {name}.", _RESTORE)
            try:
                if path.suffix == ".safetensors":
                    safe_open(path, "numpy")
                elif path.suffix == ".json":
                    json.loads(path.read_bytes())
            except (OSError, ValueError, SafetensorError) as error:
                raise InputError(f"{path} is damaged: {first_line(error)}.", _RESTORE) from error

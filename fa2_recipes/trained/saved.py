"""Finds out what a trained model's folder holds, or says what is wrong with it. Needs no torch, so it is quick."""

import dataclasses
import glob
import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any, get_args

from safetensors import SafetensorError, safe_open

from fa2_recipes.config import DataConfig
from fa2_recipes.config.data import is_jinja
from fa2_recipes.config.method import LORA, METHODS, QLORA, Method
from fa2_recipes.config.model import ModelConfig
from fa2_recipes.config.objective import Objective, Rows
from fa2_recipes.config.opening import OpenFlags
from fa2_recipes.config.recipes import REWARD, SFT, recorded
from fa2_recipes.errors import InputError, refusing, require
from fa2_recipes.lookup import adapter_files, hub, remote_code, trained_images
from fa2_recipes.stored import identity, records
from fa2_recipes.terminal import console

_RESTORE = "Restore it from a copy, or train again with --overwrite."
_UNFINISHED = {"running": "is still running, or was killed", "interrupted": "was interrupted", "failed": "failed"}
_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors")
# The files that make up an adapter and its tokenizer.
_ADAPTER_FILES = ("adapter_*", "tokenizer*", "chat_template*", "*_tokens*.json", "vocab.*", "merges.txt", "*.py")


class SavedModel:
    """A finished run, a checkpoint of a run, or a LoRA adapter from elsewhere."""

    name: str
    """As the user wrote it."""
    folder: Path
    """Holds the weights. For an adapter's checkpoint it is a private copy, as the run may remove the original."""
    run_folder: Path | None = None
    """Holds run.json. An adapter from elsewhere has none, and its `record` and `flags` are empty."""
    gets_images = False
    """A caller that will show it images sets this before it loads the tokenizer, whatever the run was trained on."""
    step: int | None = None
    """A checkpoint's step."""
    objective: Objective
    method: Method
    precision: str
    base: str
    revision: str | None

    def __init__(self, given: OpenFlags) -> None:
        self.name, self.folder, self._given = given.run, Path(given.run).expanduser(), given
        self.record: dict[str, Any] = {}
        self.flags: dict[str, Any] = {}
        self.trust_remote_code = given.trust_remote_code
        place = Path(os.path.realpath(self.folder))
        numbered = re.fullmatch(r"checkpoint-(\d+)", place.name)
        if numbered and (place.parent / records.RUN).exists():
            self._open_checkpoint(place.parent, int(numbered[1]))
        elif (place / records.RUN).exists() or (place / records.METRICS).exists():
            self._open_run()
        else:
            self._open_adapter()
        self.check_code(self.data_config())
        if given.load_in_4bit is not None and given.load_in_4bit != self.method.quantizes_base:
            cause = f"--load_in_4bit is for an adapter's base, and all weights of {self.name} were trained."
            require(self.method.has_adapter, cause, "Leave it out.")
            cause = f"{self.base} is stored in 4 bits, so --load_in_4bit cannot be false."
            require(not _is_4_bit(self._base_config()), cause, "Leave it out.")
            self.method = QLORA if given.load_in_4bit else LORA

    @property
    def task(self) -> str:
        """The recipe that trained it. A copy under a name of its own counts as the recipe whose trainer it has."""
        return self.objective.variant_of or self.objective.name

    @property
    def needs_base(self) -> bool:
        """False for a finished run that trained all weights, since its folder is a whole model."""
        return self.method.has_adapter or self.step is not None

    @property
    def weights(self) -> tuple[str, str | None]:
        """The name and the revision of the whole model, where that needs no base."""
        return str(self.folder), None

    @property
    def description(self) -> str:
        return f"{self.name}: {self.task}, {self.method.name} on {self.base}"

    @property
    def is_as_finished(self) -> bool:
        """Whether this is the model that the run's report describes."""
        is_changed = self._given.allow_changed_base or self.method.name != self.flags.get("method")
        return self.step is None and not is_changed

    def check_base(self) -> None:
        """Sets `base` and `revision` to the model that training began from. Raises if it is gone or has changed."""
        if self.run_folder is not None:
            given = self._given
            self.base, commit = identity.recorded_base(
                self.run_folder, self.record, given.model, given.allow_changed_base
            )
            self.revision = commit or (self.revision if self.base == self.record["base_model"] else None)

    def check_code(self, model: ModelConfig) -> None:
        """Names the Python files that loading `model` imports. Only the caller can allow that, and never run.json.

        Without its own code, a model that was trained with it might load as one of transformers' classes.
        """
        if self.trust_remote_code:
            remote_code.announce(model)
        elif self.flags.get("trust_remote_code") and (files := remote_code.named_files(model)):
            cause = f"{self.name} was trained with Python code that comes with its model: {', '.join(map(str, files))}."
            raise InputError(cause, "Read that code, then add --trust_remote_code.")

    def data_config(self, **changes: Any) -> DataConfig:
        """The run's data flags, with the tokenizer and the template that it saved."""
        known = {field.name for field in dataclasses.fields(DataConfig)} & self.flags.keys()
        flags = {name: self.flags[name] for name in known}
        flags |= {name: tuple(map(self.locate, flags.get(name, ()))) for name in ("data", "eval_data")}
        flags |= {"model": self.base, "revision": self.revision, "trust_remote_code": self.trust_remote_code}
        flags["adapter"] = None
        flags["image_root"] = flags.get("image_root") and self.locate(flags["image_root"])
        read = self.record.get("data", {})
        if self.record:
            images = trained_images.of_run(self.record)
        else:
            adapter = ModelConfig(model=self.base, adapter=str(self.folder), revision=self.revision)
            images = trained_images.of_start(adapter)
        if images:
            flags["max_pixels"] = images["max_pixels"]
        if self.method.has_adapter:
            flags |= {"adapter": str(self.folder), "chat_template": None}
        elif not self.needs_base:
            flags |= {"model": str(self.folder), "revision": None, "chat_template": None}
        elif flags.get("chat_template") and not is_jinja(flags["chat_template"]):
            # A checkpoint of all weights has no tokenizer, so that is made again as training made it.
            flags["chat_template"] = self.locate(flags["chat_template"])
        config = DataConfig(**flags | changes)
        config.has_environment = bool(read.get("has_environment"))
        config.tool_schemas = read.get("tool_schemas", {})
        config.has_images = self.gets_images or bool(images)
        is_made_again = not self.method.has_adapter and self.needs_base
        config.adds_end_token = is_made_again and bool(self.record.get("end_token_ids"))
        if is_made_again:
            usual = self.record["data"].get("template_defaults", ())
            config.chat_template_kwargs = (*usual, *config.chat_template_kwargs)
        return config

    def checksum(self) -> str:
        """Changes when the weights do: the run's own, or those of the base that it needs."""
        if not self.needs_base:
            return _checksum(*self.weights)
        own = sorted(self.folder.glob("adapter_*")) if self.method.has_adapter else [self.folder / records.MANIFEST]
        return " ".join([*map(records.checksum, own), _checksum(self.base, self.revision)])

    def locate(self, name: str) -> str:
        """A path among the run's flags. It was relative to where the run was started, which may not be here."""
        home = self.run_folder or self.folder
        output = Path(self.flags.get("output_dir") or f"runs/{home.resolve().name}").parts
        folder = Path(os.path.abspath(home)).parts  # noqa: PTH100 (links must stay as they are)
        if output and folder[-len(output) :] == output and len(folder) > len(output):
            path = Path(*folder[: -len(output)], name)
            if Path(*folder[: -len(output)]) != Path.cwd() and (path.exists() or glob.glob(str(path))):  # noqa: PTH207
                return str(path)
        return name

    def _open_run(self) -> None:
        record = records.read_run(self.folder)
        if (status := record["status"]) not in ("finished", "untrained"):
            newest = next((f"Give --run {path}, or let" for _, path in records.checkpoints(self.folder)), "Let")
            raise InputError(
                f"The run in {self.name} {_UNFINISHED.get(status, f'has the status {status!r}')}, "
                "so it has no trained model.",
                f"{newest} it finish: its training command goes on from the last checkpoint. "
                f"`fa2-recipes report --run {self.name}` shows how far it came.",
            )
        if status == "untrained":
            console.warn(f"The run in {self.name} trained nothing, so its weights are those that it began with")
        self._read_record(self.folder, record)
        # Without its own tokenizer or template, the run would quietly get the base model's.
        kinds = ("tokenizer", "chat_template", "model")
        written = [name for name in record["files"] if isinstance(name, str) and name.startswith(kinds)]
        self._check_files(
            [*(_ADAPTER if self.method.has_adapter else ("config.json",)), "tokenizer_config.json", *written]
        )
        if self.needs_base or self._given.model:
            self.check_base()

    def _open_checkpoint(self, run_folder: Path, step: int) -> None:
        self.step = step
        self._read_record(run_folder, records.read_run(run_folder))
        fix = f"Take another checkpoint in {run_folder}. A run keeps only its newest ones."
        require(self.folder.is_dir(), f"There is no folder {self.name}.", fix)
        if damage := records.checkpoint_damage(self.folder):
            raise InputError(f"{self.name} is damaged: {damage}.", fix)
        if self.method.has_adapter:
            self._copy = tempfile.TemporaryDirectory(prefix="fa2_recipes-")
            with refusing(f"Cannot read {self.name}", fix):
                for path in {path for pattern in _ADAPTER_FILES for path in self.folder.glob(pattern)}:
                    shutil.copy(path, self._copy.name)
            self.folder = Path(self._copy.name)
            self._check_files([*_ADAPTER, "tokenizer_config.json"])
        self.check_base()

    def _read_record(self, run_folder: Path, record: dict[str, Any]) -> None:
        self.run_folder, self.record, self.flags = run_folder, record, record["config"]
        self.objective, self.precision = recorded(record), record["results"].get("precision", "")
        self.base, self.revision = record.get("base_model", ""), self.flags.get("revision")
        is_whole = self.objective.rows in get_args(Rows) and str(self.flags.get("method")) in METHODS
        is_whole &= self.precision in _PRECISIONS.values() and isinstance(self.base, str) and bool(self.base)
        cause = f"{run_folder / records.RUN} is damaged: it lacks the recipe, method, precision or base model."
        require(is_whole, cause, _RESTORE)
        self.method = METHODS[self.flags["method"]]

    def _open_adapter(self) -> None:
        fix = "Name the --output_dir of a training run, one of its checkpoints, or a LoRA adapter."
        if not self.folder.is_dir():
            is_hub_name = _HUB_NAME.fullmatch(self.name) and not self.folder.parent.exists()
            require(bool(is_hub_name), f"There is no folder {self.name}.", fix)
            self.folder = _downloaded(self.name)
        cause = f"{self.name} holds no {records.RUN} and no adapter_config.json."
        require((self.folder / "adapter_config.json").is_file(), cause, fix)
        settings = hub.adapter_settings(str(self.folder))
        adapter_files.require_lora(str(self.folder), self.name)
        self._check_files(() if (self.folder / "adapter_model.bin").is_file() else _ADAPTER)
        self._find_adapters_base(settings.get("base_model_name_or_path") or "", settings.get("revision"))
        config = self._base_config()
        # An adapter that names no task may also sit on a classifier, whose own head it left as it was.
        on_classifier = not settings.get("task_type") and "SequenceClassification" in str(config.get("architectures"))
        self.objective = REWARD if on_classifier or adapter_files.is_reward_model(str(self.folder)) else SFT
        self.method = QLORA if self._describe_base(config) else LORA

    def _describe_base(self, config: dict[str, Any]) -> bool:
        """Takes the precision in which the base is stored. Returns whether it is stored in 4 bits."""
        self.precision = _PRECISIONS.get(config.get("dtype") or config.get("torch_dtype", ""), "bf16")
        return _is_4_bit(config)

    def _find_adapters_base(self, named: str, revision: str | None) -> None:
        """Sets `base` and `revision`. An adapter records only a name, so another --model needs the same files."""
        named, given = (os.path.expanduser(name) for name in (named, self._given.model or ""))  # noqa: PTH111
        self.base = given or named
        self.revision = revision if self.base == named else None
        fix = "Name the model that it was trained on with --model"
        require(bool(self.base), f"{self.name} does not name its base model.", f"{fix}.")
        if self.base.startswith(("/", ".")) and not Path(self.base).is_dir():
            require(not given, f"There is no folder {given}.", "Check the path after --model.")
            cause = f"The base model of {self.name} was in {named}, which is gone."
            raise InputError(cause, f"Put it back. Or {fix.lower()}, and add --allow_changed_base.")
        if not named or self.base == named:
            return
        theirs, ours = _on_disk(named, revision), _on_disk(given, None)
        if theirs and ours and (theirs.samefile(ours) or identity.checksum(theirs) == identity.checksum(ours)):
            return
        finding = "is another model" if theirs and ours else "cannot be compared with it"
        cause = f"{self.name} was made for {named}, not for {given}, which {finding}."
        fix = "Leave --model out, or add" if theirs or _HUB_NAME.fullmatch(named) else "Add"
        identity.refuse(cause, self._given.allow_changed_base, fix)

    def _base_config(self) -> dict[str, Any]:
        path = hub.find_file(self.base, "config.json", self.revision)
        if path is None:
            raise InputError(f"{self.base} holds no config.json.", "Name the base model with --model.")
        with hub.explained(self.base):
            return json.loads(path.read_bytes())

    def _check_files(self, names: list[str] | tuple[str, ...]) -> None:
        fix = _RESTORE if self.run_folder else "Restore it from a copy."
        for name in dict.fromkeys(names):
            path = self.folder / name
            require(path.is_file(), f"{self.name} has lost its {name}.", fix)
            with refusing(f"{Path(self.name, name)} is damaged", fix, (OSError, ValueError, SafetensorError)):
                if path.suffix == ".safetensors":
                    safe_open(path, "numpy")
                elif path.suffix == ".json":
                    json.loads(path.read_bytes())


def _checksum(name: str, revision: str | None) -> str:
    """A hash of a model's folder, or its commit on the Hub."""
    if Path(name).is_dir():
        return identity.checksum(Path(name))
    return path.parent.name if (path := hub.find_file(name, "config.json", revision)) else ""


def _is_4_bit(config: dict[str, Any]) -> bool:
    """Whether a model stays quantized when it is loaded. FP8 and MXFP4 are dequantized."""
    return bool((config.get("quantization_config") or {}).get("load_in_4bit"))


def _on_disk(name: str, revision: str | None) -> Path | None:
    """The folder with a model's weights: its own, or its snapshot in the Hub's cache. Nothing is downloaded."""
    from huggingface_hub import try_to_load_from_cache

    folder = Path(name)
    if not folder.is_dir() and _HUB_NAME.fullmatch(name):
        with hub.explained(name):
            cached = try_to_load_from_cache(name, "config.json", revision=revision)
        folder = Path(cached).parent if isinstance(cached, str) else folder
    return folder if any(folder.glob("*.safetensors")) or any(folder.glob("*.bin")) else None


def _downloaded(name: str) -> Path:
    from huggingface_hub import snapshot_download

    wanted = [*_ADAPTER_FILES, *adapter_files.BESIDE, *trained_images.PROCESSOR_FILES]
    with hub.explained(name):
        return Path(snapshot_download(name, allow_patterns=wanted))

"""Finds a model or an adapter by name, and says why when it cannot. Loads no weights."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fa2_recipes.config.model import ModelConfig
from fa2_recipes.errors import InputError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def base_name(config: ModelConfig) -> str:
    """The base model: `--model`, or else the one that `--adapter` was trained on."""
    name = config.model or adapter_settings(str(config.adapter)).get("base_model_name_or_path")
    if not name:
        raise InputError(f"The adapter {config.adapter} does not name its base model.", "Add --model.")
    return name


def base_revision(config: ModelConfig) -> str | None:
    if config.revision is None and config.adapter and not config.model:
        return adapter_settings(config.adapter).get("revision")
    return config.revision


def adapter_settings(adapter: str) -> dict[str, Any]:
    """The content of an adapter's adapter_config.json."""
    path = find_file(adapter, "adapter_config.json")
    if path is None:
        unfinished = (Path(adapter) / "run.json").exists()
        raise InputError(
            f"{adapter} holds no adapter_config.json.",
            "Only a finished LoRA run has an adapter: run its command again to finish it. "
            "A fully fine-tuned model goes after --model."
            if unfinished
            else "Name the folder of a finished run or of a PEFT adapter.",
        )
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {first_line(error)}.", "Restore it from a copy.") from error
    if not isinstance(settings, dict):
        raise InputError(f"{path} holds no adapter settings.", "Restore it from a copy.")
    return settings


def find_file(name: str, filename: str, revision: str | None = None) -> Path | None:
    """One file of a folder or a Hub repository, or None if that holds no such file."""
    if Path(name).is_dir():
        return path if (path := Path(name) / filename).is_file() else None
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    with explained(name):
        try:
            return Path(hf_hub_download(name, filename, revision=revision))
        except RemoteEntryNotFoundError:
            return None
        except LocalEntryNotFoundError:
            from huggingface_hub import try_to_load_from_cache

            if any(try_to_load_from_cache(name, known, revision=revision) for known in _MARKERS):
                return None
            raise


_MARKERS = ("config.json", "adapter_config.json")


def base_identity(config: ModelConfig) -> str:
    """Changes when the base does: its commit on the Hub, or a checksum of a folder's config and of some weights."""
    name = base_name(config)
    path = find_file(name, "config.json", base_revision(config))
    if path is None or not Path(name).is_dir():
        return path.parent.name if path else ""
    checksum = zlib.crc32(path.read_bytes())
    for weights in sorted([*path.parent.glob("*.safetensors"), *path.parent.glob("pytorch_model*.bin")]):
        with weights.open("rb") as file:
            for part in range(16):
                file.seek(weights.stat().st_size * part // 16)
                checksum = zlib.crc32(file.read(2**16), checksum)
    return f"{checksum:08x}"


def model_config(config: ModelConfig) -> "PreTrainedConfig":
    """The base model's architecture."""
    from transformers import AutoConfig

    name, revision = base_name(config), base_revision(config)
    if find_file(name, "config.json", revision) is None:
        if find_file(name, "adapter_config.json", revision):
            raise InputError(f"{name} is an adapter, not a model.", f"Write --adapter {name}, and leave --model out.")
        raise InputError(f"{name} holds no config.json.", "Name a model in the transformers format.")
    with explained(name):
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=config.trust_remote_code)


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turns the errors of loading `name` from a folder or the Hub into a cause and a fix."""
    from huggingface_hub import errors

    try:
        yield
    except (OSError, ValueError) as error:
        causes = list(_causes(error))

        def because(*kinds: type[BaseException]) -> bool:
            return any(isinstance(cause, kinds) for cause in causes)

        if because(errors.GatedRepoError):
            fix = f"Accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
            raise InputError(f"{name} is gated, and this account has no access.", fix) from error
        if because(errors.RevisionNotFoundError):
            raise InputError(f"{name} has no such revision.", "Check --revision.") from error
        if because(errors.RepositoryNotFoundError, errors.HFValidationError):
            fix = "Check the spelling. For a private repository, run `hf auth login`."
            raise InputError(f"{name} is neither a folder nor a repository on the Hub.", fix) from error
        if because(errors.LocalEntryNotFoundError, errors.HfHubHTTPError):
            fix = "Check the spelling, the network and HF_HUB_OFFLINE, or name a local folder."
            raise InputError(f"{name} is not a folder, not in the cache, and the Hub did not give it.", fix) from error
        if "trust_remote_code" in str(error):
            fix = "Read that code, then add --trust_remote_code."
            raise InputError(f"{name} comes with Python code of its own.", fix) from error
        fix = "Check that its files are whole, and that the installed transformers knows this kind of model."
        raise InputError(f"Cannot load {name}: {first_line(error)}", fix) from error


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__

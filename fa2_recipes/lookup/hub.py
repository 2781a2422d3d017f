"""Finds a model or an adapter by name, and says why when it cannot. Loads no weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fa2_recipes.config import TrainConfig
from fa2_recipes.config.model import ModelConfig
from fa2_recipes.errors import InputError, first_line, refusing
from fa2_recipes.stored import identity, resuming

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def base_name(config: ModelConfig) -> str:
    """The base model: `--model`, or else the one that `--adapter` was trained on, wherever that lies now."""
    name = config.model or adapter_settings(str(config.adapter)).get("base_model_name_or_path")
    if not name:
        raise InputError(f"The adapter {config.adapter} does not name its base model.", "Add --model.")
    if not config.model and (run := _adapters_run(config)):
        return identity.locate(*run)
    return name


def base_revision(config: ModelConfig) -> str | None:
    """The revision to load. A run that goes on, and the adapter of a run, keep the commit that they recorded."""
    name = base_name(config)
    if Path(name).is_dir():
        return config.revision
    runs = resuming.earlier_runs(config, name)
    earlier = [record for _, record in runs if record["config"].get("revision") == config.revision]
    if config.revision is None and (run := _adapters_run(config)):
        earlier.append(run[1])
    for record in earlier:
        if record.get("base_model") == name and (commit := identity.commit(record)):
            return commit
    if config.revision is None and config.adapter and not config.model:
        return adapter_settings(config.adapter).get("revision")
    return config.revision


def has_old_experts(config: TrainConfig) -> bool:
    """Whether QLoRA leaves experts dense and quantizes linear routers, as a resumed run or `--adapter`'s run did."""
    run = _adapters_run(config)
    follows = run is not None and run[1]["config"].get("method") == "qlora" and bool(run[1].get("old_experts"))
    return config.resumes_old_experts or config.trains_experts_whole or follows


def _adapters_run(config: ModelConfig) -> tuple[Path, dict[str, Any]] | None:
    """The run that wrote `--adapter`. None also if the user has named another base in its adapter_config.json."""
    if not config.adapter or not (run := identity.run_of(config.adapter)):
        return None
    is_checkpoint = run[0] != Path(config.adapter).resolve()
    named = adapter_settings(config.adapter).get("base_model_name_or_path")
    return run if is_checkpoint or named == run[1]["base_model"] else None


def is_recorded_base(config: ModelConfig) -> bool:
    """Whether `--adapter` comes from a run whose record settles if the base is right. Raises if it is not."""
    if not (run := _adapters_run(config)):
        return False
    name = base_name(config)
    name = str(Path(name).resolve()) if Path(name).is_dir() else name
    is_same = identity.matches(run[1], name)
    if is_same is False:
        identity.refuse(identity.compare(*run, name), getattr(config, "allow_changed_base", False))
    return is_same is not None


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
    with refusing(f"{path} is damaged", "Restore it from a copy.", (ValueError,)):
        settings = json.loads(path.read_bytes())
    if not isinstance(settings, dict):
        raise InputError(f"{path} holds no adapter settings.", "Restore it from a copy.")
    return settings


def find_file(name: str, filename: str, revision: str | None = None) -> Path | None:
    """One file of a folder or a Hub repository, or None if that holds no such file."""
    if Path(name).is_dir():
        return path if (path := Path(name) / filename).is_file() else None
    from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError

    from fa2_recipes.lookup import hub_errors

    with explained(name):
        try:
            return Path(hf_hub_download(name, filename, revision=revision))
        except RemoteEntryNotFoundError:
            return None
        except (LocalEntryNotFoundError, HfHubHTTPError) as error:
            if try_to_load_from_cache(name, filename, revision=revision) is _CACHED_NO_EXIST:
                return None
            # Without a network, a cached model is taken to be whole. A refusal does not show that a file is absent.
            is_cached = any(try_to_load_from_cache(name, known, revision=revision) for known in _MARKERS)
            answer = hub_errors.answer(error)
            # A mirror's 404 may lack the Hub's code for a missing file.
            if is_cached and (answer is None or answer.response.status_code == 404):
                return None
            raise


def fetch(name: str, revision: str | None, *filenames: str) -> None:
    """Downloads those of the files that exist. transformers takes one that the Hub refuses for an absent one."""
    for filename in filenames:
        find_file(name, filename, revision)


_MARKERS = ("config.json", "adapter_config.json")


def base_identity(config: ModelConfig) -> str:
    """Changes when the base does: its commit on the Hub, or a checksum of a folder's config and of some weights."""
    name = base_name(config)
    path = find_file(name, "config.json", base_revision(config))
    if path is None or not Path(name).is_dir():
        return path.parent.name if path else ""
    return identity.sampled_checksum(path.parent)


def base_checksum(config: ModelConfig) -> str | None:
    """A hash of all the base's weights. For a model on the Hub, ask once they have been fetched."""
    path = find_file(base_name(config), "config.json", base_revision(config))
    return identity.checksum(path.parent) if path else None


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

    from fa2_recipes.lookup import hub_errors

    try:
        with hub_errors.explaining(name):
            yield
    except (OSError, ValueError) as error:
        causes = list(hub_errors.causes(error))

        def because(*kinds: type[BaseException]) -> bool:
            return any(isinstance(cause, kinds) for cause in causes)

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

"""Uploads a model's files and its card to the Hugging Face Hub, in one commit. Needs no torch."""

import fnmatch
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Any

from httpx2 import HTTPError
from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token
from huggingface_hub.utils import validate_repo_id

from fa2_recipes import console
from fa2_recipes.config.model import require
from fa2_recipes.config.upload import UploadFlags
from fa2_recipes.errors import GuardError, InputError, first_line

# Left beside a new model, an earlier upload's weights would be loaded in its place.
_WEIGHTS = ("model*.safetensors*", "adapter_config.json", "adapter_model.safetensors")
_MORE_TEMPLATES = "additional_chat_templates"
# Only these leave the machine. A run's records, its report and its held-out rows hold the user's data.
_MODEL_FILES = (
    *_WEIGHTS, "README.md", "config.json", "generation_config.json", "*processor_config.json", "tokenizer*",
    "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "chat_template.jinja", "*.py", "*.gguf",
    "Modelfile", f"{_MORE_TEMPLATES}/*.jinja",
)  # fmt: skip
_LOG_IN = "Run `hf auth login` or set HF_TOKEN, with a token that may write."


def prepare(flags: UploadFlags, folder: Path) -> str | None:
    """Checks the token and makes the repository, before any work. Returns its name, or None if none is wanted."""
    if not flags.push_to_hub:
        if flags.hub_model_id:
            console.warn("--hub_model_id has no effect without --push_to_hub")
        return None
    name = flags.hub_model_id or folder.resolve().name
    try:
        validate_repo_id(name)
    except errors.HFValidationError as error:
        fix = "Give --hub_model_id as NAME or OWNER/NAME, in letters, digits, '-', '_' and '.'."
        raise InputError(f"{name!r} cannot name a repository on the Hub.", fix) from error
    require(get_token() is not None, "--push_to_hub needs a token, and there is none.", _LOG_IN)
    try:
        return _make_repository(name, flags.hub_private_repo)
    except (HTTPError, OSError) as error:
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403):
            raise InputError(f"The Hub refuses the token for {name}: {first_line(error)}", _LOG_IN) from error
        fix = "Check the network and HF_HUB_OFFLINE, or leave --push_to_hub out."
        raise InputError(f"Cannot reach the Hub: {first_line(error)}", fix) from error


def push(repository: str | None, folder: Path, written: Collection[str] | None = None) -> None:
    """Uploads the model in `folder` to what `prepare` returned. `written` names our files, if others are there too."""
    if repository is None:
        return
    ours = [path for path in folder.iterdir() if written is None or path.name in written]
    ours += [path for parent in ours if parent.name == _MORE_TEMPLATES for path in parent.iterdir()]
    names = _matching(sorted(path.relative_to(folder).as_posix() for path in ours if path.is_file()), _MODEL_FILES)
    api = HfApi()
    try:
        earlier = [file.rfilename for file in getattr(_find(repository), "siblings", None) or ()]
        operations: list[CommitOperation] = [
            *(CommitOperationAdd(name, folder / name) for name in names),
            *(CommitOperationDelete(name) for name in _matching(earlier, _WEIGHTS) if _replaces(names, name)),
        ]
        api.create_commit(repository, operations, commit_message="Upload a model trained with fa2_recipes")
    # The Hub's client for large files reports its failures as RuntimeError.
    except (HTTPError, OSError, ValueError, RuntimeError) as error:
        again = shlex.join(["hf", "upload", repository, str(folder.resolve()), *(f"--include={n}" for n in names)])
        cause = f"The model is saved in {folder}, but its upload to {repository} failed: {first_line(error)}"
        raise GuardError(cause, f"Nothing is lost. To try the upload again, run: {again}") from error
    console.say("uploaded", f"{len(names)} files to {api.endpoint}/{repository}", "bold green")


def _make_repository(name: str, private: bool) -> str:
    api = HfApi()
    account = api.whoami()
    is_read_only = account.get("auth", {}).get("accessToken", {}).get("role") == "read"
    require(not is_read_only, "The Hub token may only read.", _LOG_IN)
    name = name if "/" in name else f"{account['name']}/{name}"
    owners = [account["name"], *(group["name"] for group in account.get("orgs", ()))]
    found = _find(name)
    if found is None:
        # A token may be limited to some repositories, which only the attempt shows.
        api.create_repo(name, private=private, exist_ok=True)
    else:
        is_theirs = name.partition("/")[0].lower() in map(str.lower, owners)
        require(is_theirs, f"{name} belongs to another account.", f"Name a repository of {' or '.join(owners)}.")
        fix = "Give another --hub_model_id, or publish there with --hub_private_repo false."
        require(found.private or not private, f"{name} exists and is public.", fix)
        private = bool(found.private)
    console.say("hub", f"the model will be uploaded to {name}, which is {'private' if private else 'PUBLIC'}")
    return name


def _find(repository: str) -> Any:
    try:
        return HfApi().model_info(repository)
    except errors.HfHubHTTPError as error:
        if error.response.status_code != 404:
            raise
        return None


def _replaces(names: list[str], earlier: str) -> bool:
    """A GGUF file may stand beside a model's weights. Other weights take their place."""
    return earlier not in names and "/" not in earlier and bool(_matching(names, _WEIGHTS))


def _matching(names: list[str], patterns: tuple[str, ...]) -> list[str]:
    return [name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]

"""Uploads a model's files and its card to the Hugging Face Hub, in one commit. Needs no torch."""

import glob
import json
import shlex
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from httpx2 import HTTPError
from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token
from huggingface_hub.hf_api import ModelInfo
from huggingface_hub.utils import validate_repo_id
from huggingface_hub.utils.sha import git_hash, sha_fileobj

from fa2_recipes.config.upload_flags import UploadFlags
from fa2_recipes.errors import GuardError, InputError, require
from fa2_recipes.export import published
from fa2_recipes.lookup import hub_errors
from fa2_recipes.reporting import card
from fa2_recipes.stored import records
from fa2_recipes.terminal import console

_LOG_IN = "Run `hf auth login` or set HF_TOKEN, with a token that may write."
# The Hub keeps a larger file under its SHA-256 alone.
_GIT_BYTES = 10 * 2**20

Files = dict[str, str | None]
"""The names of a repository's files, each with the Hub's hash of it."""


@dataclass
class UploadTarget:
    """A repository that `prepare` has found fit for an upload."""

    name: str
    private: bool
    is_named: bool
    """Whether --hub_model_id names it, which allows the upload to replace another model."""
    run: Path | None
    """The folder of the run that the model comes from. It lists what was uploaded from that run."""
    files: Files


def prepare(
    flags: UploadFlags, folder: Path, run: Path | None = None, *, is_new_run: bool = False
) -> UploadTarget | None:
    """Checks the token and the repository before any work, and makes the repository. None if no upload is wanted.

    Args:
        flags: The command's flags.
        folder: The command's output folder.
        run: The folder of the run that the model comes from, if there is one.
        is_new_run: What the folder `run` holds now is another run, which is about to be replaced.
    """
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
        name, private, files = _make_repository(name, flags.hub_private_repo)
    except (HTTPError, OSError) as error:
        raise _refusal(name, error) from error
    target = UploadTarget(name, private, bool(flags.hub_model_id), run, files)
    if not target.is_named and (others := published.weights(files) if is_new_run else _other_weights(target, folder)):
        cause = f"{name} holds weights that this run did not put there ({_some(others)})."
        raise InputError(cause, f"Give another --hub_model_id, or replace them with --hub_model_id {name}.")
    console.say("hub", f"the model will be uploaded to {name}, which is {'private' if private else 'PUBLIC'}")
    if weights := published.weights(files):
        console.say("hub", f"it holds {_some(weights)}. The upload replaces the card and weights of its own kind")
    return target


def push(target: UploadTarget | None, folder: Path, written: Collection[str] | None = None) -> None:
    """Uploads the model in `folder`. `written` names our files, if others are there too."""
    if target is None:
        return
    files, api = published.files(folder, written), HfApi()
    try:
        found = _find(target.name)
        target.files = _files(found)
        # Training takes hours, in which another run with a folder of the same name may have finished.
        if not target.is_named and (others := _other_weights(target, folder)):
            cause = f"The model is saved in {folder}, but not uploaded: {target.name} has meanwhile got other weights"
            command = _command(replace(target, name="OWNER/NAME"), folder, files, ())
            raise GuardError(f"{cause} ({_some(others)}).", f"To upload it to a new repository, run: {command}")
        if _has_edited_card(target):
            console.say("hub", f"{card.NAME} was edited on the Hub, so it stays as it is there")
            files.pop(card.NAME, None)
        stale = published.stale(target.files, files)
        operations: list[CommitOperation] = [
            *(CommitOperationAdd(name, content) for name, content in files.items()),
            *map(CommitOperationDelete, stale),
        ]
        message, parent = "Upload a model trained with fa2_recipes", found.sha if found else None
        api.create_commit(target.name, operations, commit_message=message, parent_commit=parent)
    # The Hub's client for large files reports its failures as RuntimeError.
    except (HTTPError, OSError, ValueError, RuntimeError) as error:
        again = _command(target, folder, files, published.stale(target.files, files))
        cause = f"The model is saved in {folder}, but its upload to {target.name} failed: {hub_errors.reason(error)}."
        raise GuardError(cause, f"Nothing is lost. To try the upload again, run: {again}") from error
    console.say("uploaded", f"{len(files)} files to {api.endpoint}/{target.name}", "bold green")
    for verb, names in (("replaced", sorted(target.files.keys() & files.keys())), ("removed", stale)):
        if names:
            console.say("hub", f"{verb} {', '.join(names)}; the repository's history keeps the earlier files")
    shutil.rmtree(folder / records.RETRY, ignore_errors=True)
    _note_upload(target, files)


def _make_repository(name: str, private: bool) -> tuple[str, bool, Files]:
    """The repository's full name, whether it is private, and its files."""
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
        return name, private, {}
    is_theirs = name.partition("/")[0].lower() in map(str.lower, owners)
    require(is_theirs, f"{name} belongs to another account.", f"Name a repository of {' or '.join(owners)}.")
    fix = "Give another --hub_model_id, or publish there with --hub_private_repo false."
    require(found.private or not private, f"{name} exists and is public.", fix)
    return name, bool(found.private), _files(found)


def _refusal(name: str, error: BaseException) -> InputError:
    answer, reason = hub_errors.answer(error), hub_errors.reason(error)
    if answer is None:
        fix = "Check the network and HF_HUB_OFFLINE, or leave --push_to_hub out."
        return InputError(f"Cannot reach the Hub: {reason}.", fix)
    if answer.response.status_code in (401, 403):
        return InputError(f"The Hub refuses the token for {name}: {reason}.", _LOG_IN)
    return InputError(f"The Hub refuses an upload to {name}: {reason}.", "Mend that, or leave --push_to_hub out.")


def _find(repository: str) -> ModelInfo | None:
    try:
        return HfApi().model_info(repository, files_metadata=True)
    except errors.HfHubHTTPError as error:
        if error.response.status_code != 404:
            raise
        return None


def _files(found: ModelInfo | None) -> Files:
    siblings = (found.siblings if found else None) or ()
    return {file.rfilename: file.lfs.sha256 if file.lfs else file.blob_id for file in siblings}


def _other_weights(target: UploadTarget, folder: Path) -> list[str]:
    """The repository's weights that neither were uploaded from this run nor equal a file in `folder`."""
    ours = _uploaded(target).items()
    weights = {name: target.files[name] for name in published.weights(target.files)}
    return [name for name, hashed in weights.items() if (name, hashed) not in ours and not _has(folder / name, hashed)]


def _has(path: Path, hashed: str | None) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        is_same = sha_fileobj(file).hex() == hashed
    return is_same or (path.stat().st_size <= _GIT_BYTES and git_hash(path.read_bytes()) == hashed)


def _has_edited_card(target: UploadTarget) -> bool:
    ours = _uploaded(target)
    has_our_weights = all((name, target.files[name]) in ours.items() for name in published.weights(target.files))
    return has_our_weights and card.NAME in ours and target.files.get(card.NAME, ours[card.NAME]) != ours[card.NAME]


def _uploaded(target: UploadTarget) -> Files:
    return records.read_optional(target.run / records.UPLOADS).get(target.name, {}) if target.run else {}


def _note_upload(target: UploadTarget, names: Collection[str]) -> None:
    """Lists the files in the run's folder. If that fails, the next upload asks for --hub_model_id."""
    if target.run:
        with suppress(HTTPError, OSError):
            now = {name: hashed for name, hashed in _files(_find(target.name)).items() if name in names}
            uploads = records.read_optional(target.run / records.UPLOADS) | {target.name: _uploaded(target) | now}
            records.write_whole(target.run / records.UPLOADS, json.dumps(uploads, indent=2) + "\n")


def _command(target: UploadTarget, folder: Path, files: published.Contents, stale: Collection[str]) -> str:
    """The `hf upload` command that makes the same commit. Files that differ from those on the disk are set out."""
    source = folder.resolve()
    if any(isinstance(content, bytes) for content in files.values()):
        source /= records.RETRY
        try:
            published.set_out(files, source)
        except OSError as error:
            cause = f"The model is saved in {folder}, but not uploaded, and {source} cannot be written"
            raise GuardError(f"{cause}: {error.strerror}.", "Mend that, then give the command again.") from error
    words = ["hf", "upload", target.name, str(source), *["--private"] * target.private]
    words += [f"--include={glob.escape(name)}" for name in files]
    return shlex.join(words + [f"--delete={glob.escape(name)}" for name in stale])


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)

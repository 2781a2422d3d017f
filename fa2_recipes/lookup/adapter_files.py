"""Tells from an adapter's files what it holds, before a model is built. Needs no torch, unless they are pickles."""

import pickle
import re
from pathlib import Path

from safetensors import SafetensorError, safe_open

from fa2_recipes.config.objective import SCORE, TOKENS
from fa2_recipes.errors import InputError, first_line, require
from fa2_recipes.lookup import hub
from fa2_recipes.stored import identity

BESIDE = ("value_head.safetensors", "value_head.bin", "non_lora_trainables.bin", "new_embeddings.safetensors")
"""Files in which other tools keep trained weights that PEFT does not load."""
# A merged model may lie beside its adapter, and so may a trainer's state.
_HARMLESS = re.compile(
    r"adapter_model|(pytorch_)?model|consolidated|training_args|trainable\.|optimizer|scheduler|scaler|rng_state"
)


def weights_file(adapter: str) -> Path:
    """The file with the tensors of `adapter`, which is a folder or a Hub repository."""
    for kind in ("safetensors", "bin"):
        if file := hub.find_file(adapter, f"adapter_model.{kind}"):
            return file
    raise InputError(f"{adapter} holds no adapter_model.safetensors.", "Restore it from a copy.")


def shapes(file: Path) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor in a file of weights."""
    try:
        # safetensors reports any file that it cannot open as missing.
        file.open("rb").close()
        if file.suffix == ".safetensors":
            with safe_open(file, "numpy") as opened:
                return {key: tuple(opened.get_slice(key).get_shape()) for key in opened.keys()}  # noqa: SIM118
        import torch

        return {key: tuple(value.shape) for key, value in torch.load(file, "meta", weights_only=True).items()}
    except PermissionError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.", "Get the right to read it.") from error
    except (SafetensorError, OSError, RuntimeError, EOFError, AttributeError, pickle.UnpicklingError) as error:
        cause = f"The weights in {file.parent} are damaged: {first_line(error)}"
        raise InputError(cause, f"Restore {file.name} from a copy.") from error


def require_lora(adapter: str, name: str) -> None:
    """Raises unless `adapter` is LoRA for one of our heads, with no weights beside it. Messages call it `name`."""
    settings = hub.adapter_settings(adapter)
    kind, task = settings.get("peft_type"), settings.get("task_type") or TOKENS.peft_task
    require(kind == "LORA", f"{name} is a {kind} adapter.", "Name a LoRA adapter.")
    fix = "Name one for a causal language model or a reward model."
    require(task in (TOKENS.peft_task, SCORE.peft_task), f"{name} is an adapter for {task}.", fix)
    _refuse_other_weights(adapter)


def is_reward_model(adapter: str) -> bool:
    """Whether the adapter is a classifier's. Many tools leave `task_type` empty or wrong, so its tensors count too."""
    has_head = any(key.startswith("base_model.model.score.") for key in shapes(weights_file(adapter)))
    return has_head or hub.adapter_settings(adapter).get("task_type") == SCORE.peft_task


def has_vision(adapter: str) -> bool:
    """Whether the adapter has LoRA on a vision tower."""
    return any(re.search(r"\.(visual|vision_\w+|embed_vision)\..*lora_", key) for key in shapes(weights_file(adapter)))


def token_rows(adapter: str | None) -> int:
    """A bound on the number of tokens that an adapter brings embedding rows for. It is 0 if it brings none."""
    if not adapter:
        return 0
    indices = hub.adapter_settings(adapter).get("trainable_token_indices") or []
    ids = [index for some in indices.values() for index in some] if isinstance(indices, dict) else indices
    whole = (shape[0] for key, shape in shapes(weights_file(adapter)).items() if shape[1:] and ".lora_" not in key)
    return max([0, *whole, *(index + 1 for index in ids)])


def _refuse_other_weights(adapter: str) -> None:
    """Raises if another tool has left trained weights beside the adapter's own file. They would go unused."""
    if identity.run_of(adapter):
        return
    folder = Path(adapter)
    files = sorted(folder.iterdir()) if folder.is_dir() else [hub.find_file(adapter, name) for name in BESIDE]
    for file in (file for file in files if file and file.suffix in (".safetensors", ".bin", ".pt", ".pth")):
        # TRL's models with a value head saved that head alone under the name of a whole model.
        is_head = file.name == "pytorch_model.bin" and all(key.startswith("v_head.") for key in shapes(file))
        if is_head or file.stem == "value_head":
            cause = (
                f"{adapter} has a value head in {file.name}, which is no part of a PEFT adapter and cannot be loaded."
            )
            fix = "If the adapter is a policy that PPO trained, name a copy without that file. "
            raise InputError(cause, fix + "If it is a reward model, export it with the tool that trained it.")
        if not _HARMLESS.match(file.name):
            cause = f"{adapter} has weights in {file.name} that are no part of a PEFT adapter, so they would go unused."
            fix = "Merge the adapter with the tool that trained it. If they do not belong to it, move that file away."
            raise InputError(cause, fix)

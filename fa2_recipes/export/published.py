"""Which of a folder's files are uploaded, in what form, and which files of a repository they replace."""

import fnmatch
import json
import os
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from fa2_recipes.reporting import card
from fa2_recipes.stored import records

Contents = dict[str, Path | bytes]
"""Each name in the repository, with its file, or with its bytes where they differ from the file's."""

_MORE_TEMPLATES = "additional_chat_templates"
# What transformers and PEFT load.
_LOADED = (
    "model*.safetensors*", "adapter_config.json", "adapter_model.safetensors", "config.json", "generation_config.json",
    "*processor_config.json", "tokenizer.*", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "vocab.*", "merges.txt", "chat_template.jinja",
)  # fmt: skip
# They also load these, which other tools write.
_ALSO_LOADED = ("pytorch_model*.bin*", "adapter_model.bin", "chat_template.json", "tekken.json", "*piece*.model")
# Only these leave the machine. A run's records, its report and its held-out rows hold the user's data.
_UPLOADED = (*_LOADED, card.NAME, "*.py", "*.gguf", "Modelfile")
_WEIGHTS = (
    ".safetensors", ".bin", ".gguf", ".ggml", ".pt", ".pth", ".ckpt", ".onnx", ".h5", ".keras", ".msgpack", ".npz",
    ".pb", ".tflite", ".nemo", ".pkl", ".joblib", ".distcp", ".mlmodel",
)  # fmt: skip
_PATH_KEYS = ("_path", "_file", "_dir")


def files(folder: Path, written: Collection[str] | None) -> Contents:
    """What to upload of `folder`. `written` names our files, if others are there too."""
    ours = [path for path in folder.iterdir() if written is None or path.name in written]
    ours += [path for parent in ours if parent.name == _MORE_TEMPLATES for path in parent.iterdir()]
    paths = {path.relative_to(folder).as_posix(): path for path in sorted(ours) if path.is_file()}
    return {name: _content(path) for name, path in paths.items() if _matches(name, _UPLOADED)}


def weights(names: Iterable[str]) -> list[str]:
    """Those of a repository's files that hold a model's weights, for any library."""
    return [name for name in names if name.lower().endswith(_WEIGHTS)]


def stale(earlier: Iterable[str], uploaded: Collection[str]) -> list[str]:
    """The `earlier` files that would be loaded with the `uploaded` model, or in its place. A GGUF file has none."""
    if not any(name.endswith(".safetensors") for name in uploaded):
        return []
    return [name for name in earlier if name not in uploaded and _matches(name, (*_LOADED, *_ALSO_LOADED))]


def set_out(contents: Contents, folder: Path) -> None:
    """Makes `folder` hold `contents`, with links in place of copies."""
    shutil.rmtree(folder, ignore_errors=True)
    for name, content in contents.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.symlink_to(os.path.relpath(content.resolve(), path.parent))


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    parent, _, own = name.rpartition("/")
    if parent:
        return parent == _MORE_TEMPLATES and own.endswith(".jinja")
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _content(path: Path) -> Path | bytes:
    if path.name == card.NAME and (path.parent / records.RUN).exists():
        # The card on the disk may be from a release that quoted rows in it.
        content = card.of_run(path.parent).encode(errors="replace")
        return path if content == path.read_bytes() else content
    if path.name.endswith("config.json") and (public := _without_paths(own := json.loads(path.read_bytes()))) != own:
        return (json.dumps(public, indent=2) + "\n").encode()
    return path


def _without_paths(value: Any, key: str = "") -> Any:
    """A config with null for each path of this machine. A name on the Hub stays."""
    if isinstance(value, dict):
        return {name: _without_paths(item, name) for name, item in value.items()}
    is_path = isinstance(value, str) and key.endswith(_PATH_KEYS) and bool(value) and not card.is_hub_name(value)
    return None if is_path else value

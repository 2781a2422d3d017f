"""Tells whether the model can learn to stop: from the template, and from a few rows of its output layer."""

import json
from pathlib import Path
from typing import IO, Any

import numpy as np
from huggingface_hub import HfFileSystem, constants, try_to_load_from_cache
from huggingface_hub.utils import httpx

from fa2_recipes import hub
from fa2_recipes.config.data import DataConfig
from fa2_recipes.data.template import Template

# The output layer, or else the input embeddings that it is tied to.
_TENSORS = ("lm_head.weight", "embed_out.weight", "embed_tokens.weight", "wte.weight", "embeddings.weight")
_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_NEIGHBOURS = 32
# Tokens that never came up in training get the same updates, and end as near copies of each other. The cosine of
# <|im_end|> to its nearest neighbour is 0.9996 in SmolLM2-135M, and 0.968 in the instruct model made from it.
_TWINS = 0.995


def warning(config: DataConfig, template: Template) -> str | None:
    eos = template.tokenizer.eos_token
    other = f"give --chat_template a template that ends each answer in {eos}"
    end = template.ends[0] if template.ends else None
    if end not in template.controls:
        fault = f"ends a turn with {end}, which is no token of this model" if end else "never ends a turn with a token"
        return f"The chat template {fault}, so answers would not stop. To mend that, {other}"
    if _trains_output_layer(config):
        return None
    # A model's own EOS under its own template is not worth a request to the Hub.
    remote = end != eos or config.chat_template is not None
    if not _is_unlearnt(config, template.tokenizer.convert_tokens_to_ids(end), remote):
        return None
    return (
        f"The chat template ends a turn with {end}, which the base model never learnt, and LoRA alone cannot teach "
        "it: answers would not stop. Add --lora_modules_to_save embed_tokens lm_head, or use --method full"
        + (f", or {other}" if end != eos else "")
    )


def _trains_output_layer(config: DataConfig) -> bool:
    saved = list(getattr(config, "lora_modules_to_save", None) or ())
    if config.adapter:
        settings = hub.adapter_settings(config.adapter)
        if settings.get("trainable_token_indices"):
            return True
        saved += settings.get("modules_to_save") or []
    return getattr(config, "method", "") == "full" or any(name.endswith(("lm_head", "embed_out")) for name in saved)


def _is_unlearnt(config: DataConfig, token: int, remote: bool) -> bool:
    """False also where the weights cannot be looked at: this is only advice."""
    try:
        file = _open_weights(hub.base_name(config), hub.base_revision(config), remote)
        if file is None:
            return False
        with file:
            row, others, ordinary = _rows(file, token)
    except (OSError, ValueError, LookupError, httpx.HTTPError):
        return False
    centre = ordinary.mean(0)
    usual = np.median(np.linalg.norm(ordinary - centre, axis=1))
    # A row that was added later holds zeros or the mean of the others.
    if min(np.linalg.norm(row), np.linalg.norm(row - centre)) < 0.01 * usual:
        return True
    row, others = row - centre, others - centre
    return bool((others @ row > _TWINS * np.linalg.norm(others, axis=1) * np.linalg.norm(row)).any())


def _open_weights(name: str, revision: str | None, remote: bool) -> IO[bytes] | None:
    """The safetensors file with the output layer. One on the Hub is read by range, never downloaded."""

    def open_file(filename: str) -> IO[bytes] | None:
        if Path(name).is_dir():
            return path.open("rb") if (path := Path(name) / filename).is_file() else None
        if isinstance(cached := try_to_load_from_cache(name, filename, revision=revision), str):
            return Path(cached).open("rb")
        if cached is not None or not remote or constants.HF_HUB_OFFLINE:
            return None
        files = HfFileSystem()
        if not files.exists(f"{name}/{filename}", revision=revision):
            return None
        return files.open(f"{name}/{filename}", revision=revision, cache_type="none")

    if (single := open_file("model.safetensors")) or not (index := open_file("model.safetensors.index.json")):
        return single
    with index:
        shards = json.load(index)["weight_map"]
    return open_file(shards[_output_layer(shards)])


def _output_layer(names: dict[str, Any]) -> str:
    return [name for ending in _TENSORS for name in names if name.endswith(ending)][0]  # noqa: RUF015


def _rows(file: IO[bytes], token: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row of `token`, the rows where unused tokens gather (around it, and at the end), and ordinary rows."""
    size = int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(min(size, 100_000_000)))
    tensor = header[_output_layer(header)]
    (count, width), kind = tensor["shape"], np.dtype(_TYPES[tensor["dtype"]])

    def read(start: int, stop: int) -> dict[int, np.ndarray]:
        start, stop = max(start, 0), min(stop, count)
        file.seek(8 + size + tensor["data_offsets"][0] + start * width * kind.itemsize)
        values = np.frombuffer(file.read(max(stop - start, 0) * width * kind.itemsize), kind)
        values = (values.astype(np.uint32) << 16).view(np.float32) if tensor["dtype"] == "BF16" else values
        return dict(enumerate(values.astype(np.float32).reshape(-1, width), start))

    near = read(token - _NEIGHBOURS, token + _NEIGHBOURS) | read(count - _NEIGHBOURS, count)
    row = near.pop(token)
    ordinary = read(count // 4, count // 4 + 4 * _NEIGHBOURS)
    return row, np.stack(list(near.values())), np.stack(list(ordinary.values()))

"""Tells whether the model can learn to stop: from the template, and from a few rows of its output layer."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import constants, get_session, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers, httpx

from fa2_recipes import hub
from fa2_recipes.config.data import DataConfig
from fa2_recipes.data.tokens.template import Template
from fa2_recipes.errors import InputError

ReadRange = Callable[[int, int], bytes]

# The output layer, or else the input embeddings that it is tied to.
_TENSORS = ("lm_head.weight", "embed_out.weight", "embed_tokens.weight", "wte.weight", "embeddings.weight")
_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_NEIGHBOURS = 32
# Tokens that never came up in training get the same updates, and end as near copies of each other. The cosine of
# <|im_end|> to its nearest neighbour is 0.9997 in SmolLM2-135M and 0.994 in SmolLM2-360M, which never saw it,
# and 0.972 in SmolLM2-135M-Instruct, which did.
_TWINS = 0.985


def warning(config: DataConfig, template: Template) -> str | None:
    eos = template.tokenizer.eos_token
    other = f"give --chat_template a template that ends each answer in {eos}"
    end = next(iter(template.ends.tokens), None)
    if end not in template.controls:
        fault = f"ends a turn with {end}, which is no token of this model" if end else "never ends a turn with a token"
        return f"The chat template {fault}, so answers would not stop. To mend that, {other}"
    if end in config.special_tokens or _trains_output_layer(config):
        return None
    # A model's own EOS under its own template is not worth a request to the Hub.
    remote = end != eos or config.chat_template is not None
    if not _is_unlearnt(config, template.tokenizer.convert_tokens_to_ids(end), remote):
        return None
    return (
        f"The chat template ends a turn with {end}, which the base model never learnt, and LoRA alone cannot teach "
        f"it: answers would not stop. Add --special_tokens '{end}' or --lora_modules_to_save embed_tokens lm_head, "
        "or use --method full" + (f", or {other}" if end != eos else "")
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
        row, others, ordinary = _rows(_weights(hub.base_name(config), hub.base_revision(config), remote), token)
    except (OSError, ValueError, LookupError, httpx.HTTPError, InputError):
        return False
    centre = ordinary.mean(0)
    usual = np.median(np.linalg.norm(ordinary - centre, axis=1))
    # A row that was added later holds zeros or the mean of the others.
    if min(np.linalg.norm(row), np.linalg.norm(row - centre)) < 0.01 * usual:
        return True
    row, others = row - centre, others - centre
    return bool((others @ row > _TWINS * np.linalg.norm(others, axis=1) * np.linalg.norm(row)).any())


def _weights(name: str, revision: str | None, remote: bool) -> ReadRange:
    """Reads from the safetensors file with the output layer. One on the Hub is read by range, never downloaded."""

    def on_disk(filename: str) -> Path | None:
        if Path(name).is_dir():
            return hub.find_file(name, filename)
        cached = try_to_load_from_cache(name, filename, revision=revision)
        return Path(cached) if isinstance(cached, str) else None

    remote = remote and not Path(name).is_dir() and not constants.HF_HUB_OFFLINE
    filename, listing = "model.safetensors", "model.safetensors.index.json"
    if not on_disk(filename) and (index := hub.find_file(name, listing, revision) if remote else on_disk(listing)):
        shards = json.loads(index.read_bytes())["weight_map"]
        filename = shards[_output_layer(shards)]
    if path := on_disk(filename):
        return partial(_read_file, path)
    if not remote:
        raise FileNotFoundError(filename)
    return partial(_read_url, hf_hub_url(name, filename, revision=revision))


def _read_file(path: Path, start: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(size)


def _read_url(url: str, start: int, size: int) -> bytes:
    headers = build_hf_headers() | {"Range": f"bytes={start}-{start + size - 1}"}
    with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=10) as response:
        if response.status_code != httpx.codes.PARTIAL_CONTENT:
            raise OSError(f"{url} is not served by range")
        return response.read()


def _output_layer(names: dict[str, Any]) -> str:
    return next((name for ending in _TENSORS for name in names if name.endswith(ending)), _TENSORS[0])


def _rows(read_range: ReadRange, token: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row of `token`, the rows where unused tokens gather (around it, and at the end), and ordinary rows."""
    size = int.from_bytes(read_range(0, 8), "little")
    header = json.loads(read_range(8, min(size, 100_000_000)))
    tensor = header[_output_layer(header)]
    (count, width), kind = tensor["shape"], np.dtype(_TYPES[tensor["dtype"]])

    def read(start: int, stop: int) -> dict[int, np.ndarray]:
        start, stop = max(start, 0), min(stop, count)
        offset = 8 + size + tensor["data_offsets"][0] + start * width * kind.itemsize
        values = np.frombuffer(read_range(offset, max(stop - start, 1) * width * kind.itemsize), kind)
        values = (values.astype(np.uint32) << 16).view(np.float32) if tensor["dtype"] == "BF16" else values
        return dict(enumerate(values.astype(np.float32).reshape(-1, width), start))

    near = read(token - _NEIGHBOURS, token + _NEIGHBOURS) | read(count - _NEIGHBOURS, count)
    row = near.pop(token)
    ordinary = read(count // 4, count // 4 + 4 * _NEIGHBOURS)
    return row, np.stack(list(near.values())), np.stack(list(ordinary.values()))

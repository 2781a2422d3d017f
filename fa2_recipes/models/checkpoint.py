"""Reads single tensors from a checkpoint's files, and tells what the loaded model calls them."""

import functools
import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from bitsandbytes.functional import QuantState, dequantize_4bit
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict

from fa2_recipes import hub
from fa2_recipes.errors import InputError
from fa2_recipes.models import stored_forms

_QUANT_STATE = ".quant_state."


class Checkpoint:
    """The weight files of the model `name`, a folder or a Hub repository. Keys are the names in those files.

    `quantization` is the `quantization_config` that is stored with them.
    """

    def __init__(self, name: str, revision: str | None, quantization: dict[str, Any] | None = None) -> None:
        self._name, self._quantization = name, quantization
        self._files = {key: file for file in _weight_files(name, revision) for key in load_state_dict(file, "meta")}
        self._opened: dict[Path, Any] = {}
        self._form: Any = stored_forms.named_by(quantization)
        self._scaled: dict[str, tuple[str, str]] = self._form.parts(self._files) if self._form else {}

    def weight_keys(self) -> list[str]:
        """The key of each weight. A quantized weight's scales and tables count as part of it."""
        packed, parts = self.four_bit_keys(), {part for pair in self._scaled.values() for part in pair}
        # The scales of FP8's activations have no use beside dense weights.
        keys = (key for key in self._files if key not in parts and not (parts and key.endswith("activation_scale")))
        return [key for key in keys if key.rpartition(".weight.")[0] + ".weight" not in packed] + list(self._scaled)

    def four_bit_keys(self) -> set[str]:
        return {key.partition(_QUANT_STATE)[0] for key in self._files if _QUANT_STATE in key}

    def read(self, keys: Collection[str]) -> dict[str, Tensor]:
        """The weights as they are stored, except that quantized ones are dequantized."""
        parts = {key: self._parts(key) for key in self.four_bit_keys().intersection(keys)}
        plain = [key for key in keys if key not in self._scaled]
        stored = self._read([*plain, *(part for group in parts.values() for part in group)])
        stored |= {key: self.dense(key, torch.bfloat16, "cpu") for key in keys if key in self._scaled}
        for key, group in parts.items():
            state = QuantState.from_dict({part: stored.pop(part) for part in group}, stored[key].device)
            stored[key] = dequantize_4bit(stored[key], state)
        return stored

    def dense(self, key: str, dtype: torch.dtype, device: torch.device | str) -> Tensor:
        """One weight. If it is stored in one of the `stored_forms`, it is dequantized on `device`, to `dtype`."""
        stored = self._read(list(self._scaled.get(key, [key])))
        try:
            if key in self._scaled:
                values, scales = (stored[part].to(device) for part in self._scaled[key])
                return self._form.dequantize(values, scales, self._quantization, dtype)
            if stored[key].is_floating_point() and stored[key].itemsize == 1:
                raise ValueError("its scales are missing")
        except ValueError as error:
            cause = f"Cannot dequantize {key} of {self._name}: {error}."
            raise InputError(cause, "Name the model that it was made from.") from error
        return stored[key]

    def _parts(self, key: str) -> list[str]:
        return [part for part in self._files if part.startswith(f"{key}.")]

    def _read(self, keys: list[str]) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for file in {self._files[key] for key in keys}:
            here = [key for key in keys if self._files[key] == file]
            if file.suffix == ".safetensors":
                if file not in self._opened:
                    # The pages of a mapped file would stay in memory.
                    self._opened[file] = safe_open(file, "pt", backend="pread")
                tensors |= {key: self._opened[file].get_tensor(key) for key in here}
            else:
                pickled = load_state_dict(file)
                tensors |= {key: pickled[key].clone() for key in here}
        return tensors


class Unread:
    """A weight in the `state_dict` that `from_pretrained` is given. It is read when its turn comes."""

    def __init__(self, checkpoint: Checkpoint, key: str, dtype: torch.dtype, device: torch.device | str) -> None:
        self._read = functools.partial(checkpoint.dense, key, dtype, device)

    def __getitem__(self, index: Any) -> Tensor:
        return self._read()[index]


def renamer(model: PreTrainedModel) -> Callable[[str], str]:
    """A function from a checkpoint's key to the name under which `model` loads it."""
    conversions, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [step for step in conversions if isinstance(step, WeightRenaming)]
    converters = [step for step in conversions if isinstance(step, WeightConverter)]

    def rename(key: str) -> str:
        return key if key in state else rename_source_key(key, renamings, converters, model.base_model_prefix, state)[0]

    return rename


def _weight_files(name: str, revision: str | None) -> list[Path]:
    for single in ("model.safetensors", "pytorch_model.bin"):
        if file := hub.find_file(name, single, revision):
            return [file]
        if index := hub.find_file(name, f"{single}.index.json", revision):
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            files = [file for shard in shards if (file := hub.find_file(name, shard, revision))]
            if len(files) == len(shards):
                return files
    raise InputError(f"Some or all of the weight files of {name} are missing.", "Restore them from a copy.")

"""Reads single tensors from a checkpoint's files, and tells what the loaded model calls them."""

import json
from collections.abc import Callable, Collection
from pathlib import Path

from bitsandbytes.functional import QuantState, dequantize_4bit
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict

from fa2_recipes import hub
from fa2_recipes.errors import InputError

_QUANT_STATE = ".quant_state."


class Checkpoint:
    """The weight files of the model `name`, a folder or a Hub repository. Keys are the names in those files."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._files = {key: file for file in _weight_files(name, revision) for key in load_state_dict(file, "meta")}

    def weight_keys(self) -> list[str]:
        """The key of each weight. A 4-bit weight's scales and tables count as part of it."""
        packed = self.four_bit_keys()
        return [key for key in self._files if key.rpartition(".weight.")[0] + ".weight" not in packed]

    def four_bit_keys(self) -> set[str]:
        return {key.partition(_QUANT_STATE)[0] for key in self._files if _QUANT_STATE in key}

    def read(self, keys: Collection[str]) -> dict[str, Tensor]:
        """The weights as they are stored, except that 4-bit ones are dequantized."""
        parts = {key: self._parts(key) for key in self.four_bit_keys().intersection(keys)}
        stored = self._read([*keys, *(part for group in parts.values() for part in group)])
        for key, group in parts.items():
            state = QuantState.from_dict({part: stored.pop(part) for part in group}, stored[key].device)
            stored[key] = dequantize_4bit(stored[key], state)
        return stored

    def _parts(self, key: str) -> list[str]:
        return [part for part in self._files if part.startswith(f"{key}.")]

    def _read(self, keys: list[str]) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for file in {self._files[key] for key in keys}:
            here = [key for key in keys if self._files[key] == file]
            if file.suffix == ".safetensors":
                with safe_open(file, "pt") as opened:
                    tensors |= {key: opened.get_tensor(key) for key in here}
            else:
                pickled = load_state_dict(file)
                tensors |= {key: pickled[key].clone() for key in here}
        return tensors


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

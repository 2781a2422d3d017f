"""Reads single tensors from a checkpoint's files, and tells what the loaded model calls them."""

import functools
import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import patch_environment
from bitsandbytes.functional import QuantState
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel, modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict

from fa2_recipes.errors import InputError, refusing
from fa2_recipes.inspection.architecture import overridden
from fa2_recipes.lookup import hub
from fa2_recipes.models import four_bit_values, stored_forms
from fa2_recipes.stored import identity

_QUANT_STATE = ".quant_state."


class Checkpoint:
    """The weight files of the model `name`, a folder or a Hub repository. Keys are the names in those files.

    `quantization` is the `quantization_config` that is stored with them.
    """

    def __init__(self, name: str, revision: str | None, quantization: dict[str, Any] | None = None) -> None:
        require_readable(name, revision)
        self._name, self._quantization = name, quantization
        headers = {file: load_state_dict(file, "meta") for file in _weight_files(name, revision)}
        self._files = {key: file for file, keys in headers.items() for key in keys}
        self._integers = {key for keys in headers.values() for key in keys if not keys[key].is_floating_point()}
        # A mixture of experts has tens of thousands of 4-bit weights, so each one's parts are listed once.
        self._packed: dict[str, list[str]] = {
            key.partition(_QUANT_STATE)[0]: [] for key in self._files if _QUANT_STATE in key
        }
        for key in self._files:
            if (owner := key.rpartition(".weight.")[0] + ".weight") in self._packed:
                self._packed[owner].append(key)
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
        return set(self._packed)

    def read(self, keys: Collection[str]) -> dict[str, Tensor]:
        """The weights as they are stored, except that quantized ones are dequantized."""
        stored = self._read([key for key in keys if key not in self._scaled and key not in self._packed])
        return stored | {key: self.dense(key, None, "cpu") for key in keys if key not in stored}

    def unread(self, dtype: torch.dtype, device: torch.device | str, unpacked: Collection[str]) -> dict[str, "Unread"]:
        """A `state_dict` for `from_pretrained`. Of 4-bit weights, only those in `unpacked` are dequantized."""
        state = {}
        for key in self.weight_keys():
            if key in self._packed and key not in unpacked:
                for part in (key, *self._packed[key]):
                    state[part] = Unread(functools.partial(self._stored, part), part not in self._integers)
            else:
                is_float = key in self._packed or key in self._scaled or key not in self._integers
                state[key] = Unread(functools.partial(self.dense, key, dtype, device), is_float)
        return state

    def dense(self, key: str, dtype: torch.dtype | None, device: torch.device | str) -> Tensor:
        """One weight. A quantized one is dequantized on `device`, to `dtype` or else to the dtype that it came from."""
        if key in self._packed:
            state = QuantState.from_dict(self._read(self._packed[key]), torch.device(device))
            return four_bit_values.values(self._stored(key).to(device), state, dtype or state.dtype)
        stored = self._read(list(self._scaled.get(key, [key])))
        fix = "Name the model that it was made from."
        with refusing(f"Cannot dequantize {key} of {self._name}", fix, (ValueError,)):
            if key in self._scaled:
                values, scales = (stored[part].to(device) for part in self._scaled[key])
                return self._form.dequantize(values, scales, self._quantization, dtype or torch.bfloat16)
            if stored[key].is_floating_point() and stored[key].itemsize == 1:
                raise ValueError("its scales are missing")
        return stored[key]

    def _stored(self, key: str) -> Tensor:
        return self._read([key])[key]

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

    def __init__(self, read: Callable[[], Tensor], is_float: bool) -> None:
        self._read, self._is_float = read, is_float

    def is_floating_point(self) -> bool:
        return self._is_float

    def __getitem__(self, index: Any) -> Tensor:
        return self._read()[index]


@contextmanager
def one_at_a_time() -> Iterator[None]:
    """Inside, `from_pretrained` reads no `Unread` weight ahead, and does not reserve the whole model's size on a GPU.

    transformers has a switch for the first, and none for the second.
    """
    no_warmup = modeling_utils, "caching_allocator_warmup", lambda *_: None
    with patch_environment(HF_DEACTIVATE_ASYNC_LOAD="1"), overridden(no_warmup):
        yield


def require_readable(name: str, revision: str | None) -> None:
    """Raises if the user may not read a file of weights. safetensors would report that file as missing."""
    if config := hub.find_file(name, "config.json", revision):
        for file in (*config.parent.glob("model*.safetensors"), *config.parent.glob("pytorch_model*.bin")):
            with identity.reading(file):
                pass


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

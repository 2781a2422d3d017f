"""The files in which a checkpoint holds its trainable weights and its optimizer's state."""

import io
import itertools
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import Tensor

from fa2_recipes.errors import refusing

WEIGHTS, OPTIMIZER, SHARDS = "trainable.safetensors", "optimizer.pt", "shards"
WEIGHT_PREFIX = "weights."
"""Marks the weights among the tensors in `SHARDS`."""
PIECE_BYTES = 2**27
"""A sharded model is gathered and written a layer at a time. Small layers go together, up to this size."""
# What the index of `SHARDS` is made of, besides dtypes.
_IN_THE_INDEX = {
    "torch": "Size",
    "torch.serialization": "_get_layout",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": "Metadata MetadataIndex StorageMeta TensorStorageMetadata "
    "ChunkStorageMetadata TensorProperties _MEM_FORMAT_ENCODING",
    "pathlib": "PosixPath",
    "pathlib._local": "PosixPath",
}


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _IN_THE_INDEX.get(module, "").split():
            raise pickle.UnpicklingError(f"it would call {module}.{name}")
        return super().find_class(module, name)


class _ShardReader(dcp.FileSystemReader):
    """PyTorch's own reader unpickles the index, which would run any code that another person has put in it."""

    def read_metadata(self, *_args: Any, **_kwargs: Any) -> dcp.Metadata:
        path = Path(self.path, ".metadata")
        with refusing(f"{path} is not an index of tensors", "Take another checkpoint.", (pickle.UnpicklingError,)):
            return _IndexUnpickler(io.BytesIO(path.read_bytes())).load()


def load_shards(tensors: dict[str, Any], checkpoint: Path, *, alone: bool = False) -> None:
    """Fills `tensors` from a checkpoint's `SHARDS`. Every process calls it, unless one reads them `alone`."""
    reader = _ShardReader(checkpoint / SHARDS)
    # `dcp.load` would hide why the index cannot be read.
    reader.read_metadata()
    with plain_errors():
        dcp.load(tensors, storage_reader=reader, no_dist=alone)


def read_weights(checkpoint: Path) -> dict[str, Tensor]:
    """A checkpoint's whole trainable weights, by their modules' names, in any format. Needs no process group."""
    if not (checkpoint / SHARDS).is_dir():
        pieces = {checkpoint / WEIGHTS, *checkpoint.glob("trainable-*.safetensors")}
        return {name: values for path in sorted(pieces) for name, values in load_file(path).items()}
    stored = _ShardReader(checkpoint / SHARDS).read_metadata().state_dict_metadata
    weights = {
        key: torch.empty(about.size, dtype=about.properties.dtype)
        for key, about in stored.items()
        if key.startswith(WEIGHT_PREFIX) and isinstance(about, dcp.TensorStorageMetadata)
    }
    with warnings.catch_warnings(action="ignore"):
        load_shards(weights, checkpoint, alone=True)
    return {key.removeprefix(WEIGHT_PREFIX): values for key, values in weights.items()}


def pieces(weights: Mapping[str, Tensor]) -> list[list[str]]:
    """The names in groups to gather and write at once. A layer is never split, since saving may merge its weights."""
    groups: list[list[str]] = []
    filled = 0
    for _, members in itertools.groupby(weights, key=lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)):
        names = list(members)
        # ZeRO-3 keeps the whole size in an attribute.
        size = sum(4 * getattr(weights[name], "ds_numel", weights[name].numel()) for name in names)
        if not groups or filled + size > PIECE_BYTES:
            groups.append([])
            filled = 0
        groups[-1] += names
        filled += size
    return groups


@contextmanager
def plain_errors() -> Iterator[None]:
    """torch.distributed.checkpoint bundles the processes' errors in one that is no `Exception`. Raises the first."""
    try:
        yield
    except dcp.CheckpointException as bundle:
        raise next(iter(bundle.failures.values()))[0] from bundle

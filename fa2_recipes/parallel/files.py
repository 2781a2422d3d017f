"""The files in which a checkpoint holds its trainable weights and its optimizer's state."""

import itertools
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import Tensor

WEIGHTS, OPTIMIZER, SHARDS = "trainable.safetensors", "optimizer.pt", "shards"
WEIGHT_PREFIX = "weights."
"""Marks the weights among the tensors in `SHARDS`."""
PIECE_BYTES = 2**27
"""A sharded model is gathered and written a layer at a time. Small layers go together, up to this size."""


def read_weights(checkpoint: Path) -> dict[str, Tensor]:
    """A checkpoint's whole trainable weights, by their modules' names, in any format. Needs no process group."""
    if not (checkpoint / SHARDS).is_dir():
        pieces = {checkpoint / WEIGHTS, *checkpoint.glob("trainable-*.safetensors")}
        return {name: values for path in sorted(pieces) for name, values in load_file(path).items()}
    stored = dcp.FileSystemReader(checkpoint / SHARDS).read_metadata().state_dict_metadata
    weights = {
        key: torch.empty(about.size, dtype=about.properties.dtype)
        for key, about in stored.items()
        if key.startswith(WEIGHT_PREFIX) and isinstance(about, dcp.TensorStorageMetadata)
    }
    with warnings.catch_warnings(action="ignore"), plain_errors():
        dcp.load(weights, checkpoint_id=checkpoint / SHARDS, no_dist=True)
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

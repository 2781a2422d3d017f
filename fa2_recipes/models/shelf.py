"""Lets several runs in one process share a base model that is loaded once."""

import copy
import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from transformers import PreTrainedModel

from fa2_recipes.lookup import hub

Loaded = tuple[PreTrainedModel, bool]
Tensors = dict[str, torch.Tensor]
Reader = TypeVar("Reader", bound=Callable[..., Loaded])
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class _Entry:
    loaded: Loaded
    attention: str | None
    checksums: list[int]
    copies: "weakref.WeakSet[PreTrainedModel]" = field(default_factory=weakref.WeakSet)


class Shelf:
    """Keeps models as they were loaded, and gives out copies with new modules around the same frozen weights.

    Example:
        with Shelf().in_use():
            sft.main(first)
            sft.main(second)
    """

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._towers: dict[str, Tensors] = {}
        self._keeps = True

    @contextmanager
    def in_use(self, keeps: bool = True) -> Iterator[None]:
        """Inside, `weights.read` asks this shelf. Without `keeps`, a model that it lacks is loaded and not kept."""
        self._keeps, before = keeps, _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(before)

    def take(self, read: Callable[..., Loaded], name: str, options: dict[str, Any]) -> Loaded:
        device, attention, trains = options["device"], options.get("attention"), options.get("trains", False)
        key = repr(
            [
                place_of(name, options.get("revision")),
                *map(options.get, ("dtype", "head", "quantize")),
                bool(options.get("old_experts")),
            ]
        )
        # A new score head is drawn from the seed.
        key += "" if options["head"].writes_text else str(torch.initial_seed())
        # A copied recipe may have trained or merged into the shared weights.
        if key in self._entries and self._entries[key].checksums != _checksums(self._entries[key].loaded[0]):
            del self._entries[key]
        if key not in self._entries:
            if not self._keeps:
                return read(name, **options)
            self._entries = {other: entry for other, entry in self._entries.items() if entry.copies}
            self._towers = self._towers if self._entries else {}
            gc.collect()
            # Weights that train are copied for each run, so the originals wait on the host.
            loaded = read(name, **options | ({"device": "cpu"} if trains else {}))
            self._entries[key] = _Entry(loaded, attention, _checksums(loaded[0]))
        entry = self._entries[key]
        model = _copy(entry.loaded[0], torch.device(device), trains)
        if attention != entry.attention:
            model.set_attn_implementation(model.get_correct_attn_implementation(attention))
        entry.copies.add(model)
        return model, entry.loaded[1]

    def take_tower(self, read: Callable[[], Tensors], key: str, device: torch.device) -> Tensors:
        """The originals wait on the host, since each run plans its memory with a tower of its own."""
        if key in self._towers:
            return {name: values.to(device, copy=True) for name, values in self._towers[key].items()}
        tensors = read()
        if self._keeps:
            self._towers[key] = {name: values.to("cpu", copy=True) for name, values in tensors.items()}
        return tensors


_CURRENT: ContextVar[Shelf | None] = ContextVar("shelf", default=None)


def at_hand() -> Shelf:
    """The shelf that is in use, or else a new one."""
    return _CURRENT.get() or Shelf()


def place_of(name: str, revision: str | None) -> Path | str:
    """The folder with a model's files, however its name and its revision are written."""
    return path.parent.resolve() if (path := hub.find_file(name, "config.json", revision)) else name


def shared(read: Reader) -> Reader:
    """Makes `weights.read` ask the shelf that is in use, if one is."""

    @functools.wraps(read)
    def through_shelf(name: str, **options: Any) -> Loaded:
        return shelf.take(read, name, options) if (shelf := _CURRENT.get()) else read(name, **options)

    return cast(Reader, through_shelf)


def tower(read: Callable[[], Tensors], key: str, device: torch.device) -> Tensors:
    """The weights of a vision tower on `device`: those that the shelf in use has under `key`, or else from `read`."""
    return shelf.take_tower(read, key, device) if (shelf := _CURRENT.get()) else read()


def _copy(model: PreTrainedModel, device: torch.device, trains: bool) -> PreTrainedModel:
    memo: dict[int, Any] = {id(buffer): buffer.to(device, copy=True) for buffer in model.buffers()}
    for weight in model.parameters():
        if state := getattr(weight, "quant_state", None):
            own = memo[id(weight)] = copy.copy(weight)
            own.quant_state = memo[id(state)] = copy.copy(state)
            # It would point to the original's layer.
            own.module = None
        else:
            memo[id(weight)] = torch.nn.Parameter(weight.data.to(device, copy=trains), weight.requires_grad)
            vars(memo[id(weight)]).update(vars(weight))
    return copy.deepcopy(model, memo)


def _checksums(model: PreTrainedModel) -> list[int]:
    integers = (weight.data.view(_INTEGERS[weight.itemsize]) for weight in model.parameters())
    return [int(values.sum(dtype=values.dtype)) for values in integers]

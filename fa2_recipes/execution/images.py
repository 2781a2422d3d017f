"""Gives a forward pass the features of its images. Nothing is loaded or started before the first image."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fa2_recipes.batching.sequences import Media
from fa2_recipes.errors import InputError
from fa2_recipes.execution import tower_sizes
from fa2_recipes.execution.feature_cache import FeatureCache
from fa2_recipes.execution.image_reader import ImageReader, Pixels
from fa2_recipes.execution.tower_pass import TowerPass
from fa2_recipes.inspection import architecture
from fa2_recipes.models import families, vision_tower
from fa2_recipes.system import hardware
from fa2_recipes.terminal import console

# A model that asks for one of these has a way with images that the tokens alone do not tell.
_UNKNOWN_INPUTS = ("token_type_ids", "cross_attention_mask")


@dataclass
class _Encoded:
    """A tower's output as the stock wrappers read it. DDP would turn a ModelOutput into a plain dict."""

    pooler_output: Any
    deepstack_features: Any

    def to_tuple(self) -> tuple[Any, ...]:
        return (self.pooler_output,)


class Images:
    """The images of the model `base`, whose arithmetic is in `dtype`."""

    def __init__(self, base: Any, dtype: torch.dtype, fast: bool) -> None:
        self._base, self._dtype, self._fast = base, dtype, fast
        self._vision = families.vision_of(base.config)
        self._trains = vision_tower.trains(base)
        self.patches_per_call = tower_sizes.patches_per_call()

    def load(self) -> None:
        """Puts the tower on the device, so that what is planned next finds its memory taken."""
        if self._vision is None:
            self._plain_tower  # noqa: B018
            console.say("images", f"{self._base.config.model_type} has no description, so each pass encodes its images")
            return
        self.tower  # noqa: B018
        frozen = f"is frozen; up to {self._cache_bytes / 2**30:.1f} GiB of the host's memory keep its features"
        console.say("images", f"the vision tower {'has an adapter' if self._trains else frozen}")

    def read_ahead(self, media: Iterable[Media]) -> None:
        """Starts to decode those of the next images whose features are not kept."""
        self._reader.expect(image for image in media if image.digest not in self.cache)

    def features(self, media: Sequence[Media]) -> list[Tensor]:
        """For each image `[tokens, hidden]`, or `[tokens, 1 + deep layers, hidden]`, on the device."""
        distinct = {image.digest: image for image in media}
        found = {digest: self.cache.get(digest, hardware.device()) for digest in distinct if digest in self.cache}
        with torch.set_grad_enabled(self._trains and torch.is_grad_enabled()):
            for call in self._calls([image for digest, image in distinct.items() if digest not in found]):
                found |= zip(call, self.tower(list(call.values())), strict=True)
                for digest in () if self._trains else call:
                    self.cache.put(digest, found[digest])
        return [found[image.digest] for image in media]

    @contextmanager
    def padded(self, sequences: Sequence[Any], input_ids: Tensor) -> Iterator[dict[str, Any]]:
        """Yields the stock model's arguments for padded `sequences`, with `input_ids`. Call it or `generate` inside."""
        inputs: dict[str, Any] = {"input_ids": input_ids}
        if not (media := [image for sequence in sequences for image in sequence.media]):
            yield inputs
            return
        taken = inspect.signature(self._base.base_model.forward).parameters
        if name := next((name for name in ("mm_token_type_ids", "token_type_ids") if name in taken), None):
            inputs[name] = (input_ids == self._base.config.image_token_id).long()
        if self._vision is None:
            distinct = {image.digest: image for image in media}
            read = dict(zip(distinct, self._reader.take(list(distinct.values())), strict=True))
            with self._with_plain_tower():
                yield inputs | self._joined([read[image.digest] for image in media])
            return
        if self._vision.merge_size:
            inputs["image_grid_thw"] = torch.tensor([image.content.grid for image in media], device=input_ids.device)
        first, *deep = zip(*(one.unbind(1) if one.dim() == 3 else [one] for one in self.features(media)), strict=True)
        encoded = _Encoded(torch.stack(first) if self._vision.joins_features else first, deep)
        yield inputs | {"mm_encoder_outputs": {"image": encoded}}

    @cached_property
    def tower(self) -> TowerPass:
        assert self._vision is not None
        return TowerPass(self._base, self._vision, self._dtype, self._fast)

    @cached_property
    def cache(self) -> FeatureCache:
        return FeatureCache(self._cache_bytes)

    @cached_property
    def _cache_bytes(self) -> int:
        return hardware.cache_memory()

    @cached_property
    def _reader(self) -> ImageReader:
        return ImageReader()

    def _calls(self, media: list[Media]) -> Iterator[dict[str, Pixels]]:
        """The images of each call of the tower, by their digests. The next are decoded while the GPU works on these."""
        assert self._vision is not None
        most = 0 if self._vision.batches == "never" else self.patches_per_call
        for some in _runs(media, most // self._vision.patches_per_token(self._base.config)):
            alike: dict[Any, dict[str, Pixels]] = defaultdict(dict)
            for image, pixels in zip(some, self._reader.take(some), strict=True):
                shapes = tuple(values.shape for values in pixels.values())
                alike[self._vision.batches == "any sizes" or shapes][image.digest] = pixels
            yield from alike.values()

    @cached_property
    def _plain_tower(self) -> dict[str, Any]:
        """The modules that a model without a description lacks. In fp16 they are fp32, where nothing overflows."""
        taken, kind = inspect.signature(self._base.base_model.forward).parameters, self._base.config.model_type
        if unknown := [name for name in _UNKNOWN_INPUTS if name in taken]:
            cause = f"A {kind} model needs {unknown[0]} for its images, and its family has no description."
            raise InputError(cause, "Take a family that docs/images.md lists, or rows without images.")
        if not (names := vision_tower.names(self._base)):
            return {}
        dtype = torch.float32 if self._dtype == torch.float16 else self._dtype
        holder = vision_tower.read(self._base, dtype, hardware.device())
        return {name: getattr(holder, name) for name in names}

    @contextmanager
    def _with_plain_tower(self) -> Iterator[None]:
        modules = self._plain_tower
        with ExitStack() as stack:
            stack.enter_context(architecture.overridden(*((self._base.base_model, *one) for one in modules.items())))
            if self._dtype == torch.float16:
                forwards = {module: partial(_without_autocast, module.forward) for module in modules.values()}
                stack.enter_context(architecture.replaced_forwards(forwards))
            yield

    def _joined(self, images: list[Pixels]) -> Pixels:
        """As a processor joins images: along the first dimension, with zeros after the smaller ones."""
        joined = {}
        for name in images[0]:
            parts = [one[name].to(hardware.device(), non_blocking=True) for one in images]
            shape = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
            spare = ([n for at in range(len(shape), 0, -1) for n in (0, shape[at - 1] - one.size(at))] for one in parts)
            joined[name] = torch.cat(list(map(pad, parts, spare)))
        return joined


def _runs(media: list[Media], most: int) -> Iterator[list[Media]]:
    """Neighbours of up to `most` tokens together. A larger image goes alone."""
    run: list[Media] = []
    for image in media:
        if run and sum(one.length for one in run) + image.length > most:
            yield run
            run = []
        run.append(image)
    if run:
        yield run


def _without_autocast(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(hardware.device().type, enabled=False):
        return forward(*args, **kwargs)

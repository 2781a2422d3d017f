"""Changes a model for the length of the self-check, so that a few short rows show what whole runs would."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from fa2_recipes.batching.packing import Packed
from fa2_recipes.batching.sequences import Media
from fa2_recipes.fused.linear import ADAPTER
from fa2_recipes.inspection.architecture import overridden, replaced_forwards
from fa2_recipes.models import families
from fa2_recipes.system import hardware, processes

if TYPE_CHECKING:
    from fa2_recipes.fused.fused_model import FusedModel


def short_windows(base: Any, window: int) -> AbstractContextManager[None]:
    """Inside, every sliding window is at most `window`, so that short rows reach past it."""
    owners = (base.config.get_text_config(), *base.get_decoder().modules())
    wider = (owner for owner in owners if (getattr(owner, "sliding_window", None) or 0) > window)
    return overridden(*((owner, "sliding_window", window) for owner in wider))


def made_up_features(images: Any, config: Any, dtype: torch.dtype) -> AbstractContextManager[None]:
    """Inside, every image has the same random features, and no tower runs. A real image would be too long a row."""
    vision = families.vision_of(config)
    assert vision is not None
    shape = (1 + vision.deep_layers(config), config.get_text_config().hidden_size)

    def features(media: list[Media]) -> list[Tensor]:
        drawn = (torch.randn(one.length, *shape, generator=torch.Generator().manual_seed(0)) for one in media)
        # Larger ones would drown what the layers add to them.
        return [(0.1 * values).to(hardware.device(), dtype) for values in drawn]

    return overridden((images, "features", features))


@contextmanager
def moved_adapter(model: nn.Module) -> Iterator[None]:
    """Gives values to each B that is zero. Otherwise LoRA would add nothing, and A would get no gradient."""
    layers: list[Any] = [layer for layer in model.modules() if isinstance(layer, LoraLayer) and ADAPTER in layer.lora_B]
    weights = [processes.local(layer.lora_B[ADAPTER].weight) for layer in layers]
    has_values = torch.stack([weight.any() for weight in weights]).tolist() if weights else []
    blank = [(layer, weight) for layer, weight, moved in zip(layers, weights, has_values, strict=True) if not moved]
    try:
        for layer, weight in blank:
            # About a tenth of a usual layer's output.
            weight.normal_(std=0.15 / (layer.scaling[ADAPTER] * layer.r[ADAPTER] ** 0.5))
        yield
    finally:
        for _, weight in blank:
            weight.zero_()


@contextmanager
def same_dropout(fused: "FusedModel", packed: Packed, seed: int = 0) -> Iterator[None]:
    """LoRA's dropout is on, and the stock modules drop the values that the blocks do.

    The stock modules must get the sequences of `packed`, in TRL's order and padded on the right.
    """

    def drop(masks: Any, adapter: int, is_narrowed: bool, x: Tensor) -> Tensor:
        rows = [np.pad(places, (0, x.size(1) - len(places))) for places in packed.places]
        index = torch.tensor(np.stack(rows), device=x.device)
        index = torch.searchsorted(packed.scored, index) if is_narrowed else index
        factors = masks.factors(adapter, x.new_empty(packed.input_ids.size(1), x.size(2)))
        return (x * factors[index]).to(x.dtype)

    forwards = {}
    changes: list[tuple[Any, str, Any]] = [(fused, "seed", seed)]
    for projection, is_narrowed in fused.projections():
        for adapter, member in enumerate(projection.adapted if projection.rate else ()):
            forwards[member.dropout] = partial(drop, projection.masks(seed), adapter, is_narrowed)
            # DoRA calls its dropout only in training.
            changes.append((member.module, "training", True))
    with overridden(*changes), replaced_forwards(forwards):
        yield


def rounded_again(embeddings: nn.Module, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Moves the embeddings by about one rounding to `dtype`, so that every later rounding falls differently."""

    def nudge(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        factors = 1 + torch.finfo(dtype).eps / 2 * torch.randn_like(output, dtype=torch.float32)
        return (output * factors).to(output.dtype)

    return embeddings.register_forward_hook(nudge)

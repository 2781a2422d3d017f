"""The bytes that a vision tower adds to a run. Needs no weights and no GPU."""

from typing import Any, NamedTuple

import torch

from fa2_recipes.inspection.architecture import largest
from fa2_recipes.models import families, vision_tower
from fa2_recipes.system import hardware

# Past this a tower's products get no faster.
_PATCHES_PER_CALL = 16384
# For a family without a description.
_USUAL_PATCHES_PER_TOKEN = 4


def patches_per_call() -> int:
    """A CPU gains nothing from batches. There an image goes alone, so its features never depend on its neighbours."""
    return _PATCHES_PER_CALL if hardware.device().type == "cuda" else 0


class TowerSizes(NamedTuple):
    """Any token of a micro-batch may be an image's."""

    weights: int = 0
    """The frozen ones of the tower and the projector."""
    per_token: int = 0
    """What a token keeps until the backward pass: its features, and the inputs of the layers of a tower that trains."""
    running: int = 0
    """What a token needs while the tower runs."""
    tokens_per_call: int = 0
    mask: int = 0
    """The dense mask under which some towers attend."""

    def working(self, tokens: int) -> int:
        """What one call of the tower needs, for a micro-batch of so many tokens."""
        return min(tokens, self.tokens_per_call) * self.running + self.mask


def measure(base: Any, dtype: torch.dtype, largest_image: int) -> TowerSizes:
    """For images of up to `largest_image` tokens. Without any, only a tower that is attached counts."""
    config, vision = base.config, families.vision_of(base.config)
    # A tower that overflows fp16 goes on in fp32.
    unit = 4 if dtype == torch.float16 else dtype.itemsize
    is_loaded_later = largest_image and vision_tower.names(base) and not vision_tower.is_attached(base)
    holder, prefixes = vision_tower.blank(base) if is_loaded_later else base, vision_tower.prefixes(base)
    own = (weight for name, weight in holder.named_parameters() if name.startswith(prefixes))
    weights = unit * sum(weight.numel() for weight in own if not weight.requires_grad)
    if not largest_image:
        return TowerSizes(weights)

    text, trains = config.get_text_config(), vision_tower.trains(base)
    tower = getattr(config, "vision_config", None) or text
    width = largest(tower, "hidden_size") or text.hidden_size
    layers = largest(tower, "depth") or largest(tower, "num_hidden_layers") or 1
    patches = vision.patches_per_token(config) if vision else _USUAL_PATCHES_PER_TOKEN
    layer = 3 * (largest(tower, "intermediate_size") or 4 * width) + 10 * width
    features = 3 * text.hidden_size * (1 + (vision.deep_layers(config) if vision else 0))
    return TowerSizes(
        weights,
        per_token=unit * (features + trains * patches * width * (layers + 8)),
        running=unit * patches * layer * (3 if trains else 1),
        # Without a description, all images of a micro-batch go in one call.
        tokens_per_call=max(largest_image, _PATCHES_PER_CALL // patches) if vision else 2**30,
        mask=unit * (patches * largest_image) ** 2 if vision and vision.batches == "never" else 0,
    )

"""What we know of each processor's resizing: how to bound it, and what it makes of a size without doing the work."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Settings = dict[str, Any]


class Sizing(NamedTuple):
    """Each function takes the processor first."""

    least: Callable[[Any], int]
    """The fewest pixels that it can be bounded to."""
    bound: Callable[[Any, int], Settings]
    """The settings of its image processor under which no image becomes larger than so many pixels."""
    outline: Callable[[Any, int, int], Settings]
    """For a width and a height, those outputs of its image processor that decide the tokens."""
    default: Callable[[Any], int | None] = lambda _: None
    """--max_pixels, where the processor's own limit is too high to train with."""


def _qwen_side(processor: Any) -> int:
    return processor.image_processor.patch_size * processor.image_processor.merge_size


def _qwen_bound(processor: Any, pixels: int) -> Settings:
    size = processor.image_processor.size
    if pixels >= size.longest_edge:
        return {}
    # An image that is scaled up is rounded up, by as much as 4 times its area.
    least = min(size.shortest_edge, pixels // 4)
    return {"size": {"shortest_edge": least, "longest_edge": pixels}, "min_pixels": least, "max_pixels": pixels}


def _qwen_default(processor: Any) -> int | None:
    """Qwen's published limit is 16,384 tokens. A lower one is someone's choice, as in a merged run."""
    is_published = processor.image_processor.size.longest_edge >= 16384 * _qwen_side(processor) ** 2
    # This leaves a 1080p screenshot as it is.
    return 1536**2 if is_published else None


def _qwen_outline(processor: Any, width: int, height: int) -> Settings:
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    size, patch = processor.image_processor.size, processor.image_processor.patch_size
    sides = smart_resize(height, width, _qwen_side(processor), size.shortest_edge, size.longest_edge)
    return {"image_grid_thw": np.array([[1, *(side // patch for side in sides)]])}


def _tile(processor: Any) -> int:
    return processor.image_processor.max_image_size["longest_edge"]


def _tiles_bound(processor: Any, pixels: int) -> Settings:
    edge = math.isqrt(pixels) // _tile(processor) * _tile(processor)
    if edge >= processor.image_processor.size.longest_edge:
        return {}
    return {"size": {"longest_edge": edge}} | ({"do_image_splitting": False} if edge == _tile(processor) else {})


def _tiles_outline(processor: Any, width: int, height: int) -> Settings:
    _, rows, columns = processor.image_processor.get_number_of_image_patches(height, width, {})
    return {"rows": [[rows]], "cols": [[columns]]}


def _pixtral_side(processor: Any) -> int:
    return processor.patch_size * processor.spatial_merge_size


def _pixtral_bound(processor: Any, pixels: int) -> Settings:
    edge = math.isqrt(pixels) // _pixtral_side(processor) * _pixtral_side(processor)
    return {"size": {"longest_edge": edge}} if edge < processor.image_processor.size.longest_edge else {}


def _pixtral_outline(processor: Any, width: int, height: int) -> Settings:
    from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size

    blank, edge = np.broadcast_to(0, (3, height, width)), processor.image_processor.size.longest_edge
    return {"image_sizes": [get_resize_output_image_size(blank, edge, _pixtral_side(processor), "channels_first")]}


_GEMMA_4_TOKENS = (70, 140, 280, 560, 1120)


def _gemma_4_token(processor: Any) -> int:
    """The pixels of one token."""
    return (processor.image_processor.patch_size * processor.image_processor.pooling_kernel_size) ** 2


def _gemma_4_bound(processor: Any, pixels: int) -> Settings:
    tokens = max(count for count in _GEMMA_4_TOKENS if count * _gemma_4_token(processor) <= pixels)
    return {"max_soft_tokens": tokens} if tokens < processor.image_processor.max_soft_tokens else {}


def _gemma_4_outline(processor: Any, width: int, height: int) -> Settings:
    from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

    own = processor.image_processor
    patches = own.max_soft_tokens * own.pooling_kernel_size**2
    sides = get_aspect_ratio_preserving_size(height, width, own.patch_size, patches, own.pooling_kernel_size)
    return {"num_soft_tokens_per_image": [math.prod(sides) // _gemma_4_token(processor)]}


def _fixed_size(processor: Any) -> tuple[int, int]:
    own = processor.image_processor
    size = own.crop_size if getattr(own, "do_center_crop", False) else own.size
    return size.height, size.width


def _fixed_outline(processor: Any, width: int, height: int) -> Settings:
    return {"pixel_values": np.broadcast_to(0, (1, 3, *_fixed_size(processor))), "num_crops": [0]}


_QWEN = Sizing(lambda processor: 4 * _qwen_side(processor) ** 2, _qwen_bound, _qwen_outline, _qwen_default)
_TILES = Sizing(lambda processor: _tile(processor) ** 2, _tiles_bound, _tiles_outline)
_FIXED = Sizing(lambda processor: math.prod(_fixed_size(processor)), lambda *_: {}, _fixed_outline)
_GEMMA_4 = Sizing(lambda processor: _GEMMA_4_TOKENS[0] * _gemma_4_token(processor), _gemma_4_bound, _gemma_4_outline)
SIZINGS = {
    **dict.fromkeys(("Qwen2VLProcessor", "Qwen2_5_VLProcessor", "Qwen3VLProcessor"), _QWEN),
    **dict.fromkeys(("Idefics3Processor", "SmolVLMProcessor"), _TILES),
    **dict.fromkeys(("Gemma3Processor", "LlavaProcessor"), _FIXED),
    "PixtralProcessor": Sizing(lambda processor: _pixtral_side(processor) ** 2, _pixtral_bound, _pixtral_outline),
    **dict.fromkeys(("Gemma4Processor", "Gemma4UnifiedProcessor"), _GEMMA_4),
}
"""By the processor's class. Any other processor is run once for each size of image, and takes no --max_pixels."""


def sizing_of(processor: Any) -> Sizing | None:
    found = SIZINGS.get(type(processor).__name__)
    # LLaVA's processor also serves towers that take any size.
    return None if found is _FIXED and not all(_fixed_size(processor)) else found

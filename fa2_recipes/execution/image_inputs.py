"""Gives a packed forward pass what a stock multimodal wrapper gives its text model for images."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from torch import Tensor, cat
from transformers import PreTrainedModel

from fa2_recipes.attention.layout import upload
from fa2_recipes.batching.image_tokens import ImageTokens
from fa2_recipes.batching.packing import ModelInput, Piece
from fa2_recipes.batching.sequences import Media
from fa2_recipes.errors import InputError
from fa2_recipes.inspection import internals

Features = Callable[[list[Media]], Sequence[Tensor]]
"""For each image `[tokens, hidden]`, or `[tokens, 1 + layers, hidden]` if the first layers get further features."""


@contextmanager
def placed(base: PreTrainedModel, packed: ModelInput, features: Features) -> Iterator[None]:
    """Inside, one call of `base` or of its decoder on `packed` reads the images of `packed.pieces`.

    Their tokens get the `features`, the family's positions and its attention. Nothing here waits for the device.
    """
    tokens, decoder, device = ImageTokens.of(base.config), base.get_decoder(), packed.input_ids.device
    assert tokens is not None
    changes: dict[str, Any] = {}
    if tokens.merge_size:
        positions = [tokens.positions(one.ids, one.media)[:, one.start : one.end] for one in packed.pieces]
        changes["position_ids"] = upload(np.concatenate(positions, axis=1), device)[:, None]
    with ExitStack() as stack:
        # A pass of the engine may hold only the text after an image.
        if found := list(_computed(tokens, packed.pieces)):
            places = np.concatenate([some for *_, some in found])
            index, values = upload(places, device), _joined(found, features)
            if tokens.both_ways:
                packed.layout.see_both_ways(places, tokens.both_ways)

            def embed(_module: Any, _ids: Any, embeddings: Tensor) -> Tensor:
                return embeddings.index_copy(1, index, values[None, :, 0].to(embeddings.dtype))

            stack.enter_context(base.get_input_embeddings().register_forward_hook(embed))
            # Gemma 4 looks up its per-layer inputs by the padding token, and an image token may have no embedding.
            changes["input_ids"] = packed.input_ids.index_fill(1, index, decoder.config.pad_token_id or 0)
            # After the last layer only the scored tokens are left, and none of them is an image's.
            if further := values.unbind(1)[1 : len(decoder.layers)]:
                stack.enter_context(internals.adding_deep_features(decoder, index))
                changes["deepstack_visual_embeds"] = further

        def enter(_module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            # A wrapper hands on embeddings in place of the ids.
            return args, kwargs | changes | ({"input_ids": None} if kwargs.get("input_ids") is None else {})

        stack.enter_context(decoder.register_forward_pre_hook(enter, with_kwargs=True))
        yield


_Found = tuple[Media, int, slice, np.ndarray]


def _computed(tokens: ImageTokens, pieces: Sequence[Piece]) -> Iterator[_Found]:
    """Each image with tokens in the pass: its number of features, those that the pass takes, and their places in it."""
    offset = 0
    for piece in pieces:
        for image in piece.media:
            places = tokens.places(piece.ids, image)
            first, end = np.searchsorted(places, (piece.start, piece.end)).tolist()
            if first < end:
                yield image, len(places), slice(first, end), places[first:end] + offset - piece.start
        offset += piece.end - piece.start


def _joined(found: list[_Found], features: Features) -> Tensor:
    """`[image tokens of the pass, 1 + layers, hidden]`."""
    parts = []
    for (_, count, taken, _), own in zip(found, features([image for image, *_ in found]), strict=True):
        if (given := len(own)) != count:
            cause = f"The model's processor wrote {count:,} tokens for an image, and its tower gave {given:,} features."
            raise InputError(cause, "Take the processor's files and config.json from the same checkpoint.")
        parts.append(own[taken])
    values = cat(parts)
    return values if values.dim() == 3 else values[:, None]

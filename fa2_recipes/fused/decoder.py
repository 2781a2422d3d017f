"""The fused layers in a row, from token ids to log-probabilities, with what is recomputed and offloaded."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fa2_recipes.batching.packing import Packed
from fa2_recipes.fused.attending import Attention
from fa2_recipes.fused.buffers import Slot
from fa2_recipes.fused.coverage import projections
from fa2_recipes.fused.head import score_tokens
from fa2_recipes.fused.layers import Context, Layer, Saved, norm_of
from fa2_recipes.fused.projection import rank_of
from fa2_recipes.ops import rms_norm

# Rows of a buffer stay aligned to 128 bytes, and the products' inner dimension to a whole tile.
_ALIGNMENT = 64


class FusedModel:
    """Answers `base(fused_batch=packed)` with TRL's per-token fields. Any other call goes to the plain modules."""

    def __init__(self, base: PreTrainedModel, dtype: torch.dtype, attend: Attention) -> None:
        self.base, self.dtype, self.attend = base, dtype, attend
        modules = list(base.model.layers)
        rank = max(rank_of(group) for module in modules for group in projections(module).values())
        spare = -(-rank // _ALIGNMENT) * _ALIGNMENT
        self.layers = [Layer(m, spare, dtype, attend, m is modules[0], m is modules[-1]) for m in modules]
        self.weights = [weight for layer in self.layers for one in layer.projections for weight in one.weights]
        self.recomputed, self.offload = 0, False
        self._adapted = True
        self.cache(0)
        self._plain = base.forward

        @functools.wraps(self._plain)
        def forward(*args: Any, fused_batch: Packed | None = None, **kwargs: Any) -> Any:
            return self._plain(*args, **kwargs) if fused_batch is None else self._forward(fused_batch)

        base.forward = forward

    def remove(self) -> None:
        self.base.forward = self._plain

    def adapter_is_blank(self) -> bool:
        """Whether every B is zero, as in a new adapter."""
        return not torch.stack([b.any() for b in self.weights[1::2]]).any()

    @contextmanager
    def without_adapter(self) -> Iterator[None]:
        """For passes that need no gradient."""
        self._adapted = False
        try:
            yield
        finally:
            self._adapted = True

    def cache(self, count: int) -> None:
        """Gives `count` layers buffers of their own, so that they dequantize once. The others take turns in one set."""
        # The old buffers are freed first.
        for layer in self.layers:
            layer.use(layer.new_slot(torch.device("meta")))
        slots: dict[tuple[object, ...], Slot] = {}
        for index, layer in enumerate(self.layers):
            key = (min(index, count), *(projection.shape for projection in layer.projections))
            slots[key] = slots.get(key) or layer.new_slot(layer.qkv.device)
            layer.use(slots[key])

    def _forward(self, packed: Packed) -> dict[str, Tensor]:
        decoder = self.base.model
        x = decoder.embed_tokens(packed.input_ids)[0].to(self.dtype)
        # The rotary module answers in the dtype of what it is given.
        angles = decoder.rotary_emb(x.new_empty(0, dtype=torch.float32), packed.position_ids)
        cos, sin = (table[0].chunk(2, dim=1)[0] for table in angles)
        context = Context(packed.layout, cos, sin, packed.scored, torch.is_grad_enabled())
        with torch.autocast(x.device.type, enabled=False):
            hidden = _Decoder.apply(self, context, x, *self.weights) if self._adapted else self._frozen(x, context)
            return score_tokens(hidden, self.base.lm_head.weight, packed.shift_labels[0, packed.scored], len(x))

    def _frozen(self, x: Tensor, context: Context) -> Tensor:
        for layer in self.layers:
            x = layer.forward_frozen(x, context)
        rms_norm.forward(x, *norm_of(self.base.model.norm), x)
        return x


class _Decoder(torch.autograd.Function):
    """From the embeddings to the normed hidden states of the scored positions."""

    @staticmethod
    def forward(ctx: Any, model: FusedModel, context: Context, x: Tensor, *_: Tensor) -> Tensor:
        ctx.model, ctx.context, ctx.layers = model, context, []
        training = context.training
        for index, layer in enumerate(model.layers):
            keep = training and index >= model.recomputed
            # The last layer's input is needed again at once.
            offload = training and model.offload and not keep and not layer.last
            with _copying(x, torch.device("cpu") if offload else x.device) as stored:
                x, saved = layer.forward(x, context, keep)
            if training:
                saved.x = stored
                ctx.layers.append(saved)
            del saved, stored
        ctx.last = x
        hidden = torch.empty_like(x)
        rms_norm.forward(x, *norm_of(model.base.model.norm), hidden)
        return hidden

    @staticmethod
    def backward(ctx: Any, d_hidden: Tensor) -> tuple[Tensor | None, ...]:
        model: FusedModel = ctx.model
        stack: list[Saved] = ctx.layers
        gradients: dict[Tensor, Tensor] = {}
        dy = model.layers[-1].wide(*d_hidden.shape)
        rms_norm.backward(d_hidden.contiguous(), ctx.last, *norm_of(model.base.model.norm), None, dy.values)
        ctx.last = None
        with torch.autocast(d_hidden.device.type, enabled=False):
            for layer in reversed(model.layers):
                below = None if layer.first else stack[-2]
                with _copying(below.x, d_hidden.device) if below else nullcontext(d_hidden) as fetched:
                    dy = layer.backward(dy, stack.pop(), ctx.context, gradients)
                if below:
                    below.x = fetched
        return None, None, None, *(gradients.pop(weight) for weight in model.weights)


@contextmanager
def _copying(source: Tensor, device: torch.device) -> Iterator[Tensor]:
    """Yields `source` on `device`. The copy runs beside the block's own work, and may be read after the block."""
    if source.device == device:
        yield source
        return
    target = torch.empty(source.shape, dtype=source.dtype, device=device, pin_memory=device.type == "cpu")
    gpu = max(source.get_device(), target.get_device())
    main, side = torch.accelerator.current_stream(gpu), _side_stream(gpu)
    side.wait_stream(main)
    with side:
        target.copy_(source, non_blocking=True)
    try:
        yield target
    finally:
        # Until here `source` is held, so the allocator gives its memory to nothing that could overtake the copy.
        main.wait_stream(side)


@functools.cache
def _side_stream(gpu: int) -> torch.Stream:
    return torch.Stream(torch.device("cuda", gpu))

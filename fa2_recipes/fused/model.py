"""The fused blocks of a whole model. They stand in for the stock modules only while a packed forward pass runs."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fa2_recipes import hardware, processes
from fa2_recipes.architecture import replaced_forwards
from fa2_recipes.attention import delta
from fa2_recipes.batching.packing import Packed
from fa2_recipes.fused import buffers, coverage
from fa2_recipes.fused.attending import Kernels
from fa2_recipes.fused.attention import AttentionBlock
from fa2_recipes.fused.block import Forwards
from fa2_recipes.fused.context import Context
from fa2_recipes.fused.head import score_tokens
from fa2_recipes.fused.layer import Layer
from fa2_recipes.fused.norm import Norm
from fa2_recipes.fused.offload import Offloader
from fa2_recipes.fused.projection import ALIGNMENT, Projection
from fa2_recipes.models.families.description import Family


class FusedModel:
    """Reads the weights of the stock transformers and PEFT modules, so saving and generating stay as they are.

    Making one needs no weights and takes no memory. With `scored_only`, the decoder gives the hidden states of the
    scored tokens alone. With `fp8`, the frozen products run in FP8.
    """

    def __init__(
        self,
        base: PreTrainedModel,
        family: Family,
        dtype: torch.dtype,
        scored_only: bool,
        fp8: bool = False,
    ) -> None:
        self._base, self._decoder, self._dtype, self._scored_only = base, base.get_decoder(), dtype, scored_only
        found = coverage.survey(base, family)
        groups = (group for parts in found for one in parts if not one.obstacle for group in (one.inputs, one.output))
        rank = max(sum(member.rank for member in group) for group in groups)
        self._spare = -(-rank // ALIGNMENT) * ALIGNMENT
        self.layers = [
            Layer(module, index, family, parts, self._spare, dtype, fp8)
            for index, (module, parts) in enumerate(zip(self._decoder.layers, found, strict=True))
        ]
        self.is_whole = all(one.inputs and not one.obstacle for parts in found for one in parts)
        """Whether no stock linear layer runs."""
        self._narrows = scored_only and self.layers[-1].can_narrow
        for block in self.layers[-1].blocks:
            # The last layer's input is needed again at once.
            block.offloads, block.narrows = False, self._narrows and block.leads
        self._norm = Norm(self._decoder.norm, family.norm_offset)
        config = base.config.get_text_config()
        self._transform = float(family.logit_scale(config)), family.logit_softcap(config)
        groups_of_weights = (group for layer in self.layers for _, group, _ in layer.groups())
        self._halves = [half for group in groups_of_weights for one in group for half in one.halves]
        self.recomputed, self.offload, self.tiles = 0, False, 1
        self.scan: delta.Scan = delta.reference
        self.seed: int | None = None
        """Fixes the dropout masks, and turns dropout on outside training too."""
        self._has_dropout = any(projection.rate for projection, _ in self.projections())
        self._adapted, self._cached, self._has_buffers = True, 0, False

    def choose_kernels(self, choose: Callable[..., Kernels]) -> None:
        """Before the first pass. `choose` gives attention's kernels for an `AttentionBlock`'s `needs`."""
        self._kernels = functools.cache(choose)

    def projections(self) -> Iterator[tuple[Projection, bool]]:
        """Each projection, and whether it gets the scored tokens alone."""
        for layer in self.layers:
            for index, projection in enumerate(layer.projections):
                yield projection, self._narrows and layer is self.layers[-1] and index > 0

    def attention_kernels(self) -> dict[int, Kernels]:
        """For each head size."""
        blocks = (block for layer in self.layers for block in layer.blocks if isinstance(block, AttentionBlock))
        return {block.head_size: self._kernels(*block.needs) for block in blocks}

    def adapter_is_blank(self) -> bool:
        """Whether the model is its base: nothing trains but the blocks' LoRA, and every B is zero."""
        weights = [half.weight for half in self._halves]
        if set(weights) != {weight for weight in self._base.parameters() if weight.requires_grad}:
            return False
        return not torch.stack([b.any() for b in weights[1::2]]).any()

    @contextmanager
    def without_adapter(self) -> Iterator[None]:
        """For passes that need no gradient."""
        self._adapted = False
        try:
            yield
        finally:
            self._adapted = True

    def cache(self, count: int) -> None:
        """Gives `count` layers buffers of their own, so that they dequantize once. The others take turns."""
        self.release()
        self._cached = count

    def release(self) -> None:
        """Frees the buffers. The next pass makes them again."""
        if self._has_buffers:
            self._make_buffers(torch.device("meta"))
        self._has_buffers = False

    def buffer_bytes(self, cached: int) -> int:
        return self._dtype.itemsize * sum(sum(buffers.sizes(groups)) for groups, _ in self._sharing(cached))

    @contextmanager
    def computing(self, packed: Packed) -> Iterator[None]:
        """Inside, one forward pass of the decoder on `packed` runs the blocks."""
        if not self._has_buffers:
            self._make_buffers(hardware.device())
            self._has_buffers = True
        offloader = Offloader(hardware.device()) if self.offload else None
        settings = self._adapted, self._next_seed(), self.recomputed, offloader, self.tiles, self._kernels, self.scan
        context = Context(packed, self._dtype, self._spare, *settings)
        rotary = self._decoder.rotary_emb.forward
        # The rotary module answers in the dtype of what it is given.
        forwards: Forwards = {
            self._decoder.rotary_emb: lambda x, *args, **kwargs: rotary(x.new_empty(0).float(), *args, **kwargs)
        }
        if self._scored_only:
            forwards[self._decoder.norm] = functools.partial(self._final_norm, context)
        for part in (part for layer in self.layers for part in layer.parts):
            forwards |= part.forwards(context)
        try:
            with replaced_forwards(forwards):
                yield
        finally:
            context.forward_only.clear()
            if offloader:
                offloader.wait()

    def score_tokens(self, hidden: Tensor, packed: Packed, temperature: float) -> dict[str, Tensor]:
        weight, targets = self._base.get_output_embeddings().weight, packed.shift_labels[0, packed.scored]
        # Dividing the scale and the cap by the temperature divides the capped logits by it.
        scale, cap = self._transform
        transform = scale / temperature, cap and cap / temperature
        return score_tokens(hidden, weight, targets, transform, packed.input_ids.size(1))

    def _final_norm(self, context: Context, x: Tensor) -> Tensor:
        return self._norm(x if self._narrows else x.index_select(1, context.packed.scored), context, is_final=True)

    def _next_seed(self) -> int | None:
        if self.seed is not None or not (self._has_dropout and self._decoder.training):
            return self.seed
        # From PyTorch's generator, whose state a checkpoint holds. Each process needs masks of its own.
        return int(torch.randint(2**31, (processes.count(),))[processes.rank()])

    def _make_buffers(self, device: torch.device) -> None:
        for groups, users in self._sharing(self._cached):
            for loader, some in zip(buffers.loaders(groups, self._dtype, device), users, strict=True):
                for user in some:
                    user.loader = loader

    def _sharing(self, cached: int) -> list[tuple[Any, ...]]:
        """For each slot: the groups of weights that take turns in it, and those who load each."""
        slots = defaultdict(list)
        for index, layer in enumerate(self.layers):
            for place, (key, group, users) in enumerate(layer.groups()):
                slots[(index, place) if index < cached else key].append((group, users))
        return [tuple(zip(*pairs, strict=True)) for pairs in slots.values()]

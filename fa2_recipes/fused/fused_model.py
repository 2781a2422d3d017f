"""The fused blocks of a whole model. They stand in for the stock modules only while a packed forward pass runs."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fa2_recipes.attention import delta
from fa2_recipes.attention.cached import CachedLayout
from fa2_recipes.batching.packing import ModelInput, Packed
from fa2_recipes.fused import buffers, coverage, decoding
from fa2_recipes.fused.attending import Kernels
from fa2_recipes.fused.attention import AttentionBlock
from fa2_recipes.fused.block import Forwards
from fa2_recipes.fused.context import Context
from fa2_recipes.fused.head import score_tokens
from fa2_recipes.fused.layer import Layer
from fa2_recipes.fused.norm import FusedNorm
from fa2_recipes.fused.offload import Offloader
from fa2_recipes.fused.projection import ALIGNMENT, Projection
from fa2_recipes.fused.tape import Taping
from fa2_recipes.inspection.architecture import replaced_forwards
from fa2_recipes.models.families.description import Family
from fa2_recipes.system import hardware, processes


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
        self._norm = FusedNorm(self._decoder.norm, family.norm_offset)
        config = base.config.get_text_config()
        self._transform = float(family.logit_scale(config)), family.logit_softcap(config)
        groups_of_weights = (group for layer in self.layers for _, group, _ in layer.groups())
        self._halves = [half for group in groups_of_weights for one in group for half in one.halves]
        self.recomputed, self.offload, self.tiles = 0, False, 1
        self.scan: delta.Scan = delta.reference
        self.seed: int | None = None
        """Fixes the dropout masks, and turns dropout on outside training too."""
        self._has_dropout = any(projection.rate for projection, _ in self.projections())
        self.adapted, self.cached = True, 0
        self._buffers: object = None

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
        return {block.head_size: self._kernels(*block.needs) for block in self.attention_blocks()}

    def attention_blocks(self) -> list[AttentionBlock]:
        return [block for layer in self.layers for block in layer.blocks if isinstance(block, AttentionBlock)]

    def holds_adapter(self) -> bool:
        """Whether nothing trains but the blocks' LoRA, so that `without_adapter` gives the base model."""
        trained = {weight for weight in self._base.parameters() if weight.requires_grad}
        return bool(trained) and trained == {half.weight for half in self._halves}

    def adapter_weights(self) -> list[Tensor]:
        return [half.weight for half in self._halves]

    def running_modules(self) -> list[torch.nn.Module]:
        """The stock modules that are still called around the blocks."""
        layers = self._decoder.layers
        return [
            self._decoder,
            *self._decoder.children(),
            *layers,
            *(one for layer in layers for one in layer.children()),
        ]

    def taping_obstacle(self) -> str | None:
        """Why a pass could not be recorded by a `Taping`, or None."""
        if not all(len(layer.parts) == len(layer.blocks) for layer in self.layers):
            return "the model has experts or stock parts"
        if not (self.is_whole and self._scored_only):
            return "the model has stock parts"
        if {weight for weight in self._decoder.parameters() if weight.requires_grad} != {*self.adapter_weights()}:
            return "more than LoRA's matrices train"
        return None if self.cached == len(self.layers) else "the layers take turns in their buffers"

    @torch.no_grad()
    def load_frozen(self) -> None:
        """Fills the buffers of cached layers now, and not in the next pass."""
        self.buffers_mark()
        for layer in self.layers:
            layer.blocks[0].loader.load(refresh=False)

    def adapter_is_blank(self) -> bool:
        """Whether the model is its base: the blocks hold the adapter, and every B is zero."""
        return self.holds_adapter() and not torch.stack([b.weight.any() for b in self._halves[1::2]]).any()

    @contextmanager
    def without_adapter(self) -> Iterator[None]:
        """For passes that need no gradient."""
        self.adapted = False
        try:
            yield
        finally:
            self.adapted = True

    def cache(self, count: int) -> None:
        """Gives `count` layers buffers of their own, so that they dequantize once. The others take turns."""
        self.release()
        self.cached = count

    def release(self) -> None:
        """Frees the buffers. The next pass makes them again."""
        if self._buffers:
            self._make_buffers(torch.device("meta"))
        self._buffers = None

    def buffer_bytes(self, cached: int) -> int:
        return self._dtype.itemsize * sum(sum(buffers.sizes(groups)) for groups, _ in self._sharing(cached))

    def buffers_mark(self) -> object:
        """Makes the buffers if they do not exist. The result stays the same for as long as they stay in place."""
        if not self._buffers:
            self._make_buffers(hardware.device())
            self._buffers = object()
            vars(self).pop("_read_stored", None)
        return self._buffers

    @contextmanager
    def computing(self, packed: ModelInput, taping: Taping | None = None) -> Iterator[None]:
        """Inside, one forward pass of the decoder on `packed` runs the blocks."""
        self.buffers_mark()
        parts, layout = [part for layer in self.layers for part in layer.parts], packed.layout
        offloader = Offloader(hardware.device()) if self.offload and not isinstance(layout, CachedLayout) else None
        settings: tuple[Any, ...]
        if isinstance(layout, CachedLayout):
            settings = layout.adapted is not False, None, 0, None, 1
            if layout.is_decoding:
                parts = [decoding.form_of(part, layout.adapted, part in self._read_stored) for part in parts]
        elif taping:
            settings = self.adapted, 0 if self._has_dropout else None, 0, None, 1
        else:
            settings = self.adapted, self.next_seed(), self.recomputed, offloader, self.tiles
        settings += (
            (taping.kernels(self._kernels), taping.scan(self.scan), taping) if taping else (self._kernels, self.scan)
        )
        context = Context(packed, self._dtype, self._spare, *settings)
        rotary = self._decoder.rotary_emb.forward
        if isinstance(layout, CachedLayout) and layout.is_decoding:
            # Its wrappers would read the positions on the host, to rescale the frequencies of long rows.
            rotary = functools.partial(inspect.unwrap(type(self._decoder.rotary_emb).forward), self._decoder.rotary_emb)
        # The rotary module answers in the dtype of what it is given.
        forwards: Forwards = {
            self._decoder.rotary_emb: lambda x, *args, **kwargs: rotary(x.new_empty(0).float(), *args, **kwargs)
        }
        if self._scored_only:
            forwards[self._decoder.norm] = functools.partial(self._final_norm, context)
        for part in parts:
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

    def next_seed(self) -> int | None:
        """That of the next pass's dropout masks, or None if it has none."""
        if self.seed is not None or not (self._has_dropout and self._decoder.training):
            return self.seed
        # From PyTorch's generator, whose state a checkpoint holds. Each process needs masks of its own.
        return int(torch.randint(2**31, (processes.count(),))[processes.rank()])

    def logits(self, hidden: Tensor) -> Tensor:
        """Whole logits from the stock head, for drawing tokens."""
        logits, (scale, cap) = self._base.get_output_embeddings()(hidden), self._transform
        logits = logits if scale == 1 else logits.float() * scale
        return (logits.float() / cap).tanh_().mul_(cap) if cap else logits

    @functools.cached_property
    def _read_stored(self) -> set[Any]:
        """The blocks whose layers take turns in a buffer, and need not: a decoding step reads their stored weights."""
        shared = (pair for pair in self._sharing(self.cached) if len(pair[0]) > 1)
        able = (users for groups, users in shared if all(decoding.can_read_stored(p) for one in groups for p in one))
        return {user for users in able for some in users for user in some}

    def _make_buffers(self, device: torch.device) -> None:
        for groups, users in self._sharing(self.cached):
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

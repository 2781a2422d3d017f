"""Replays the decoder's passes over small micro-batches, whose kernels the host cannot launch as fast as they run."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fa2_recipes.batching.packing import ModelInput, Packed, Piece
from fa2_recipes.data.tokens import IGNORED
from fa2_recipes.fused.fused_model import FusedModel
from fa2_recipes.fused.tape import Tape, Taping

MOST_WORK = 4.5e11
"""With more tokens times weights in a layer, the host keeps ahead of an H100, and padding and recording only cost."""
# Each takes memory of the driver's. The oldest one makes room.
_MOST_RECORDINGS = 96


def padding_for(tokens: int) -> int:
    """A micro-batch is padded to a multiple of this. Products work on tiles of 128 tokens anyway."""
    return max(128, 1 << max(tokens.bit_length() - 5, 0))


def padded(tokens: int) -> int:
    return -(-tokens // padding_for(tokens)) * padding_for(tokens)


@dataclass
class _Inputs:
    """A `ModelInput` whose tensors stay in place."""

    input_ids: Tensor
    position_ids: Tensor
    scored: Tensor
    layout: Any = None
    pieces: Sequence[Piece] = ()


class _Recording:
    """The forward pass for one padded size, and its backward pass if gradients are on."""

    def __init__(self, pool: Any, tokens: int, device: torch.device) -> None:
        self.tokens = torch.zeros(3, 1, tokens, dtype=torch.long, device=device)
        """The ids, the positions and the labels."""
        self.seed = torch.zeros(1, dtype=torch.int32, device=device)
        self.forward, self.backward = Tape(pool), Tape(pool)
        self.hidden: Tensor
        """The result, and later its gradient."""
        self.grads: Tensor
        """Those of all weights, end to end."""

    def record(self, fused: FusedModel, decode: Callable[[ModelInput], Tensor], scored: int) -> None:
        ids, positions, labels = self.tokens
        taping = Taping(self.forward, padding_for(ids.size(1)), self.seed)
        with self.forward.recording():
            # The scored tokens, and then others to fill up with.
            inputs = _Inputs(ids, positions, (labels[0] == IGNORED).int().argsort(stable=True)[:scored])
            with fused.computing(inputs, taping):
                hidden = decode(inputs)
            self.hidden = self.forward.borrowed(hidden)
        if hidden.requires_grad:
            taping.tape = self.backward
            with self.backward.recording(), torch.autocast(ids.device.type, enabled=False):
                torch.autograd.grad(hidden, taping.anchor, hidden.detach(), allow_unused=True)
                grads = torch.cat([taping.grads.pop(weight).flatten() for weight in fused.adapter_weights()])
                self.grads = self.backward.borrowed(grads)


class Replayer:
    """Gives the hidden states of the scored tokens, as `decode` does inside `fused.computing`.

    All recordings share their memory, so a pass with gradients must have its backward pass before the next one.
    """

    def __init__(self, fused: FusedModel, decode: Callable[[ModelInput], Tensor], most_tokens: int) -> None:
        self._fused, self._decode, self.most_tokens = fused, decode, most_tokens
        self._weights = fused.adapter_weights()
        self._running = fused.running_modules()
        self._waiting = weakref.WeakSet[_Call]()
        self.release()

    def release(self) -> None:
        """Frees the recordings and their memory."""
        self._recordings: dict[Hashable, _Recording] = {}
        self._pool: Any = None
        self._places: dict[Hashable, int] = {}

    def takes(self, fused: FusedModel | None, packed: ModelInput) -> bool:
        """Whether this pass of `fused` can be replayed. A recipe's own hooks on the layers would not run then."""
        is_ours = fused is self._fused and isinstance(packed, Packed) and not (packed.pieces or self._waiting)
        is_hooked = any(module._forward_hooks or module._forward_pre_hooks for module in self._running)
        return is_ours and not is_hooked and padded(packed.input_ids.size(1)) <= self.most_tokens

    def prepare(self, packed: Packed) -> Callable[[], Tensor]:
        """Records the pass for this size, unless it is known. The result plays it."""
        fused, real = self._fused, packed.input_ids.size(1)
        tokens = padded(real)
        scored = next(count for count in (tokens // 4, tokens // 2, tokens) if count >= len(packed.scored))
        # A recording keeps addresses, and the reference pass of a continued adapter swaps the weights.
        places = (fused.buffers_mark(), *(weight.data_ptr() for weight in self._weights))
        key = tokens, scored, torch.is_grad_enabled(), fused.adapted, self._places.setdefault(places, len(self._places))
        recording = self._recordings.get(key)
        if is_new := recording is None:
            self._pool = self._pool or torch.cuda.graph_pool_handle()
            recording = _Recording(self._pool, tokens, packed.input_ids.device)
        assert recording is not None
        recording.tokens[:, :, :real] = torch.stack([packed.input_ids, packed.position_ids, packed.shift_labels])
        recording.tokens[:2, :, real:].zero_()
        recording.tokens[2, :, real:].fill_(IGNORED)
        if is_new:
            fused.load_frozen()
            recording.record(fused, self._decode, scored)
            if len(self._recordings) == _MOST_RECORDINGS:
                del self._recordings[next(iter(self._recordings))]
            self._recordings[key] = recording
        return lambda: self._play(_Call(recording, packed))

    def _play(self, call: "_Call") -> Tensor:
        if (seed := self._fused.next_seed()) is not None:
            call.recording.seed.fill_(seed)
        with torch.no_grad(), torch.autocast(call.recording.seed.device.type, enabled=False):
            call.play(call.recording.forward)
        if not torch.is_grad_enabled():
            return call.hidden()
        self._waiting.add(call)
        return _Function.apply(call, *self._weights)


@dataclass(eq=False)
class _Call:
    recording: _Recording
    packed: Packed

    def play(self, tape: Tape) -> None:
        tape.play(self.packed.layout, self.packed.input_ids.size(1))

    def hidden(self) -> Tensor:
        return self.recording.hidden[: len(self.packed.scored)].clone()


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *weights: Tensor) -> Tensor:
        ctx.call, ctx.weights = call, weights
        return call.hidden()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        call, ctx.call = ctx.call, None
        recording = call.recording
        recording.hidden[: len(grad)] = grad
        recording.hidden[len(grad) :].zero_()
        call.play(recording.backward)
        parts = recording.grads.clone().split([weight.numel() for weight in ctx.weights])
        return None, *(part.view(weight.shape) for part, weight in zip(parts, ctx.weights, strict=True))

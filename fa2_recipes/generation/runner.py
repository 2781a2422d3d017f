"""Does the work that the scheduler hands out: reads prompts into the cache, and runs or replays decoding steps."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fa2_recipes.batching.image_tokens import ImageTokens
from fa2_recipes.batching.packing import Packed
from fa2_recipes.batching.sequences import Row, TokenSequence
from fa2_recipes.execution.cache_shape import CacheShape
from fa2_recipes.execution.forward import Forward
from fa2_recipes.generation import reading
from fa2_recipes.generation.decoding_step import DecodingStep
from fa2_recipes.generation.recording import Recorder
from fa2_recipes.generation.requests import Sampling
from fa2_recipes.generation.sampler import barred_tokens, without
from fa2_recipes.generation.scheduler import Round
from fa2_recipes.generation.store import Store
from fa2_recipes.system import hardware

SIZES = (1, 8, 16, 32, 64, 128, 192, 256, 384, 512)
"""The numbers of requests for which a step is recorded. A batch is padded to the next."""


class Runner:
    """It needs a `Forward` on the fused path. Its graphs last as long as the weights stay where they are."""

    def __init__(self, forward: Forward, replays: bool) -> None:
        assert forward.fused is not None
        self._forward, self._fused = forward, forward.fused
        self.store = Store(CacheShape.of(forward.base, forward.fused, forward.dtype))
        self.replays = replays and hardware.device().type == "cuda"
        self.replayed = 0
        """How many steps were replayed so far."""
        self.graphs: dict[Any, tuple[DecodingStep, Callable[[], None]]] = {}
        self._places: Any = None
        self._barred = barred_tokens(forward.base)
        images = ImageTokens.of(forward.base.config)
        self._images = images if images and images.merge_size else None

    def refresh(self) -> None:
        """Before the first round on new weights."""
        assert self._forward.fused is not None
        self._fused, model = self._forward.fused, self._forward.base
        places = self._fused.buffers_mark(), [tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())]
        self._is_fresh = False
        if places != self._places:
            self.graphs, self._places = {}, places
            self._recorder = Recorder() if self.replays else None

    def read(self, work: Round, capacity: int) -> None:
        """Reads the round's prompts, in passes of up to `capacity` tokens."""
        self.store.clear_states([held.seat for held, start in work.reads if start == 0])
        for pieces in reading.passes(work.reads, capacity):
            self._hidden(tokens := reading.PromptPass(pieces, self.store))
            self._is_fresh |= tokens.adapted is True
        if not self._is_fresh:
            # A decoding step takes the trained weights as the last other pass wrote them to the buffers.
            self._hidden(Packed([Row([TokenSequence.of([0], [0])])], hardware.device()))
            self._is_fresh = True
        self.store.copy_states(work.copies)

    def decode(self, work: Round, users: np.ndarray, sampling: Sampling, steps: int) -> None:
        """Draws up to `steps` tokens for each running request. `users` counts the requests that hold each slot."""
        kinds, rows = {held.request.adapted for held in work.running}, len(work.running)
        rows = next(size for size in SIZES if size >= rows) if self.replays else rows
        key = rows, kinds.pop() if len(kinds) == 1 else None, sampling
        vocabulary = self._forward.base.get_output_embeddings().weight.size(0) if sampling.filters else 0
        step, replay = self.graphs.get(key) or (DecodingStep(*key, vocabulary, self.store, self._images), None)
        step.load(work.running, users)
        for _ in range(steps):
            if replay:
                replay()
                self.replayed += 1
            elif self.replays and self._recorder:
                replay = self._recorder.run_and_record(partial(self.step, step))
                self.graphs |= {key: (step, replay)} if replay else {}
                self.replays = replay is not None
            else:
                self.step(step)
        step.unload(work.running, steps)

    def step(self, step: DecodingStep) -> None:
        """What a graph records."""
        hidden = self._hidden(step)
        with self._autocast():
            logits = self._fused.logits(hidden)
        step.advance(without(logits, self._barred))

    def _hidden(self, tokens: Any) -> Tensor:
        forward = self._forward
        with self._autocast(), forward.computing(tokens):
            inputs = forward.inputs(tokens) | {"output_router_logits": False}
            return forward.base.get_decoder()(**inputs).last_hidden_state[0]

    def _autocast(self) -> torch.autocast:
        # A graph must make its own copies of the weights that train, as they change between its replays.
        dtype = self._forward.dtype
        return torch.autocast(hardware.device().type, dtype, enabled=dtype != torch.float32, cache_enabled=False)

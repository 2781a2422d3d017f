"""Generates with transformers' `generate` in padded batches, for the models that the engine's runner does not cover."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from fa2_recipes import parallel
from fa2_recipes.execution.forward import Forward
from fa2_recipes.generation.requests import Request, Sampling
from fa2_recipes.generation.sampler import barred_tokens, require_finite, sample, without
from fa2_recipes.inspection import architecture, internals
from fa2_recipes.precision.policy import without_input_copies
from fa2_recipes.system import hardware, processes

# cuDNN's attention compiles a kernel for each new length, which is at every step.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_MOST_ROWS = {"cuda": 1024, "cpu": 64}


def generate(
    forward: Forward, requests: Sequence[Request], sampling: Sampling, progress: Callable[[list[Request]], None]
) -> None:
    model: Any = forward.model
    strategy = parallel.named(forward.settings.strategy)
    room = min(processes.gather(forward.room())) if strategy.shards_weights else forward.room()
    waiting = sorted(requests, key=lambda one: (one.adapted, -one.left, -len(one.ids)))
    forward.expect_images([image for one in waiting for image in one.media])
    with ExitStack() as stack:
        for context in (forward.autocast(always=True), _without_own_settings(forward.base), sdpa_kernel(_KERNELS)):
            stack.enter_context(context)
        stack.enter_context(strategy.generating(model))
        stack.enter_context(without_input_copies(model) if forward.dtype != torch.float32 else nullcontext())
        while waiting:
            count = min(max(room // _row_bytes(forward, waiting[0]), 1), _MOST_ROWS[hardware.device().type])
            # A prompt near the model's last position has a lower limit, and must not be padded past that position.
            batch = list(next(itertools.groupby(waiting[:count], lambda one: (one.left, one.adapted)))[1])
            del waiting[: len(batch)]
            try:
                with nullcontext() if batch[0].adapted else model.disable_adapter():
                    _generate(forward, batch, sampling, progress, strategy.shards_weights)
            except torch.OutOfMemoryError:
                # Shards are gathered by collective calls, from which one process cannot back out alone.
                if len(batch) == 1 or strategy.shards_weights:
                    raise
                room = len(batch) // 2 * _row_bytes(forward, batch[0])
                waiting[:0] = [one for one in batch if not one.has_ended]


def _generate(
    forward: Forward, batch: list[Request], sampling: Sampling, progress: Callable[[list[Request]], None], sharded: bool
) -> None:
    """The prompts are padded on the left."""
    model: Any = forward.model
    pad, width = forward.base.config.get_text_config().pad_token_id or 0, max(len(one.ids) for one in batch)
    ids = torch.tensor([[pad] * (width - len(one.ids)) + one.ids for one in batch], device=hardware.device())
    mask = torch.tensor([[0] * (width - len(one.ids)) + [1] * len(one.ids) for one in batch], device=ids.device)
    ends = {"max_new_tokens": batch[0].left, "eos_token_id": list(sampling.stops) or None, "pad_token_id": pad}
    with forward.images.padded(batch, ids) as inputs:
        model.generate(
            **inputs,
            attention_mask=mask,
            generation_config=GenerationConfig(**ends, use_cache=True, do_sample=False),
            logits_processor=LogitsProcessorList([_Draw(batch, sampling, progress, barred_tokens(forward.base))]),
            synced_gpus=sharded,
        )


class _Draw(LogitsProcessor):
    """Draws each request's token as the engine does, and leaves that token as the only possible one."""

    def __init__(
        self, batch: list[Request], sampling: Sampling, progress: Callable[[list[Request]], None], barred: Tensor
    ) -> None:
        self._batch, self._sampling, self._progress, self._barred = batch, sampling, progress, barred

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        uniform, seen = torch.from_numpy(np.concatenate([one.uniform(1) for one in self._batch])), None
        if self._sampling.repetition_penalty != 1:
            seen = torch.zeros_like(scores, dtype=torch.bool)
            for row, one in zip(seen, self._batch, strict=True):
                row[one.ids] = True
        chosen, log_probs = sample(without(scores, self._barred), uniform.to(scores.device), seen, self._sampling)
        drawn = zip(self._batch, chosen.tolist(), log_probs.tolist(), strict=True)
        advanced = [(one, token, value) for one, token, value in drawn if not one.has_ended]
        require_finite(np.array([value for _, _, value in advanced]))
        for one, token, value in advanced:
            one.add([token], [value], self._sampling.stops)
        self._progress([one for one, _, _ in advanced])
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen[:, None], 0.0)


def _row_bytes(forward: Forward, request: Request) -> int:
    """An estimate of the peak memory for each row of a batch. Keys count as fp32, as after trained embeddings."""
    config, prompt = forward.base.config.get_text_config(), len(request.ids)
    heads = architecture.largest(config, "num_attention_heads") or 1
    key_heads = architecture.largest(config, "num_key_value_heads") or heads
    cache = 8 * config.num_hidden_layers * key_heads * architecture.head_size(config)
    scores = prompt * (10 * heads if internals.attention_of(config) == "eager" else 5)
    return (prompt + request.left) * cache + prompt * (forward.bytes_per_token + scores) + 24 * config.vocab_size


@contextmanager
def _without_own_settings(base: Any) -> Iterator[None]:
    """A model's generation config fills in whatever is left unset, such as a penalty that makes greedy not greedy."""
    own, base.generation_config = base.generation_config, GenerationConfig()
    try:
        yield
    finally:
        base.generation_config = own

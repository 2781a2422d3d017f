"""Generates answers in batches. They stop where training ended a turn."""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import (
    DynamicCache,
    DynamicLayer,
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    TextStreamer,
)

from fa2_recipes import architecture, console, data, hardware, processes
from fa2_recipes.inference import batches, replay
from fa2_recipes.inference.sampling import Sampler
from fa2_recipes.precision.policy import without_input_copies

_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Answer:
    text: str
    ids: list[int]
    """Without the stop token."""
    ended: bool
    """Whether the model wrote a stop token, and was not cut off."""
    stop: int | None = None
    """That token."""

    @classmethod
    def of(cls, tokenizer: Any, ids: list[int], stops: list[int]) -> "Answer":
        """The answer that `ids` spell, up to the first of the `stops`."""
        end = next((at for at, token in enumerate(ids) if token in stops), len(ids))
        text = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        return cls(text, ids[:end], end < len(ids), *ids[end : end + 1])


def stop_ids(model: Any, tokenizer: Any) -> list[int]:
    """The template's end of turn, then the model's own ends."""
    own = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    own = own if isinstance(own, list) else [] if own is None else [own]
    return list(dict.fromkeys([*data.stop_token_ids(tokenizer), *own]))


def positions(model: Any) -> int:
    """The most tokens that a prompt and its answer may have together."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


@contextmanager
def predicting(model: Any, dtype: torch.dtype | None) -> Iterator[None]:
    """No gradients, and autocast if `dtype` is half precision."""
    half = dtype in (torch.bfloat16, torch.float16)
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(hardware.device().type, dtype if half else None, enabled=half))
        if half:
            stack.enter_context(without_input_copies(model))
        yield


def generate(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    temperature: float = 0.0,
    stream: Callable[[str], None] | None = None,
    *,
    progress: Callable[[float], None] = lambda _: None,
    sharded: bool = False,
    sampler: Sampler | None = None,
    replayed: bool = False,
) -> list[Answer]:
    """One answer to each of any number of prompts. A batch that runs out of memory is done again at half the size.

    Args:
        model: A causal language model, inside `predicting`.
        tokenizer: Has the chat template, whose end of turn ends an answer.
        prompts: Token ids. One that leaves the model no position gets an empty answer.
        max_new_tokens: The most tokens in an answer.
        temperature: 0 is greedy.
        stream: Gets the text of a single answer as it grows.
        progress: Is called at each decoding step with the number of answers that are left, as `progress_bar` wants.
        sharded: The weights are spread over the processes. All of them must then call with the same prompts.
        sampler: Chooses the tokens, in place of `temperature`.
        replayed: Replay the decoding steps as a CUDA graph where that is possible. Not for sharded weights.
    """
    stops = stop_ids(model, tokenizer)
    sizes = [(len(prompt), min(max_new_tokens, positions(model) - len(prompt))) for prompt in prompts]
    waiting = sorted((at for at, (_, limit) in enumerate(sizes) if limit > 0), key=lambda at: -sizes[at][0])
    room = min(processes.gather(batches.free_memory())) if sharded else batches.free_memory()
    room -= 0 if sharded else batches.copy_bytes(model)
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
    answers = [Answer("", [], ended=False)] * len(prompts)
    # cuDNN's attention compiles a kernel for each new length, which is at every step.
    with _without_own_settings(model), sdpa_kernel(_KERNELS):
        while waiting:
            batch = waiting[: batches.next_size(model, [sizes[at] for at in waiting], room)]
            limit = sizes[batch[0]][1]
            settings = GenerationConfig(
                max_new_tokens=limit,
                eos_token_id=stops,
                pad_token_id=tokenizer.pad_token_id,
                use_cache=True,
                **sampling,
            )
            processors = [_Counter(progress, len(waiting), len(batch) / limit)]
            processors += [sampler.for_batch(batch, limit)] if sampler else []
            try:
                written = _continued(
                    model,
                    [prompts[at] for at in batch],
                    settings,
                    replayed and replay.suits(limit),
                    logits_processor=LogitsProcessorList(processors),
                    streamer=stream and _Streamer(tokenizer, stops, stream),
                    synced_gpus=sharded,
                )
            except torch.OutOfMemoryError:
                # Shards are gathered by collective calls, from which one process cannot back out alone.
                if len(batch) == 1 or sharded:
                    raise
                written = None
            if written is None:
                # Outside the handler, whose traceback holds the batch's tensors.
                gc.collect()
                torch.cuda.empty_cache()
                room = len(batch) // 2 * batches.row_bytes(model, *sizes[batch[0]])
                console.say("memory", f"ran out with {len(batch):,} answers at once; trying {len(batch) // 2:,}")
                continue
            for at, new in zip(batch, written, strict=True):
                answers[at] = Answer.of(tokenizer, new, stops)
            del waiting[: len(batch)]
    return answers


def _continued(
    model: Any, prompts: list[list[int]], settings: GenerationConfig, replayed: bool, **options: Any
) -> list[list[int]]:
    """The new tokens of one batch."""
    inputs = _padded(prompts, settings.pad_token_id)
    if (cache := _shared_cache(model, prompts, settings.pad_token_id)) is not None:
        inputs["cache"] = cache
    with replay.decoding(model, settings.max_new_tokens) if replayed else nullcontext():
        output = model.generate(**inputs, generation_config=settings, **options)
    return output[:, inputs["input_ids"].size(1) :].tolist()


def _padded(prompts: Sequence[Sequence[int]], pad: int) -> dict[str, Any]:
    """On the left."""
    width = max(map(len, prompts))
    ids = [[pad] * (width - len(prompt)) + list(prompt) for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    device = hardware.device()
    return {"input_ids": torch.tensor(ids, device=device), "attention_mask": torch.tensor(mask, device=device)}


def _shared_cache(model: Any, prompts: list[list[int]], pad: int) -> DynamicCache | None:
    """If prompts repeat, as in GRPO: the cache of all but their last token, for which each is read only once."""
    starts = [tuple(prompt[:-1]) for prompt in prompts]
    places = {start: place for place, start in enumerate(dict.fromkeys(starts))}
    if 2 * len(places) > len(prompts) or not all(places):
        return None
    settings = GenerationConfig(max_new_tokens=1, pad_token_id=pad, use_cache=True, return_dict_in_generate=True)
    cache = model.generate(**_padded(list(places), pad), generation_config=settings, synced_gpus=False).cache
    # A model with a cache class of its own may keep more in it than `reorder_cache` copies.
    if type(cache) is not DynamicCache or not any(isinstance(layer, DynamicLayer) for layer in cache.layers):
        return None
    copies = torch.tensor([places[start] for start in starts], device=hardware.device())
    cache.reorder_cache(copies)
    # Qwen's multimodal wrappers keep an offset of the positions for each row, outside the cache.
    if torch.is_tensor(getattr(body := architecture.base_of(model).base_model, "rope_deltas", None)):
        body.rope_deltas = body.rope_deltas[copies]
    return cache


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[float], None]]:
    """Shows a bar on a terminal. Yields a function that takes the number of answers that are left."""
    terminal = console.terminal()
    if not terminal.is_terminal:
        yield lambda _: None
        return
    columns = (TextColumn("{task.description}"), BarColumn(20), TaskProgressColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=terminal, transient=True, refresh_per_second=2)
    task = bar.add_task(f"{label}: {total:,} answers", total=total)
    with console.drawing(bar):
        yield lambda left: bar.update(task, completed=total - left)


class _Counter(LogitsProcessor):
    """Reports progress at each decoding step. A streamer could too, but would make the host wait for the GPU."""

    def __init__(self, show: Callable[[float], None], left: float, per_step: float) -> None:
        self._show, self._left, self._per_step = show, left, per_step

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self._left -= self._per_step
        self._show(self._left)
        return scores


@contextmanager
def _without_own_settings(model: Any) -> Iterator[None]:
    """A model's generation config fills in whatever is left unset, such as a penalty that makes greedy not greedy."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    own, inner.generation_config = inner.generation_config, GenerationConfig()
    try:
        yield
    finally:
        inner.generation_config = own


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, stops: list[int], stream: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, clean_up_tokenization_spaces=False)
        self._stops, self._stream = stops, stream

    def put(self, value: torch.Tensor) -> None:
        if self.next_tokens_are_prompt or int(value) not in self._stops:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._stream(text)

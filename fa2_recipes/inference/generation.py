"""Generates answers that stop where training ended a turn."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig, TextStreamer

from fa2_recipes import data, hardware


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int
    ended: bool
    """Whether the model wrote a stop token, and was not cut off."""


def stop_ids(model: Any, tokenizer: Any) -> list[int]:
    """The template's end of turn, then the model's own ends."""
    own = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    own = own if isinstance(own, list) else [] if own is None else [own]
    return list(dict.fromkeys([*data.stop_token_ids(tokenizer), *own]))


def positions(model: Any) -> int:
    """The most tokens that a prompt and its answer may have together."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


def generate(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    temperature: float = 0.0,
    stream: Callable[[str], None] | None = None,
) -> list[Answer]:
    """One answer to each prompt. `stream` gets the text of a single answer as it grows."""
    stops, width = stop_ids(model, tokenizer), max(map(len, prompts))
    ids = [[tokenizer.pad_token_id] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    settings = GenerationConfig(
        max_new_tokens=min(max_new_tokens, positions(model) - width),
        eos_token_id=stops,
        pad_token_id=tokenizer.pad_token_id,
        use_cache=True,
        **({"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}),
    )
    with _without_own_settings(model):
        output = model.generate(
            input_ids=torch.tensor(ids, device=hardware.device()),
            attention_mask=torch.tensor(mask, device=hardware.device()),
            generation_config=settings,
            streamer=stream and _Streamer(tokenizer, stops, stream),
        )
    answers = []
    for new in output[:, width:].tolist():
        end = next((at for at, token in enumerate(new) if token in stops), len(new))
        answers.append(Answer(tokenizer.decode(new[:end], clean_up_tokenization_spaces=False), end, end < len(new)))
    return answers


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

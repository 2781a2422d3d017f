"""Turns prompts into answers as text, with the engine. An answer stops where training ended a turn."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers import TextStreamer

from fa2_recipes import data
from fa2_recipes.batching.sequences import TokenSequence
from fa2_recipes.generation.engine import Engine
from fa2_recipes.generation.requests import Request, Sampling


@dataclass(frozen=True)
class Answer:
    text: str
    ids: list[int]
    """Without the stop token."""
    ended: bool
    """Whether the model wrote a stop token, and was not cut off."""
    stop: int | None = None
    """That token."""
    log_probs: list[float] = field(default_factory=list, compare=False)
    """Those of `drawn`, as the sampler computed them."""

    @classmethod
    def of(cls, tokenizer: Any, ids: list[int], stops: Sequence[int], log_probs: Sequence[float] = ()) -> "Answer":
        """The answer that `ids` spell, up to the first of the `stops`."""
        end = next((at for at, token in enumerate(ids) if token in stops), len(ids))
        text = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        return cls(text, ids[:end], end < len(ids), ids[end] if end < len(ids) else None, list(log_probs))

    @property
    def drawn(self) -> list[int]:
        """With the stop token, if the model wrote one."""
        return self.ids if self.stop is None else [*self.ids, self.stop]


def stop_ids(model: Any, tokenizer: Any) -> list[int]:
    """The template's end of turn, then the model's own ends."""
    own = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    own = own if isinstance(own, list) else [] if own is None else [own]
    return list(dict.fromkeys([*data.stop_token_ids(tokenizer), *own]))


def positions(model: Any) -> int:
    """The most tokens that a prompt and its answer may have together."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


def generate(
    engine: Engine,
    tokenizer: Any,
    prompts: Sequence[TokenSequence],
    max_new_tokens: int,
    sampling: Sampling | None = None,
    *,
    seeds: Sequence[Sequence[int]] = (),
    adapted: Sequence[bool] = (),
    progress: Callable[[float], None] = lambda _: None,
    stream: Callable[[str], None] | None = None,
    finished: Callable[[int, Answer], None] | None = None,
) -> list[Answer]:
    """One answer to each of any number of prompts.

    Args:
        engine: Holds the model.
        tokenizer: Has the chat template, whose end of turn ends an answer.
        prompts: Their ids and media. One that leaves the model no position gets an empty answer.
        max_new_tokens: The most tokens in an answer.
        sampling: The temperature and the filters. Default: greedy.
        seeds: One for each prompt. Default: from PyTorch's random numbers.
        adapted: For each prompt, whether the adapter counts. Default: it does for all.
        progress: Is called after every few tokens with the number of answers that are left. It may raise.
        stream: Gets the text of a single answer as it grows.
        finished: Gets the place of a prompt and its answer as soon as that has ended, before `progress` is called.
    """
    model = engine.forward.base
    sampling = replace(sampling or Sampling(), stops=tuple(stop_ids(model, tokenizer)))
    seed = int(torch.randint(2**62, ())) if sampling.temperature and not seeds else 0
    requests = [
        Request.of(one, min(max_new_tokens, positions(model) - len(one.ids)), seeds[at] if seeds else (seed, at))
        for at, one in enumerate(prompts)
    ]
    for one, counts in zip(requests, adapted, strict=False):
        one.adapted = counts
    shares = {one: float(not one.has_ended) for one in requests}
    streamer, left, shown = stream and Streamer(tokenizer, stream), sum(shares.values()), 0

    places = {one: (at, one.left) for at, one in enumerate(requests)}
    answers: dict[Request, Answer] = {}

    def answer_of(one: Request) -> Answer:
        if one not in answers:
            answers[one] = Answer.of(tokenizer, one.drawn, sampling.stops, one.log_probs)
        return answers[one]

    def follow(advanced: list[Request]) -> None:
        nonlocal left, shown
        for one in advanced:
            share = 0.0 if one.has_ended else one.left / max_new_tokens
            left, shares[one] = left + share - shares[one], share
            at, limit = places[one]
            # Not `has_ended`: the engine may write a long answer in two parts.
            if finished and (one.stopped or len(one.drawn) == limit):
                finished(at, answer_of(one))
            if streamer:
                streamer.put(torch.tensor(one.drawn[shown : len(one.drawn) - one.stopped], dtype=torch.long))
                shown = len(one.drawn)
        progress(max(left, 0.0))

    engine.generate(requests, sampling, follow)
    if streamer:
        streamer.end()
    return [answer_of(one) for one in requests]


class Streamer(TextStreamer):
    """Gives `stream` the text of the tokens that it is given, word by word."""

    def __init__(self, tokenizer: Any, stream: Callable[[str], None]) -> None:
        super().__init__(tokenizer, clean_up_tokenization_spaces=False)
        self._stream = stream

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._stream(text)

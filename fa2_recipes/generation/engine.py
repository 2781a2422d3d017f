"""Generates with a `Forward`'s model: the same weights, the same fp32 adapter and the same arithmetic."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

import numpy as np
import torch

from fa2_recipes import parallel
from fa2_recipes.batching.image_tokens import placeholders
from fa2_recipes.batching.sequences import Row, TokenSequence
from fa2_recipes.errors import first_line
from fa2_recipes.execution.forward import Forward
from fa2_recipes.generation import fallback
from fa2_recipes.generation.requests import Request, Sampling
from fa2_recipes.terminal import console

if TYPE_CHECKING:
    from fa2_recipes.generation.runner import Runner
    from fa2_recipes.generation.session import Session

Progress = Callable[[list[Request]], None]
"""Gets the requests that have just got tokens. It may raise, which ends the generation."""

# By the bytes of a value: how far the self-check's log-probabilities may lie from the forward pass's, on average.
_TOLERANCE = {4: 0.02, 2: 1.0}
_PROBE_TOKENS = 24
_SHARES = (1.0, 0.5, 0.25, 0.125)


class Engine:
    """Keep one for as long as the model lives: it holds the recorded decoding steps, and no cache between calls.

    A model off the fused path, and sharded weights, take transformers' `generate` instead. One line says why.

    Example:
        requests = [Request(prompt_ids, left=64, seed=(0, at)) for at in range(8)]
        Engine(forward).generate(requests, Sampling(stops=(2,), temperature=1.0))
        print(requests[0].drawn, requests[0].log_probs)
    """

    def __init__(self, forward: Forward, replays: bool = True) -> None:
        """`replays` records the decoding steps as CUDA graphs. The weights must then stay where they are."""
        self.forward, self._replays = forward, replays
        self.runner: Runner | None = None
        self.obstacle: str | None = None
        """Why the fallback is taken. It is known after the first call."""

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], sampling: Sampling, progress: Progress = lambda _: None) -> None:
        """Writes each request's answer. With sharded weights, all processes must call with the same requests."""
        requests = [one for one in requests if not one.has_ended]
        if not requests:
            return
        self._settle(requests)
        # Past its threshold a model rescales its rotary embedding for the whole batch, so there a request goes alone.
        threshold = self.forward.threshold or sys.maxsize
        beyond = {one: min(len(one.ids) + one.left - threshold, one.left) for one in requests}
        for one, count in beyond.items():
            one.left -= max(count, 0)
        self._together([one for one in requests if not one.has_ended], sampling, progress)
        for one in (one for one, count in beyond.items() if count > 0 and not one.stopped):
            _say_once(f"past {threshold:,} tokens an answer goes on alone, as this model rescales its rotary embedding")
            one.left = beyond[one]
            fallback.generate(self.forward, [one], sampling, progress)

    def _together(self, requests: list[Request], sampling: Sampling, progress: Progress) -> None:
        fused = self.forward.fused
        if self.obstacle or fused is None:
            fallback.generate(self.forward, requests, sampling, progress)
            return
        # The first decoding step reads the prompt's last token, and it takes no features of an image.
        reserved = placeholders(self.forward.base.config)
        if ending_in_an_image := [one for one in requests if one.media and one.ids[-1] in reserved]:
            fallback.generate(self.forward, ending_in_an_image, sampling, progress)
            requests = [one for one in requests if not one.has_ended]
        if all(one.adapted for one in requests) or fused.holds_adapter():
            self._run(requests, sampling, progress)
        else:
            # Only the blocks' LoRA can be left out for single requests.
            self._run([one for one in requests if one.adapted], sampling, progress)
            self._run([one for one in requests if not one.adapted], sampling, progress)

    @contextmanager
    def session(self, sampling: Sampling, expected: Sequence[Request], share: float = 1.0) -> Iterator["Session"]:
        """For requests that come, pause and go on while others run. The cache is sized for the `expected` ones."""
        from fa2_recipes.generation.session import Session

        with torch.no_grad():
            self._settle(expected)
            assert self.runner is not None, self.obstacle
            try:
                self.runner.refresh()
                with self.forward.running():
                    yield Session(self.forward, self.runner, sampling, expected, share)
            finally:
                self.runner.store.free()

    @property
    def shards_weights(self) -> bool:
        return parallel.named(self.forward.settings.strategy).shards_weights

    @torch.no_grad()
    def can_pause(self, expected: Sequence[Request]) -> bool:
        """Whether `drive` takes such requests. If not, each part of an answer needs a call of `generate`."""
        self._settle(expected)
        threshold, reserved = self.forward.threshold or sys.maxsize, placeholders(self.forward.base.config)
        fits = all(len(one.ids) + one.left <= threshold and one.ids[-1] not in reserved for one in expected)
        return fits and not self.obstacle and self.forward.fused is not None

    def drive(self, sampling: Sampling, expected: Sequence[Request], work: Callable[["Session"], None]) -> None:
        """Calls `work` with a session. Whenever the memory runs out, it does so again with half the rows and room."""
        assert self.forward.fused is not None
        is_switched = not any(one.adapted for one in expected) and not self.forward.fused.holds_adapter()
        for share in _SHARES:
            try:
                with (
                    self.forward.without_adapter() if is_switched else nullcontext(),
                    self.session(sampling, expected, share) as session,
                ):
                    return work(session)
            except torch.OutOfMemoryError:
                if share == _SHARES[-1]:
                    raise
            console.say("memory", "ran out while generating; going on in smaller batches")

    def _run(self, requests: list[Request], sampling: Sampling, progress: Progress) -> None:
        def work(session: "Session") -> None:
            for one in requests:
                session.add(one)
            while advanced := session.advance():
                progress(advanced)

        if requests:
            self.drive(sampling, requests, work)

    def _settle(self, requests: Sequence[Request]) -> None:
        """Chooses between the runner and the fallback, once. The first image may still take the fused path away."""
        if any(one.media for one in requests):
            self.forward.allow_images()
        if self.obstacle or (self.runner and self.forward.fused):
            return
        reserved = placeholders(self.forward.base.config)
        text = [token for token in requests[0].ids if token not in reserved] or [0]
        prompt = np.resize(text[-_PROBE_TOKENS:], min(_PROBE_TOKENS, (self.forward.threshold or 2**30) // 2)).tolist()
        self.forward.check([Row([TokenSequence.of(prompt)])])
        self.obstacle = self._obstacle() or self._fault(prompt)
        if self.obstacle:
            self.runner = None
            console.say("generation", f"by transformers' generate, which is slower: {self.obstacle}")

    def _obstacle(self) -> str | None:
        forward = self.forward
        if self.shards_weights:
            return f"--strategy {forward.settings.strategy} shards the weights"
        if forward.fused is None:
            return forward.route.reason
        mixers = len(forward.fused.attention_blocks()) + len({module.layer_idx for module in forward.delta.modules})
        return None if mixers == len(forward.fused.layers) else forward.route.reason

    def _fault(self, prompt: list[int]) -> str | None:
        """Makes the runner, and compares a few of its tokens with the forward pass."""
        from fa2_recipes.generation.runner import Runner
        from fa2_recipes.ops.dispatch import KERNEL_ERRORS

        self.runner = runner = Runner(self.forward, self._replays)
        requests, replays = (
            [Request(ids, 3, (at,)) for at, ids in enumerate((prompt, prompt, prompt[::-1]))],
            runner.replays,
        )
        try:
            runner.refresh()
            runner.replays = False
            self._run(requests, Sampling(temperature=self.forward.settings.temperature), lambda _: None)
        except torch.OutOfMemoryError:
            self.runner = None
            raise
        except KERNEL_ERRORS as error:
            return f"the engine's kernels fail here ({first_line(error)})"
        runner.replays = replays
        rows = [Row([TokenSequence.of(one.ids[: len(prompt)], one.drawn)]) for one in requests]
        wanted = torch.cat([values for (values,) in self.forward.log_probs(rows)]).cpu()
        gap = float((wanted - torch.tensor([value for one in requests for value in one.log_probs])).abs().mean())
        is_right = gap <= _TOLERANCE[self.forward.dtype.itemsize]
        return None if is_right else f"the engine failed its self-check, as its log-probabilities are off by {gap:.2g}"


@functools.cache
def _say_once(text: str) -> None:
    console.say("generation", text)

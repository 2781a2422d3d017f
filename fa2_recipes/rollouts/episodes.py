"""One episode: the model's turns, and what tools or an environment answer between them, as one sequence of tokens."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from fa2_recipes.batching.sequences import TokenSequence
from fa2_recipes.data import Question
from fa2_recipes.data.rows import Message
from fa2_recipes.generation.answering import Answer
from fa2_recipes.generation.requests import Request
from fa2_recipes.rollouts.hosting import Act, Response, ToolCall
from fa2_recipes.rollouts.toolbox import Offer

NO_ROOM, TURNS = "out of tokens", "out of turns"
"""The endings of an episode that would have gone on."""
_keys = itertools.count()


@dataclass(frozen=True, kw_only=True)
class Episode(Answer):
    """A finished episode. `text` is the model's last turn. `ids`, `drawn` and `log_probs` cover all of its turns."""

    sequence: TokenSequence
    """All tokens. The model's own are scored, and have their log-probabilities under `sampled`."""
    prompt: list[Message]
    """With what `reset` has added."""
    observation: str
    """That text."""
    messages: list[Message]
    """What follows the prompt, as TRL passes it to a reward."""
    transcript: list[dict[str, Any]]
    """For people: each message's `role` and `text`, and where they apply its `name`, `failed` and `reward`."""
    limit: str
    """`NO_ROOM`, `TURNS`, or "" if it came to its own end."""
    awaits_result: bool
    """Whether that limit came when the model had called a tool, so that it never gave its answer."""
    environment: str
    """The name of its class, or ""."""
    key: int
    """Finds the environment while that is open."""
    reward: float | None
    """The sum of what the environment gave."""

    def record(self) -> dict[str, Any]:
        """What a run's files keep of it."""
        return {"observation": self.observation, "turns": self.transcript, "limit": self.limit}

    @property
    def turns(self) -> int:
        return sum(one["role"] == "assistant" for one in self.transcript)

    @property
    def calls(self) -> int:
        return sum(one["role"] == "tool" for one in self.transcript)

    @property
    def failed_calls(self) -> int:
        return sum(one.get("failed", False) for one in self.transcript)


@dataclass(frozen=True)
class Allowance:
    """What one episode may use."""

    tokens: int
    """After the prompt, with those that the model did not write."""
    turn_tokens: int | None = None
    turns: int | None = None
    rounds_of_calls: int | None = None
    """TRL's `max_tool_calling_iterations`."""


@dataclass(eq=False)
class Ongoing:
    """An episode under way. `begin`, then `end_turn`, `answers` and `go_on` for each turn, then `finished`."""

    question: Question
    offer: Offer
    key: int
    observation: str = ""
    begun: str = ""
    """What the template has written of the model's next turn."""

    @staticmethod
    def new_key() -> int:
        return next(_keys)

    def begin(self, prompt: TokenSequence, allowance: Allowance, seed: Any, adapted: bool) -> None:
        self.prompt, self._allowance = prompt, allowance
        self.request = Request(prompt.ids.tolist(), 0, seed, adapted, pauses=True, media=prompt.media)
        self.request.left = self._turn_room(0)
        self.messages: list[Message] = []
        self.transcript: list[dict[str, Any]] = []
        self.rewards: list[float | None] = []
        self._spans: list[range] = []
        self._start, self._rounds, self._limit = len(prompt.ids), 0, ""
        self._waiting: list[Message] = []

    @property
    def turn(self) -> list[int]:
        """The tokens of the model's latest turn."""
        return self.request.ids[self._start :]

    @property
    def stop(self) -> int | None:
        """The token with which the model ended that turn. None if it was cut off."""
        return self.request.ids[-1] if self.request.stopped else None

    @property
    def room(self) -> int:
        return self._allowance.tokens - (len(self.request.ids) - len(self.prompt.ids))

    def end_turn(self, text: str, reply: str, message: Message, calls: list[ToolCall]) -> Act:
        """Notes the turn that the model has ended, and returns the order that answers it."""
        self._spans.append(range(self._start, len(self.request.ids)))
        self.messages.append(message)
        self.transcript.append({"role": "assistant", "text": text})
        if calls and self._rounds == self._allowance.rounds_of_calls:
            self._limit = TURNS
        self._has_called = bool(calls)
        self._calls, self._rounds = [] if self._limit else calls, self._rounds + bool(calls)
        return Act(self.key, self._calls, None if calls else reply)

    def answers(self, response: Response) -> list[Message]:
        """The messages with which the episode goes on. None are left if it is over."""
        self.rewards.append(response.reward)
        self.transcript[-1] |= {} if response.reward is None else {"reward": response.reward}
        self._waiting = []
        for call, result in zip(self._calls, response.results, strict=True):
            self._waiting.append({"role": "tool", "name": call.name, "content": result.text})
            self.transcript.append({"role": "tool", "name": call.name, "text": result.text, "failed": result.failed})
        if response.text is not None:
            self._waiting.append({"role": "user", "content": response.text})
            self.transcript.append({"role": "user", "text": response.text})
        if self._waiting and not response.is_done and len(self._spans) == self._allowance.turns:
            self._limit = TURNS
        return [] if response.is_done or self._limit else self._waiting

    def go_on(self, count: int) -> int:
        """How many tokens the next turn may have, after the answers' `count`. With 0 those are left out."""
        if count >= self.room:
            self._limit = NO_ROOM
            return 0
        self.messages += self._waiting
        self._start = len(self.request.ids) + count
        return self._turn_room(count)

    def finished(self) -> Episode:
        request, mask = self.request, np.zeros(len(self.request.ids), bool)
        for span in self._spans:
            mask[span.start : span.stop] = True
        sampled = np.zeros(len(mask), np.float32)
        sampled[mask] = request.log_probs
        *earlier, last = self.question.messages
        known = [reward for reward in self.rewards if reward is not None]
        limit = self._limit or NO_ROOM * (not request.stopped and not self.room)
        return Episode(
            next(one["text"] for one in reversed(self.transcript) if one["role"] == "assistant"),
            request.drawn[: len(request.drawn) - request.stopped],
            request.stopped,
            self.stop,
            request.log_probs,
            sequence=dataclasses.replace(
                self.prompt, ids=np.array(request.ids), mask=mask, values={"sampled": sampled}
            ),
            prompt=[*earlier, last | {"content": last["content"] + self.observation}],
            observation=self.observation,
            messages=self.messages,
            transcript=self.transcript,
            limit=limit,
            awaits_result=bool(limit) and self._has_called,
            environment=self.offer.environment,
            key=self.key,
            reward=sum(known) if known else None,
        )

    def _turn_room(self, coming: int) -> int:
        return min(self.room - coming, self._allowance.turn_tokens or self.room)

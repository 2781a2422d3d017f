"""One model's side of a chat in which it has tools or an environment."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from fa2_recipes.data import Question
from fa2_recipes.evaluation.conversation import Conversation, show
from fa2_recipes.generation.answering import Streamer
from fa2_recipes.generation.requests import Sampling
from fa2_recipes.reporting import transcripts
from fa2_recipes.rollouts.episodes import Episode, Ongoing
from fa2_recipes.rollouts.playing import Player, Rules
from fa2_recipes.rollouts.stages import Stage
from fa2_recipes.terminal import console
from fa2_recipes.trained.variants import Variants


class PlayedConversation(Conversation):
    """Each message begins an episode. The environment is set up from `row` at the first, and is kept."""

    def __init__(
        self, variants: Variants, name: str, system: str | None, player: Player, stage: Stage, row: dict[str, Any]
    ) -> None:
        super().__init__(variants, name, system)
        self._player, self._stage, self._row = player, stage, row
        self._opened: Ongoing | None = None

    def reply(self, text: str, max_new_tokens: int, temperature: float, images: Sequence[str] = ()) -> None:
        """Prints the model's turns on standard output, and what answers them on standard error."""
        if self._opened is None:
            messages = [*self._system, {"role": "user", "content": text}]
            asked = Question("the chat (--row)", messages, None, {}, self._row, [], [])
            (self._opened,) = self._player.open(self._stage, [asked])
            if self._opened.observation:
                console.say("reset", self._opened.observation, "dim")
            text += self._opened.observation
        question = {"role": "user", "content": text, "images": list(images)}
        prompt = self._prompt(question, max_new_tokens, self._opened.offer.schemas or None)
        self._streamer, self._tokens, self._messages = Streamer(self._player.tokenizer, show), 0, 0
        with self._variants.engine(self.name) as (engine, adapted):
            rules = Rules(max_new_tokens, Sampling(temperature=temperature), adapted, follow=self._follow)
            ongoing, seed = dataclasses.replace(self._opened), [int(torch.randint(2**62, ()))]
            (episode,) = self._player.play(self._stage, engine, [ongoing], rules, [seed], [prompt])
        if episode.limit:
            console.say("cut off", f"{episode.limit}; --max_new_tokens and --max_turns set the limits", "dim")
        if episode.reward is not None:
            console.say("reward", f"{episode.reward:.4g}", "dim")
        if history := _history(episode):
            self.turns += [question, *history]

    def _follow(self, episode: Ongoing) -> None:
        request = episode.request
        if len(request.drawn) > self._tokens:
            new = request.drawn[self._tokens : len(request.drawn) - request.stopped]
            self._streamer.put(torch.tensor(new, dtype=torch.long))
            if request.has_ended:
                self._streamer.end()
                print(flush=True)
        for turn in (transcripts.Turn(**one) for one in episode.transcript[self._messages :]):
            if turn.role != "assistant":
                console.say(turn.speaker, turn.text, "dim")
        self._tokens, self._messages = len(request.drawn), len(episode.transcript)


def _history(episode: Episode) -> list[dict[str, Any]]:
    """Templates have no place for an empty turn, a result without a call, or a call without a result."""
    kept: list[dict[str, Any]] = []
    for message in episode.messages:
        if message["role"] == "tool" and not (kept and (kept[-1]["role"] == "tool" or "tool_calls" in kept[-1])):
            break
        if message["role"] != "tool" and not (message["content"].strip() or "tool_calls" in message):
            break
        kept.append(message)
    while kept and (kept[-1]["role"] != "assistant" or "tool_calls" in kept[-1]):
        kept.pop()
    return kept

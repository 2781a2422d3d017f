"""One model's side of a chat: its history, and its streamed answers."""

from collections.abc import Sequence
from typing import Any

from fa2_recipes.batching.sequences import TokenSequence
from fa2_recipes.errors import InputError
from fa2_recipes.generation.answering import positions
from fa2_recipes.generation.requests import Sampling
from fa2_recipes.terminal import console
from fa2_recipes.trained.variants import Variants


class Conversation:
    def __init__(self, variants: Variants, name: str, system: str | None) -> None:
        self.name = name
        self._variants = variants
        self._system = [{"role": "system", "content": system}] if system else []
        self.turns: list[dict[str, Any]] = []

    def reply(self, text: str, max_new_tokens: int, temperature: float, images: Sequence[str] = ()) -> None:
        """Prints the answer to `text` and its `images` on standard output as it is generated."""
        question = {"role": "user", "content": text, "images": list(images)}
        prompt = self._prompt(question, max_new_tokens)
        try:
            sampling = Sampling(temperature=temperature)
            (answer,) = self._variants.generate([self.name], [prompt], max_new_tokens, sampling, stream=show)[self.name]
        finally:
            print(flush=True)
        if not answer.ended:
            console.say("cut off", f"after {len(answer.ids)} tokens; --max_new_tokens sets the limit", "dim")
        # Templates, like the training data, have no place for an empty answer.
        if answer.text.strip():
            self.turns += [question, {"role": "assistant", "content": answer.text}]

    def _prompt(self, question: dict[str, Any], max_new_tokens: int, tools: list[Any] | None = None) -> TokenSequence:
        limit = positions(self._variants.model)
        room = min(max_new_tokens, limit // 2)
        for first in (at for at, turn in enumerate([*self.turns, question]) if turn["role"] == "user"):
            prompt = self._variants.sequence([*self._system, *self.turns[first:], question], tools=tools)
            if len(prompt.ids) + room <= limit:
                break
        if len(prompt.ids) >= limit:
            raise InputError(
                f"The prompt has {len(prompt.ids):,} tokens, and the model {limit:,} positions.", "Shorten it."
            )
        if first:
            console.say("history", f"the oldest {first} messages are dropped, to fit {limit:,} positions", "dim")
            del self.turns[:first]
        return prompt


def show(text: str) -> None:
    print(console.plain(text), end="", flush=True)

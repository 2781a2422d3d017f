"""Greedy answers to a few chats, by which an exported model is compared with the trained one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fa2_recipes import console, data
from fa2_recipes.export.drift import in_fp32
from fa2_recipes.inference.generation import generate, positions
from fa2_recipes.inference.variants import TUNED, Variants

ENOUGH = 0.9
"""The share of equal answers below which the user is warned."""
_TOKENS = 32
_QUESTIONS = (
    "What is the capital of France?",
    "A box holds 12 eggs. How many are in 7 boxes?",
    "Write a Python function that reverses a string.",
    "My order has not come yet. What can I do?",
    "Why is the sky blue?",
    "Translate into German: Good morning, how are you?",
    "Name three kinds of fruit.",
    "I was charged twice this month.",
    "What does HTTP stand for?",
    "Write one sentence about the sea.",
)


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    prompt: list[int]
    room: int
    """The most tokens to generate."""
    source: str


def chats(variants: Variants) -> list[Chat]:
    """The fixed chats that fit the model."""
    asked = [([{"role": "user", "content": question}], "fixed chats") for question in _QUESTIONS]
    found = [
        Chat(messages, data.prompt_ids(variants.tokenizer, messages), _TOKENS, source) for messages, source in asked
    ]
    return [chat for chat in found if len(chat.prompt) + _TOKENS <= min(positions(variants.model), 2048)]


def greedy(variants: Variants, asked: list[Chat]) -> list[str]:
    """The tuned model's answers, computed in fp32."""
    if not asked:
        return []
    with variants.use(TUNED) as model, in_fp32(model):
        return [answer.text for answer in generate(model, variants.tokenizer, [chat.prompt for chat in asked], _TOKENS)]


def report(who: str, asked: list[Chat], theirs: Sequence[str | None], trained: list[str]) -> float:
    """Prints how many of `theirs` are the `trained` model's answers. Returns that share for the last kind of chat."""
    share = 1.0
    for source in dict.fromkeys(chat.source for chat in asked):
        same = [a == b for chat, a, b in zip(asked, theirs, trained, strict=True) if chat.source == source]
        count = f"{sum(same)} of {len(same)} {source}"
        console.say("agreement", f"{who} gives the trained model's greedy answer to {count} (up to {_TOKENS} tokens)")
        share = sum(same) / len(same)
    return share

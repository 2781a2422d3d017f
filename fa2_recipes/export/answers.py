"""Greedy answers to a few chats, by which an exported model is compared with the trained one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fa2_recipes import data
from fa2_recipes.batching.sequences import TokenSequence
from fa2_recipes.evaluation import kept
from fa2_recipes.export.drift import in_fp32
from fa2_recipes.export.llama_cpp import CONTEXT
from fa2_recipes.generation.answering import positions
from fa2_recipes.terminal import console
from fa2_recipes.trained.variants import TUNED, Variants

ENOUGH = 0.9
"""The share of equal answers below which the check fails."""
TOKENS = 32
"""The most tokens in an answer."""
_MOST_CHATS = 30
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
class ProbeChat:
    source: str
    prompt: list[int]
    messages: list[dict[str, Any]] | None = None
    """Only a fixed chat has them, for checking another program's template and tokenizer."""


def chats(variants: Variants) -> list[ProbeChat]:
    """The fixed chats, and then the first prompts that the run held out. Those that are too long are left out."""
    fixed = [[{"role": "user", "content": question}] for question in _QUESTIONS]
    found = [ProbeChat("fixed chats", data.prompt_ids(variants.tokenizer, messages), messages) for messages in fixed]
    if held_out := variants.run.run_folder and kept.read(variants.run.run_folder, variants.run.data_config()):
        prompts = dict.fromkeys(tuple(question.prompt_ids) for question in held_out[1])
        found += [ProbeChat("held-out prompts", list(prompt)) for prompt in prompts]
    room = min(positions(variants.model), CONTEXT) - TOKENS
    return [chat for chat in found if len(chat.prompt) < room][:_MOST_CHATS]


def greedy(variants: Variants, asked: list[ProbeChat]) -> list[str]:
    """The tuned model's answers, computed in fp32."""
    if not asked:
        return []
    prompts = [TokenSequence.of(chat.prompt) for chat in asked]
    with in_fp32(variants.model):
        return [answer.text for answer in variants.generate([TUNED], prompts, TOKENS)[TUNED]]


def report(who: str, asked: list[ProbeChat], theirs: Sequence[str | None], trained: list[str]) -> float:
    """Prints how many of `theirs` are the `trained` model's answers, for each kind of chat. Returns the whole share."""
    equal = [one == other for one, other in zip(theirs, trained, strict=True)]
    for source in dict.fromkeys(chat.source for chat in asked):
        same = [is_equal for chat, is_equal in zip(asked, equal, strict=True) if chat.source == source]
        count = f"{sum(same)} of {len(same)} {source}"
        console.say("agreement", f"{who} gives the trained model's greedy answer to {count} (up to {TOKENS} tokens)")
    return sum(equal) / len(equal) if equal else 1.0

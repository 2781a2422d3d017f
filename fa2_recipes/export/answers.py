"""Greedy answers to a few chats, by which an exported model is compared with the trained one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fa2_recipes import data
from fa2_recipes.batching.sequences import TokenSequence
from fa2_recipes.batching.steps import prompt_of
from fa2_recipes.data.layouts import media
from fa2_recipes.data.tokens import image_parts
from fa2_recipes.evaluation import kept
from fa2_recipes.export import image_checks
from fa2_recipes.export.drift import in_fp32
from fa2_recipes.export.llama_cpp import CONTEXT
from fa2_recipes.generation.answering import positions
from fa2_recipes.terminal import console
from fa2_recipes.trained.variants import TUNED, Variants

ENOUGH = 0.9
"""The share of equal answers below which the check fails."""
TOKENS = 32
"""The most tokens in an answer."""
WITH_IMAGES = "held-out prompts with images"
_MOST_CHATS, _MOST_WITH_IMAGES = 30, 10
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


@dataclass(frozen=True, eq=False)
class ProbeChat:
    source: str
    prompt: TokenSequence
    messages: list[dict[str, Any]] | None = None
    """A fixed chat and one with images have them, for checking another program's template and tokenizer."""


def chats(variants: Variants) -> list[ProbeChat]:
    """The fixed chats, and then the first prompts that the run held out. Those that are too long are left out.

    A run with images that held out none gets a chat with a drawn one.
    """
    run, room = variants.run, positions(variants.model) - TOKENS
    fixed = [[{"role": "user", "content": question}] for question in _QUESTIONS]
    found = [ProbeChat("fixed chats", variants.sequence(messages), messages) for messages in fixed]
    held_out = run.run_folder and kept.read(run.run_folder, run.data_config())
    questions = {one.key: one for one in held_out[1] if len(one.prompt_ids) < room}.values() if held_out else []
    found += [ProbeChat("held-out prompts", prompt_of(one)) for one in questions if not one.pictures]
    texts = [chat for chat in found if len(chat.prompt.ids) < min(room, CONTEXT - TOKENS)][:_MOST_CHATS]
    pictured = [
        ProbeChat(WITH_IMAGES, prompt_of(one), _messages(one)) for one in questions if _is_plain_with_images(one)
    ]
    if run.data_config().has_images and not pictured:
        pictured = [ProbeChat("chats with a drawn image", variants.sequence(chat := image_checks.chat()), chat)]
    return texts + pictured[:_MOST_WITH_IMAGES]


def _is_plain_with_images(question: data.Question) -> bool:
    """Whether it has images, and is a chat that any server takes as it is."""
    is_plain = all(turn.keys() <= {"role", "content"} for turn in question.messages)
    return bool(question.pictures) and is_plain and not question.tools and not question.variables


def _messages(question: data.Question) -> list[dict[str, Any]]:
    turns = map(image_parts.as_parts, media.from_text(question.messages, question.marks))
    return [{"role": turn["role"], "content": turn["content"]} for turn in turns]


def greedy(variants: Variants, asked: list[ProbeChat]) -> list[str]:
    """The tuned model's answers, computed in fp32."""
    if not asked:
        return []
    with in_fp32(variants.model):
        return [answer.text for answer in variants.generate([TUNED], [chat.prompt for chat in asked], TOKENS)[TUNED]]


def report(who: str, asked: list[ProbeChat], theirs: Sequence[str | None], trained: list[str]) -> float:
    """Prints how many of `theirs` are the `trained` model's answers, for each kind of chat. Returns the whole share."""
    equal = [one == other for one, other in zip(theirs, trained, strict=True)]
    for source in dict.fromkeys(chat.source for chat in asked):
        same = [is_equal for chat, is_equal in zip(asked, equal, strict=True) if chat.source == source]
        count = f"{sum(same)} of {len(same)} {source}"
        console.say("agreement", f"{who} gives the trained model's greedy answer to {count} (up to {TOKENS} tokens)")
    return sum(equal) / len(equal) if equal else 1.0

"""Scores the form of a whole answer with its reasoning, as the rewards of these names in open-r1 and TRL do."""

import re
from collections.abc import Callable

from fa2_recipes.evaluation.metrics.metric import Metric

_TAGS = ("<think>\n", "\n</think>\n", "\n<answer>\n", "\n</answer>")
_STEP = re.compile(r"Step \d+:|\A\d+\.|\n[-*]|(?:First|Second|Next|Finally),")


def _format(text: str) -> float:
    """1 for a think block and then an answer block, with each tag on a line of its own."""
    _, found, answer = text[len("<think>\n") :].partition("\n</think>\n<answer>\n")
    return float(text.startswith("<think>\n") and bool(found) and "\n</answer>\n" in f"{answer}\n")


def _tag_count(text: str) -> float:
    """The share of the four tags that stand exactly once."""
    return sum(text.count(tag) == 1 for tag in _TAGS) / len(_TAGS)


def _reasoning_steps(text: str) -> float:
    """A third for each mark of a step, up to 1."""
    return min(1.0, len(_STEP.findall(text)) / 3)


def _think_format(text: str) -> float:
    from trl.rewards import think_format_reward

    return think_format_reward([[{"role": "assistant", "content": text}]])[0]


SCORERS: dict[str, Callable[[str], float]] = {
    "format": _format,
    "tag_count": _tag_count,
    "reasoning_steps": _reasoning_steps,
    "think_format_reward": _think_format,
}


def metric(name: str) -> Metric:
    return Metric(name, lambda attempts: [SCORERS[name](one.text) for one in attempts])

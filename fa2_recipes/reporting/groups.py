"""What a GRPO run sampled, as text for its warnings and its report."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from pydantic import BaseModel, Field

from fa2_recipes.config.trl_fields import SAMPLER_GAP
from fa2_recipes.reporting import scores
from fa2_recipes.reporting.history import History, finite
from fa2_recipes.reporting.thumbnails import Thumbnail
from fa2_recipes.reporting.transcripts import Transcript

FILE = "sampled_answers.jsonl"
"""A line for each step that samples, with the group whose rewards differed most."""
WINDOW = 5
"""The number of last steps by which a run is judged."""

NOTHING_TRAINED = (
    "No step had a gradient. With rewards, that happens when no answer scores above another to the same prompt. "
    f"Check the rewards against {FILE}. Take harder prompts if they are high, and give partial credit if they are low."
)

_STEPS = 6
# Each concern's metric, the mean above which it is raised, and its text.
_CONCERNS = {
    "The answers have collapsed": (
        "frac_same_answer",
        0.8,
        "In the last steps two answers to different prompts were equal {:.0%} of the time, so the model says one thing "
        "whatever it is asked. It cannot learn an answer that it no longer tries. If this lasts, start again "
        "with a higher --exploration or a lower --learning_rate, or from an sft run.",
    ),
    "Most groups have equal rewards": (
        "frac_reward_zero_std",
        0.5,
        "In the last steps {:.0%} of the prompts got the same reward for every answer, and those teach nothing. If "
        "the reward is high, add harder prompts. If it is low, check it against " + FILE + ", give partial credit, "
        "raise --num_generations or --max_refills, or start from an sft run.",
    ),
    "Most answers hit the length limit": (
        "completions/clipped_ratio",
        0.5,
        "In the last steps {:.0%} were cut off, and were scored unfinished. Raise --max_completion_length.",
    ),
    "Most calls fail": (
        "tools/failure_frequency",
        0.5,
        "In the last steps {:.0%} of the calls of tools failed. " + FILE + " has the messages that the model got.",
    ),
    "Most episodes run out of tokens": (
        "episodes/frac_out_of_tokens",
        0.5,
        "In the last steps {:.0%} had no room to go on. What tools and the user say counts too, so raise "
        "--max_completion_length, or lower --max_tool_output.",
    ),
    "Most answers get no reward": (
        "frac_unscored",
        0.5,
        "In the last steps every reward gave None for {:.0%} of the answers, and those teach nothing. None is for an "
        "answer that cannot be judged. A wrong one needs a low number.",
    ),
    "The sampler and the trainer disagree": (
        f"{SAMPLER_GAP}/mean",
        0.1,
        "In the last steps their log-probabilities of a token differed by {:.2g} on average, so the answers are not "
        "quite the trained model's. Unless dropout is on, that is rounding, which a higher --precision lessens: fp16 "
        "rounds less than bf16, and fp32 least.",
    ),
}


class _Answer(BaseModel):
    text: str
    ended: bool
    reward: float | None
    episode: Transcript | None = None


class _Group(BaseModel):
    step: int
    question: str
    reference: str
    answers: list[_Answer] = Field(min_length=1)
    thumbnails: list[Thumbnail] = []


def concerns(entries: Sequence[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    """A title and a text for each thing that is amiss in the last steps among the logged `entries`."""
    for title, (metric, most, text) in _CONCERNS.items():
        values = [value for entry in entries if (value := finite(entry.get(metric))) is not None]
        if values and (mean := fmean(values[-WINDOW:])) > most:
            yield title, text.format(mean)


def trained_nothing(entries: Sequence[dict[str, Any]]) -> bool:
    """Whether steps were logged, and none of them had a gradient."""
    return {entry["grad_norm"] for entry in entries if "grad_norm" in entry} == {0}


def edits(run: History) -> Iterator[tuple[str, str]]:
    """A title and a text for each step from which an edited reward has scored."""
    for edit in run.objects("results", "reward_edits"):
        files = " and ".join(map(str, names)) if isinstance(names := edit.get("files"), list) else "Its file"
        text = f"{files} changed before the run went on, so earlier and later rewards may not compare."
        yield f"The reward was edited at step {edit.get('step')}", text


def samples(run: History) -> list[scores.Table]:
    """The best and the worst answer to one prompt, at a few steps. Episodes are shown whole."""
    found = scores.read_valid(run.folder / FILE, _Group)
    tables = []
    for group in [*found[: -1 : -(-len(found) // (_STEPS - 1)) or 1], *found[-1:]]:
        scored = [(one.reward, one) for one in group.answers if one.reward is not None]
        ranked = sorted(scored, key=lambda pair: -pair[0])
        rows = [["reference", scores.excerpt(group.reference)]] if group.reference else []
        for reward, answer in (*ranked[:1], *ranked[-1:]):
            text = str(answer.episode) if answer.episode else scores.excerpt(answer.text)
            rows.append([f"{reward:.4g}", text + " (cut off)" * (not answer.ended)])
        title = f"Step {group.step:,}: {scores.excerpt(group.question)}"
        tables.append(scores.Table(title, ["reward", "answer"], rows, group.thumbnails))
    return tables

"""The rows that every contender trains on, and the work that they hold."""

import json
import random
import statistics
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedTokenizerBase

WARM_UP_STEPS, WINDOWS = 3, 3
# The columns of a row's answers.
_ANSWERS = {"sft": ("completion",), "kto": ("completion",), "distill": ("completion",), "grpo": ()}
_ANSWERS |= dict.fromkeys(("dpo", "orpo"), ("chosen", "rejected"))
# The operations for each frozen weight and token: 4 in the training pass, and 2 in each other pass.
_FLOPS = {"sft": 4, "distill": 4, "orpo": 4, "dpo": 6, "grpo": 6, "kto": 10}


@dataclass(frozen=True)
class Workload:
    task: str
    data: str
    """The name under which `--data` gives its rows."""
    rows_per_step: int
    prompt_tokens: int
    answer_tokens: int
    """The mean lengths of synthetic rows."""
    max_length: int = 4096
    steps_per_window: int = 3
    warm_up_steps: int = WARM_UP_STEPS
    lora_dropout: float = 0.0
    num_generations: int = 1
    """In GRPO a row is a prompt, and gets this many answers. Random weights write them up to `answer_tokens`."""
    stop_share: float = 0.0
    """This share of the vocabulary is made stop tokens, so that a random model's answers differ in length."""
    teacher: str = ""
    """The shape of the model that is distilled. It is stored in bf16."""

    @property
    def windows(self) -> list[range]:
        """The steps of the warm-up, and then of each timed window."""
        ends = [self.warm_up_steps + index * self.steps_per_window for index in range(WINDOWS + 1)]
        return [range(start, end) for start, end in zip([0, *ends], ends, strict=False)]


WORKLOADS = {
    "sft": Workload("sft", "sft", 64, 60, 126, warm_up_steps=5),
    # The default batch. Each padded size is recorded when it first comes up, so the warm-up and the windows are long.
    "sft-16": Workload("sft", "sft", 16, 60, 126, steps_per_window=15, warm_up_steps=60),
    "sft-dropout": Workload("sft", "sft", 64, 60, 126, warm_up_steps=5, lora_dropout=0.05),
    "dpo-long": Workload("dpo", "dpo-long", 8, 690, 102),
    "dpo-short": Workload("dpo", "dpo-short", 32, 60, 130),
    # cuBLAS loads a kernel when a shape first needs it, which slows a run's first steps.
    "dpo-long-later": Workload("dpo", "dpo-long", 8, 690, 102, warm_up_steps=40),
    "kto-long": Workload("kto", "dpo-long", 16, 690, 102),
    "orpo-long": Workload("orpo", "dpo-long", 8, 690, 102),
    "grpo-long": Workload("grpo", "dpo-long", 8, 690, 256, steps_per_window=1, warm_up_steps=1, num_generations=8),
    "grpo-uneven": Workload(
        "grpo", "sft", 8, 60, 1024, steps_per_window=1, warm_up_steps=1, num_generations=8, stop_share=1 / 300
    ),
    "distill": Workload("distill", "sft", 64, 60, 126, steps_per_window=2, teacher="qwen2.5-7b"),
    # Small enough to try those above on a CPU.
    "distill-tiny": Workload("distill", "tiny", 4, 20, 8, steps_per_window=1, warm_up_steps=1, teacher="tiny-teacher"),
    "kto-tiny": Workload("kto", "tiny", 4, 20, 8, steps_per_window=1, warm_up_steps=1),
    "orpo-tiny": Workload("orpo", "tiny", 4, 20, 8, steps_per_window=1, warm_up_steps=1),
    "grpo-tiny": Workload(
        "grpo", "tiny", 2, 20, 8, steps_per_window=1, warm_up_steps=1, num_generations=4, stop_share=0.1
    ),
    # Every row of these four is cut to the full length.
    "sft-128k": Workload("sft", "sft-128k", 1, 1, 400_000, max_length=131072, steps_per_window=1, warm_up_steps=0),
    "sft-32k": Workload("sft", "sft-32k", 1, 1, 100_000, max_length=32768, steps_per_window=1, warm_up_steps=0),
    "sft-2k": Workload("sft", "sft-2k", 4, 1, 8000, max_length=2048, steps_per_window=1, warm_up_steps=0),
    "dpo-2k": Workload("dpo", "dpo-2k", 2, 600, 5000, max_length=2048, steps_per_window=1, warm_up_steps=0),
}


def make(
    workload: Workload, source: Path | None, tokenizer: PreTrainedTokenizerBase, more_steps: int = 0
) -> list[dict]:
    """Rows with their text as messages, and with `ids`: the prompt's, then each answer's."""
    count = (workload.windows[-1].stop + more_steps) * workload.rows_per_step
    texts = _read(source) if source else _synthetic(workload, tokenizer, count + count // 8)
    rows = [_row(workload, tokenizer, *parts) for parts in texts[: 2 * count]]
    # One freak row would run the padded peers out of memory at their fastest settings.
    limit = 3 * statistics.median(map(width, rows))
    rows = [row for row in rows if width(row) <= limit][:count]
    if len(rows) < count:
        raise SystemExit(f"{source} has {len(rows)} usable rows, and {count} are needed.")
    return [row | {"label": at % 2 == 0} for at, row in enumerate(rows)] if workload.task == "kto" else rows


def grouped(workload: Workload, rows: list[dict]) -> list[dict]:
    """Each window's rows by length, so that padded batches hold little padding and the windows the same rows."""
    return [row for steps in workload.windows for row in sorted(rows_in(workload, rows, steps), key=width)[::-1]]


def rows_in(workload: Workload, rows: list[dict], steps: range) -> list[dict]:
    return rows[steps.start * workload.rows_per_step : steps.stop * workload.rows_per_step]


def width(row: dict) -> int:
    prompt, *answers = map(len, row["ids"])
    return prompt + max(answers)


def useful_tokens(rows: list[dict]) -> int:
    """A prompt counts once for each of its answers, for everyone."""
    return sum(len(row["ids"][0]) + len(answer) for row in rows for answer in row["ids"][1:])


def least_flops(workload: Workload, rows: list[dict], layer_weights: int, head_weights: int) -> int:
    """The frozen products alone: each row's prompt once, the head on answers only, and every other pass."""
    answers = sum(len(answer) for row in rows for answer in row["ids"][1:])
    prompts = sum(len(row["ids"][0]) for row in rows)
    return _FLOPS[workload.task] * (layer_weights * (prompts + answers) + head_weights * answers)


def teacher_flops(rows: list[dict], layer_weights: int, head_weights: int) -> int:
    """Those of a teacher's forward pass."""
    return 2 * (layer_weights * useful_tokens(rows) + head_weights * sum(len(row["ids"][1]) for row in rows))


def _row(workload: Workload, tokenizer: PreTrainedTokenizerBase, question: str, *answers: str) -> dict:
    prompt = [{"role": "user", "content": question}]
    prompt_ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
    room = workload.max_length - len(prompt_ids)
    if not (names := _ANSWERS[workload.task]):
        return {"prompt": prompt, "ids": [prompt_ids, *[[0] * workload.answer_tokens] * workload.num_generations]}
    answers = answers[: len(names)]
    answer_ids = [tokenizer.encode(text + tokenizer.eos_token, add_special_tokens=False)[:room] for text in answers]
    turns = {name: [{"role": "assistant", "content": text}] for name, text in zip(names, answers, strict=True)}
    return {"prompt": prompt, **turns, "ids": [prompt_ids, *answer_ids]}


def _read(source: Path) -> list[list[str]]:
    """JSON Lines of question and answer, or of prompt, chosen and rejected, each a string or one message."""
    rows = [json.loads(line) for line in source.read_text(encoding="utf-8").split("\n") if line]
    names = ("question", "answer") if "question" in rows[0] else ("prompt", "chosen", "rejected")
    return [[row[name] if isinstance(row[name], str) else row[name][-1]["content"] for name in names] for row in rows]


def _synthetic(workload: Workload, tokenizer: PreTrainedTokenizerBase, count: int) -> list[list[str]]:
    rng = random.Random(0)
    words = [word for word in map(tokenizer.decode, range(1000, 9000)) if word[0] == " " and word[1:].isalpha()]

    def text(mean: int) -> str:
        return "".join(rng.choices(words, k=max(round(mean * rng.lognormvariate(-0.06, 0.35)), 1))).strip()

    answers = len(_ANSWERS[workload.task])
    return [
        [text(workload.prompt_tokens), *(text(workload.answer_tokens) for _ in range(answers))] for _ in range(count)
    ]

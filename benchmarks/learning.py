"""Trains SmolLM2-135M-Instruct with GRPO's defaults on small tasks, and stores its held-out reward before and after.

    python -m benchmarks.learning routing:1 routing:2 larger:1 larger:2 code:1 --output learning.json

Each word is TASK:SEED or TASK:SEED:VARIANT. Results are added to the file. docs/evidence.md describes the tasks.
"""

import argparse
import csv
import json
import random
import tempfile
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

from benchmarks import stored
from fa2_recipes import cli, grpo
from fa2_recipes.stored import records

# The flags about evaluation change no weight.
COMMON = "--model HuggingFaceTB/SmolLM2-135M-Instruct --data rows.jsonl --eval_fraction 0.3 --eval_steps 1000"
TASKS = {
    "routing": "--reward exact_match --max_completion_length 1 --max_steps 60 --num_generations_eval 8 "
    "--metric exact_match --max_new_tokens 1",
    "larger": "--reward number --max_completion_length 2 --max_steps 40 --num_generations_eval 8 "
    "--metric number --max_new_tokens 2",
    "code": "--environment code_game.py:Code --max_turns 2 --max_turn_length 2 --max_completion_length 32 "
    "--max_steps 30",
}
VARIANTS = {
    "": "",
    "no-exploration": "--exploration 0",
    "lora": "--method lora",
    "lora-no-exploration": "--method lora --exploration 0",
    "rate-1e-5": "--learning_rate 1e-5",
    "rate-2e-5": "--learning_rate 2e-5",
    "refills": "--max_refills 3",
    "180-steps": "--max_steps 180",
}
CODE_GAME = """class Code:
    def reset(self, code):
        self._code, self._replies = str(code), []

    def user_turn(self, reply):
        self._replies.append(reply)
        return f"It is {self._code}. Repeat it." if len(self._replies) == 1 else None

    def get_reward(self):
        return float(list(filter(str.isdigit, "".join(self._replies[1:]))) == [self._code])
"""
SERIES = ("reward", "frac_reward_zero_std", "frac_same_answer", "frac_stuck", "entropy", "seconds")


def chat(*turns: str) -> list[dict]:
    """A third turn is the beginning of the answer."""
    return [{"role": role, "content": text} for role, text in zip(("system", "user", "assistant"), turns, strict=False)]


def rows_of(task: str) -> Iterator[dict]:
    generator = random.Random(0)
    if task == "routing":
        for row in csv.DictReader((Path(__file__).parents[1] / "docs/tickets.csv").read_text().splitlines()):
            yield {
                "prompt": chat("Route: technical, billing, shipping.", row["ticket"], "Route:"),
                "answer": row["team"],
            }
    elif task == "larger":
        for pair in generator.sample([(a, b) for a in range(10, 100) for b in range(10, a)], 200):
            yield {"prompt": chat("Pick the larger.", "{} or {}".format(*generator.sample(pair, 2))), "answer": pair[0]}
    else:
        for door in range(100, 300):
            yield {"prompt": chat("Chat.", f"Ask for the code of door {door}."), "code": generator.randrange(10)}


def measure(task: str, seed: str, variant: str = "") -> dict:
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows_of(task)))
    Path("code_game.py").write_text(CODE_GAME)
    flags = f"{COMMON} {TASKS[task]} --seed {seed} {VARIANTS[variant]} --output_dir run".split()
    grpo.main(cli.parse(grpo.Config, flags))
    results = records.read_run(Path("run"))["results"]
    steps = [entry for entry in records.read_metrics(Path("run")) if "loss" in entry]
    return {
        "command": f"grpo {' '.join(flags)}",
        "learning_rate": results["learning_rate"],
        "held_out": {when: results[f"eval_{when}"] for when in ("before", "after")},
        "steps": {name: " ".join(f"{entry.get(name, 0):.3g}" for entry in steps) for name in SERIES},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", help=f"tasks: {', '.join(TASKS)}; variants: {' '.join(VARIANTS)}")
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()
    for name in options.runs:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            found = stored.origin() | measure(*name.split(":"))
        earlier = json.loads(options.output.read_text()) if options.output.exists() else {}
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.write_text(json.dumps(earlier | {name: found}, indent=1) + "\n")

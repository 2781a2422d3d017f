"""Trains and scores the manual's examples, on a CPU if there is no GPU, and writes NAME.json for each.

    python -m benchmarks.examples first-model kto orpo simpo --output benchmarks/results

Run it in the repository's root. docs/first-model.md and docs/evidence.md describe the examples.
"""

import argparse
import csv
import importlib
import io
import json
import random
import tempfile
from contextlib import chdir, redirect_stdout
from pathlib import Path

from benchmarks import stored
from fa2_recipes import cli
from fa2_recipes.stored import records

MODEL = "--model HuggingFaceTB/SmolLM2-135M-Instruct --method lora"
PAIRS = (
    "--data teams.jsonl --eval_fraction 0.3 --eval_steps 100 --batch_size 8 --learning_rate 2e-4 --num_train_epochs 2"
)
# The command that trains, and the flags of `eval`.
EXAMPLES = {
    "first-model": (
        f"sft {MODEL} --data docs/tickets.csv --columns prompt=ticket answer=team --eval_fraction 0.2 --batch_size 8 "
        "--learning_rate 5e-4 --num_train_epochs 4",
        "--metric exact_match --max_new_tokens 8",
    ),
    "kto": (
        f"kto {MODEL} --precision fp32 --eval_fraction 0.25 --eval_steps 100 --batch_size 8 --num_train_epochs 2 "
        "--learning_rate 1e-4",
        "--answers 0",
    ),
    "orpo": (f"dpo {MODEL} --precision fp32 --loss_type orpo {PAIRS}", "--answers 0"),
    "simpo": (f"dpo {MODEL} --precision fp32 --loss_type simpo --beta 2 {PAIRS}", "--answers 0"),
}


def write_rows(docs: Path) -> None:
    """Links the tickets into the working directory, and writes the pairs that are made of them."""
    Path("docs").symlink_to(docs)
    generator = random.Random(0)
    with Path("teams.jsonl").open("w") as file:
        for row in csv.DictReader((docs / "tickets.csv").read_text().splitlines()):
            wrong = generator.choice([team for team in ("billing", "shipping", "technical") if team != row["team"]])
            print(json.dumps({"prompt": row["ticket"], "chosen": row["team"], "rejected": wrong}), file=file)


def run(command: str) -> str:
    """Runs one of our commands, and returns its standard output."""
    name, *flags = command.split()
    module = importlib.import_module(f"fa2_recipes.{name}")
    with redirect_stdout(io.StringIO()) as output:
        module.main(cli.parse(module.Config, flags))
    return output.getvalue()


def measure(name: str) -> dict:
    training, scoring = EXAMPLES[name]
    commands = [f"{training} --output_dir {name}", f"eval --run {name} {scoring} --json"]
    *_, scores = (run(command) for command in commands)
    results, scores = records.read_run(Path(name))["results"], json.loads(scores)
    held_out = {when: results[f"eval_{when}"] for when in ("before", "after")}
    return {"commands": commands, "held_out": held_out} | {key: scores.get(key) for key in ("models", "differences")}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", choices=EXAMPLES)
    parser.add_argument("--output", type=Path, required=True, help="a folder")
    options = parser.parse_args()
    docs, output = Path("docs").resolve(), options.output.resolve()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_rows(docs)
        for name in options.names:
            stored.write(output / f"{name}.json", measure(name))

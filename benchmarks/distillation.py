"""Teaches a small model sums from a larger one in two ways, on a CPU if there is no GPU, and writes the result.

    python -m benchmarks.distillation --output runs/distillation.json

docs/evidence.md describes the example.
"""

import argparse
import json
import random
import tempfile
import time
from contextlib import chdir
from pathlib import Path

from benchmarks import stored
from benchmarks.examples import run

STUDENT = "--model HuggingFaceTB/SmolLM2-135M-Instruct --method lora --batch_size 8 --learning_rate 5e-4"
SCORING = "--data test.csv --metric exact_match --max_new_tokens 6 --json"
# For each run, the commands that make it.
RUNS = {
    "teacher": [
        "sft --model HuggingFaceTB/SmolLM2-360M-Instruct --method lora --batch_size 8 --learning_rate 5e-4 "
        "--data labelled.csv --eval_fraction 0 --output_dir teacher"
    ],
    "distilled": [
        f"distill {STUDENT} --teacher teacher --data prompts.csv --max_completion_length 6 --eval_fraction 0 "
        "--output_dir distilled"
    ],
    "best": [
        "generate --run teacher --data prompts.csv --num_generations 4 --temperature 1 --max_new_tokens 6 "
        "--reward check.py:is_right --keep best --output best.jsonl",
        f"sft {STUDENT} --data best.jsonl --eval_fraction 0 --output_dir best",
    ],
}
CHECK = """def is_right(prompts, completions, **_):
    sums = [str(sum(map(int, prompt.split("+")))) for prompt in prompts]
    return [float(answer.strip() == right) for answer, right in zip(completions, sums)]
"""


def write_rows() -> None:
    """Sums of two numbers up to 32. None occurs in two files, in either order."""
    pairs = [(a, b) for a in range(1, 33) for b in range(a, 33)]
    random.Random(0).shuffle(pairs)
    for name, some in (("labelled", pairs[:96]), ("test", pairs[96:196])):
        Path(f"{name}.csv").write_text("question,answer\n" + "".join(f"{a}+{b},{a + b}\n" for a, b in some))
    Path("prompts.csv").write_text("question\n" + "".join(f"{a}+{b}\n" for a, b in pairs[196:516]))
    Path("test-prompts.csv").write_text("question\n" + "".join(f"{a}+{b}\n" for a, b in pairs[96:196]))
    Path("check.py").write_text(CHECK)


def measure(name: str) -> dict:
    began = time.perf_counter()
    commands = [*RUNS[name], f"eval --run {name} {SCORING}"]
    *_, scores = (run(command) for command in commands)
    result = {key: json.loads(scores).get(key) for key in ("models", "differences")}
    if name == "distilled":
        commands.append(f"eval --run {name} --data test-prompts.csv --answers 0 --json")
        result["on_own_answers"] = json.loads(run(commands[-1]))["models"]
    return {"commands": commands, "seconds": time.perf_counter() - began} | result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--work", type=Path, help="keeps the rows and the runs; default: a temporary folder")
    options = parser.parse_args()
    output, results = options.output.resolve(), {}
    with tempfile.TemporaryDirectory() as scratch, chdir(options.work or scratch):
        write_rows()
        for name in RUNS:
            results[name] = measure(name)
            stored.write(output, results)

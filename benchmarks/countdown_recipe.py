"""Times the Countdown recipe, as `new` copies it out, on a 4-bit model of a real shape with random weights.

    python -m benchmarks.countdown_recipe --output countdown.json
    python -m benchmarks.countdown_recipe --output countdown-24gib.json --max_memory 24GiB

Other flags go to `grpo`. A random model writes to the token limit and never solves a puzzle, so all its groups would
tie and be left out of the training pass. A second reward of noise makes each of them train: this is the slowest step.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from benchmarks import stored
from benchmarks.speed import shapes
from fa2_recipes import cli, grpo, new
from fa2_recipes.stored import records
from fa2_recipes.system import hardware

NOISE = "import random\n\n\ndef noise(completions):\n    return [random.random() for _ in completions]\n"


def measure(base: Path, steps: int, flags: list[str]) -> dict:
    new.main("countdown", Path())
    subprocess.run([sys.executable, "countdown.py", "--count", "256"], check=True)
    Path("noise.py").write_text(NOISE)
    flags = [*f"--max_steps {steps} --eval_fraction 0 --reward countdown.py:solved noise.py:noise".split(), *flags]
    config = cli.parse(grpo.Config, ["--config", "countdown.yaml", "--model", str(base), *flags])
    grpo.main(config)
    folder = Path(config.output_dir)
    log = [entry for entry in records.read_metrics(folder) if "loss" in entry]
    assert all(entry["grad_norm"] > 0 and entry["frac_reward_zero_std"] == 0 for entry in log), "a group did not train"
    return {
        "flags": flags,
        "answers": config.batch_size,
        "answer_tokens": statistics.fmean(entry["completions/mean_length"] for entry in log),
        # The first step compiles the kernels and records the decoding steps.
        "seconds_per_step": statistics.fmean(entry["seconds"] for entry in log[1:]),
        "seconds": [entry["seconds"] for entry in log],
        "peak_memory": hardware.peak_memory(),
        "execution": records.read_run(folder)["results"]["execution"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--shape", default="qwen2.5-3b", choices=shapes.SHAPES)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--work", type=Path, help="keeps the random model, as for benchmarks.speed")
    parser.add_argument("--steps", type=int, default=3)
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        base = (options.work or Path(scratch)).resolve() / options.shape
        if not (base / "tokenizer_config.json").exists():
            # In a process of its own, so that its memory is not counted.
            subprocess.run([sys.executable, shapes.__file__, options.shape, options.tokenizer, base], check=True)
        with chdir(scratch):
            found = measure(base, options.steps, flags)
    stored.write(options.output, {"shape": options.shape} | found)
    print(found)


if __name__ == "__main__":
    main()

"""Times `data.prepare` against TRL's SFTTrainer on generated chats of GSM8K's size.

    python -m benchmarks.prepare_data --rows 20000 200000 --output prepare-data.json

Each measurement is a process of its own, and leaves out the imports. Both sides read the same JSON Lines file, start
with an empty cache, and put the loss on the answers. TRL gets a one-layer model, since it wants one.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

WORDS = "she he buys sells has more than each day week the of and for total cost apples boxes hours so left per".split()  # noqa: SIM905


def write_rows(path: Path, count: int) -> None:
    """With SmolLM2's template a prompt has about 90 tokens and an answer about 126, as in GSM8K."""
    generator = random.Random(0)

    def text(words: int) -> str:
        size = generator.randint(words // 2, words * 3 // 2)
        return " ".join(generator.choice(WORDS) if at % 6 else str(generator.randint(1, 99)) for at in range(size))

    with path.open("w") as file:
        for _ in range(count):
            turns = [{"role": "user", "content": text(46) + "?"}, {"role": "assistant", "content": text(95) + "."}]
            file.write(json.dumps({"messages": turns}) + "\n")


def ours(model: str, path: str) -> Callable[[], object]:
    from transformers import AutoConfig, AutoTokenizer  # noqa: F401

    from fa2_recipes import data
    from fa2_recipes.config import DataConfig

    return lambda: data.prepare(DataConfig(model=model, data=(path,)), "sft")


def trl(model: str, path: str) -> Callable[[], object]:
    from datasets import load_dataset
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    small = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model, num_hidden_layers=1))
    settings = SFTConfig(f"{path}.out", assistant_only_loss=True, max_length=4096, use_cpu=True, bf16=False)
    return lambda: SFTTrainer(
        small,
        settings,
        train_dataset=load_dataset("json", data_files=path, split="train"),
        processing_class=AutoTokenizer.from_pretrained(model),
    )


def measure(side: str, model: str, path: str) -> None:
    work = {"ours": ours, "trl": trl}[side](model, path)
    memory, cpu, wall = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time(), time.perf_counter()
    work()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory) / 1024
    print(json.dumps({"wall_seconds": round(wall, 1), "cpu_seconds": round(cpu, 1), "peak_mib_added": round(grown)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--output", type=Path, help="a JSON file for the result")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.measure:
        measure(flags.measure[0], flags.model, flags.measure[1])
        return
    # Not at the top, where its libraries would count towards each side's memory.
    from benchmarks import stored

    runs = []
    for count in flags.rows:
        with tempfile.TemporaryDirectory() as folder:
            write_rows(path := Path(folder) / "rows.jsonl", count)
            for name, side in (("prepare", "ours"), ("prepare again", "ours"), ("SFTTrainer", "trl")):
                command = [sys.executable, __file__, "--model", flags.model, "--measure", side, str(path)]
                done = subprocess.run(
                    command, env=os.environ | {"HF_DATASETS_CACHE": folder}, capture_output=True, text=True
                )
                if done.returncode:
                    sys.exit(done.stderr)
                runs.append({"rows": count, "run": name} | json.loads(done.stdout.splitlines()[-1]))
                print(runs[-1], flush=True)
    if flags.output:
        stored.write(flags.output, {"runs": runs})


if __name__ == "__main__":
    main()

"""What do FP8 products do to the trained model? Each adapter is scored as served: on the 16-bit base, without FP8.

    python -m benchmarks.fp8_quality --sft_data gsm8k-train.jsonl --pairs pairs.jsonl --work /tmp/fp8

The last rows of each file are held out. On a CPU the products are PyTorch's own, with the same rounding.
Each run's result is printed, and all are stored as result.json in --work.
"""

import argparse
import json
import math
import statistics
from pathlib import Path
from unittest import mock

import torch

from benchmarks import stored
from fa2_recipes import dpo, sft
from fa2_recipes.evaluation import open_run
from fa2_recipes.stored import records
from fa2_recipes.system import hardware

VARIANTS = {
    "lora": {"method": "lora"},
    "lora-fp8": {"method": "lora", "frozen_products": "fp8"},
    "qlora": {"method": "qlora"},
    "qlora-fp8": {"method": "qlora", "frozen_products": "fp8"},
}
TASKS = {"sft": (sft, {"batch_size": 8, "learning_rate": 5e-4}), "dpo": (dpo, {"batch_size": 4, "learning_rate": 2e-5})}


def measure(task: str, variant: str, seed: int, source: Path, options: argparse.Namespace) -> dict:
    rows = [json.loads(line) for line in source.read_bytes().splitlines()]
    (recipe, flags), folder = TASKS[task], options.work / f"{task}-{variant}-{seed}"
    common = {"model": options.model, "precision": "bf16", "max_steps": options.steps, "eval_fraction": 0}
    common |= {"data": rows[: -options.held_out], "seed": seed}
    recipe.main(recipe.Config(output_dir=str(folder), overwrite=True, **common | flags | VARIANTS[variant]))
    scores = open_run(folder, load_in_4bit=False).evaluate(rows[-options.held_out :])["models"]
    return {
        "base": scores["base"],
        "tuned": scores["tuned"],
        "self_check": records.read_run(folder)["results"]["execution"].get("fp8"),
        "logged_margins": [
            step["rewards/margins"] for step in records.read_metrics(folder) if "rewards/margins" in step
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sft_data", type=Path)
    parser.add_argument("--pairs", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["lora", "lora-fp8", "qlora"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--held_out", type=int, default=48)
    options = parser.parse_args()
    sources = {task: source for task, source in (("sft", options.sft_data), ("dpo", options.pairs)) if source}
    require_fp8 = hardware.require_fp8 if torch.cuda.is_available() else lambda _: None
    runs = []
    with mock.patch.object(hardware, "require_fp8", require_fp8):
        for seed in options.seeds:
            for task, source in sources.items():
                margins = {}
                for variant in options.variants:
                    found = measure(task, variant, seed, source, options)
                    margins[variant] = found["logged_margins"]
                    if usual := variant.endswith("-fp8") and margins.get(variant.removesuffix("-fp8")):
                        gaps = [(one - other) ** 2 for one, other in zip(margins[variant], usual, strict=True)]
                        found["logged_margin_noise"] = math.sqrt(statistics.fmean(gaps))
                    runs.append({"task": task, "variant": variant, "seed": seed} | found)
                    stored.write(options.work / "result.json", {"steps": options.steps, "runs": runs})
                    print(json.dumps(runs[-1]), flush=True)


if __name__ == "__main__":
    main()

"""Does the default run (packed, fused, bf16) end where a stock fp32 SDPA run does?

    python -m benchmarks.convergence --sft_data gsm8k-train.jsonl --pairs pairs.jsonl --work /tmp/convergence

Without --model, a small Llama is first trained from random weights on the first 60% of --sft_data. The adapters
train on the rest, and on the pairs. The result is printed, and stored as result.json in --work.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from benchmarks import stored
from fa2_recipes.stored import records

PATHS = {"default": ["--precision", "bf16"], "stock": ["--precision", "fp32", "--fast", "false", "--attention", "sdpa"]}


def start(task: str, folder: Path, *flags: object) -> subprocess.Popen:
    command = [sys.executable, "-m", f"fa2_recipes.{task}", "--output_dir", folder, "--overwrite", *flags]
    with folder.with_suffix(".log").open("w") as log:
        return subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)


def finish(process: subprocess.Popen, folder: Path) -> dict:
    if process.wait():
        raise SystemExit(folder.with_suffix(".log").read_text()[-3000:])
    return records.read_run(folder)["results"]


def small_model(work: Path, tokenizer_name: str, rows: Path, steps: int) -> Path:
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    shape = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8, "num_attention_heads": 8}
    config = LlamaConfig(vocab_size=len(tokenizer), num_key_value_heads=4, tie_word_embeddings=True, **shape)
    torch.manual_seed(0)
    for part in (LlamaForCausalLM(config), tokenizer):
        part.save_pretrained(work / "random")
    flags = ["--model", work / "random", "--data", rows, "--method", "full", "--train_on", "all", "--eval_fraction", 0]
    flags += ["--batch_size", 48, "--learning_rate", 1e-3, "--max_steps", steps]
    finish(start("sft", work / "base", *flags), work / "base")
    return work / "base"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("--sft_data", "--pairs", "--work"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--model")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    work = options.work
    work.mkdir(parents=True, exist_ok=True)
    lines = options.sft_data.read_bytes().splitlines(keepends=True)
    cut = len(lines) * 3 // 5
    (work / "first.jsonl").write_bytes(b"".join(lines[:cut]))
    (work / "rest.jsonl").write_bytes(b"".join(lines[cut:]))
    model = options.model or small_model(work, options.tokenizer, work / "first.jsonl", options.steps * 3 // 2)

    tasks = {
        "sft": ["--data", work / "rest.jsonl", "--batch_size", 12, "--learning_rate", 5e-4, "--eval_fraction", 0.05],
        "dpo": ["--data", options.pairs, "--batch_size", 4, "--learning_rate", 2e-5, "--eval_fraction", 0.15],
    }
    common = ["--model", model, "--max_steps", options.steps, "--trainer_args", f"eval_steps={options.steps}"]
    running = {
        (task, path): start(task, work / f"{task}-{path}", *flags, *PATHS[path], *common)
        for task, flags in tasks.items()
        for path in PATHS
    }
    report: dict[str, dict] = {task: {} for task in tasks}
    for (task, path), process in running.items():
        results = finish(process, work / f"{task}-{path}")
        report[task][path] = {when: results[f"eval_{when}"]["eval_loss"] for when in ("before", "after")}
        report[task][path] |= {name: results["execution"][name] for name in ("path", "attention")}
    for found in report.values():
        found["difference"] = found["default"]["after"] / found["stock"]["after"] - 1
    stored.write(work / "result.json", report)
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()

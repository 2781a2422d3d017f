"""Speed and memory of our recipes beside TRL and Unsloth, on the same rows and model shapes.

    python -m benchmarks.speed --output speed.json --data sft=gsm8k.jsonl --unsloth_path /path/to/its/site-packages

Each cell is SHAPE:WORKLOAD:CONTENDER and runs in a process of its own. docs/speed.md has the method.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks import stored
from benchmarks.speed import shapes, workloads
from benchmarks.speed.workloads import WORKLOADS

# `ours-small` gets the peak memory of `unsloth-default` for its budget, so it comes after that.
CONTENDERS = ("ours", "unsloth-tuned", "unsloth-default", "ours-small", "trl-tuned", "trl-default")
FLAGS = {
    # No flag does this: the contender turns the replay off.
    "ours-unreplayed": "",
    "ours-padded": "--fast false",
    "ours-15gib": "--max_memory 15GiB",
    "ours-24gib": "--max_memory 24GiB",
    "ours-teacher-4bit-12gib": "--teacher_load_in_4bit true --max_memory 12GiB",
    "ours-torch": "--attention torch_flash",
    # Unsloth gives each expert the whole rank.
    "ours-rank-16": "--lora_expert_r 16",
    "ours-dora": "--use_dora true",
    "ours-embeddings": "--lora_modules_to_save embed_tokens lm_head",
    "ours-lora": "--method lora",
    "ours-fp8": "--frozen_products fp8",
    "ours-lora-fp8": "--method lora --frozen_products fp8",
    "ours-lora-fp8-16gib": "--method lora --frozen_products fp8 --max_memory 16GiB",
    "ours-full": "--method full",
}
# As many sequences as in dpo-long. A cell's fourth part tries others.
_OTHER_OBJECTIVES = {"kto-long": 8, "orpo-long": 4, "grpo-long": 8}
# The rows in a micro-batch without checkpointing. With it, a peer takes the whole step at once.
TUNED_ROWS = {
    "unsloth-tuned": {"sft": 64, "sft-dropout": 32, "dpo-long": 4, "dpo-short": 16, "kto-long": 16, "orpo-long": 8},
    "trl-tuned": {"sft": 32, "distill": 16, "dpo-long": 4, "dpo-short": 8} | _OTHER_OBJECTIVES,
    # Distillation with GKDTrainer, which holds whole logits.
    "trl-gkd-tuned": {"distill": 8},
    # GRPO with transformers' continuous batching.
    "trl-continuous-tuned": _OTHER_OBJECTIVES,
}
# The best size depends on the shape, so these are tried too.
OTHER_ROWS = ("dpo-long:unsloth-tuned:8",)
OTHER_CELLS = (
    *("llama-3-8b:sft-dropout:ours", "llama-3-8b:sft-dropout:unsloth-tuned"),
    *(f"llama-3-8b:{kind}:ours-fp8" for kind in ("sft", "dpo-long", "dpo-short")),
    *("llama-3-8b:sft:ours-lora-fp8", "llama-3-8b:sft:ours-lora-fp8-16gib"),
    "qwen2.5-3b:dpo-long-later:ours",
    *(f"qwen{size}:sft-16:{one}" for size in ("2.5-0.5b", "2.5-3b", "3.5-4b") for one in ("ours", "ours-unreplayed")),
    "qwen2.5-3b:sft-16:unsloth-tuned",
    *("qwen2.5-3b:sft:ours-dora", "qwen2.5-3b:sft:ours-embeddings", "qwen2.5-3b:sft:ours-full"),
    *(f"qwen2.5-3b:{kind}-long:{one}" for kind in ("kto", "orpo") for one in ("ours", "unsloth-tuned", "trl-tuned")),
    *(f"qwen2.5-3b:grpo-long:{one}" for one in ("ours", "trl-tuned", "trl-continuous-tuned", "trl-default")),
    *("qwen2.5-3b:grpo-uneven:ours", "llama-3-8b:grpo-long:ours", "llama-3-8b:grpo-long:ours-15gib"),
    *(f"{shape}:grpo-long:ours" for shape in ("qwen3.5-4b", "gemma-3-4b", "qwen3-30b-a3b-8-layers")),
    *(f"qwen2.5-3b:distill:{one}" for one in ("ours", "ours-24gib", "ours-teacher-4bit-12gib", "trl-tuned")),
    *("gemma-3-4b:sft:ours", "gemma-3-4b:sft:unsloth-tuned:32"),
    *("gemma-3-4b:dpo-long:ours", "gemma-3-4b:dpo-long:unsloth-tuned"),
    *("gemma-4-e4b:sft:ours", "gemma-4-e4b:sft:unsloth-tuned:32"),
    *("qwen3.5-4b:sft:ours", "qwen3.5-4b:sft:ours-lora", "qwen3.5-4b:sft:unsloth-tuned:32"),
    *("qwen3.5-4b:dpo-long:ours", "qwen3.5-4b:dpo-long:unsloth-tuned"),
    *("qwen3-30b-a3b-8-layers:sft:ours-rank-16", "qwen3-30b-a3b-8-layers:sft:unsloth-tuned"),
    *("gpt-oss-20b-8-layers:sft:ours-rank-16", "gpt-oss-20b-8-layers:sft:unsloth-tuned:32"),
    *("qwen3-30b-a3b:sft-2k:ours-24gib", "gpt-oss-20b:sft-2k:ours-15gib", "llama-3-8b:sft-128k:ours-24gib"),
)
# Later cells import their libraries while an earlier one has the GPU.
WAITING = 3


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    kinds = [*map(":".join, itertools.product(("sft", "dpo-long", "dpo-short"), CONTENDERS)), *OTHER_ROWS]
    cells = [f"{shape}:{kind}" for shape in ("llama-3-8b", "qwen2.5-3b") for kind in kinds]
    parser.add_argument("--cells", nargs="+", default=[*cells, *OTHER_CELLS], help="a fourth part sets a peer's rows")
    parser.add_argument("--data", nargs="*", default=[], metavar="WORKLOAD=FILE", help="default: synthetic rows")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--unsloth_path", help="the PYTHONPATH for Unsloth, which pins older libraries")
    parser.add_argument("--work", type=Path, help="keeps the models and each cell's log; default: a temporary folder")
    parser.add_argument("--tflops", type=float, default=670, help="the card's sustained bf16 rate; default: an H100's")
    parser.add_argument("--profile", action="store_true", help="print the kernels of a step after the timed ones")
    parser.add_argument("--output", type=Path, required=True, help="cells that it holds already are kept")
    return parser.parse_args()


def model_of(cell: str, work: Path) -> Path:
    """The folder of the cell's model. It is in 4 bits, unless the cell has another method than QLoRA."""
    shape, _, contender = cell.split(":")[:3]
    return work / (shape + ("--bf16" if "--method" in FLAGS.get(contender, "") else ""))


def teacher_of(cell: str, work: Path) -> Path | None:
    shape = WORKLOADS[cell.split(":")[1]].teacher
    return work / f"{shape}--bf16" if shape else None


class Cell:
    def __init__(self, name: str, options: argparse.Namespace, rows: list[dict], work: Path) -> None:
        self.name, self.rows, self.tflops = name, rows, options.tflops
        self.shape, self.kind, self.contender, *micro_batch = name.split(":")
        self.workload = WORKLOADS[self.kind]
        self.folder = Path(tempfile.mkdtemp(prefix=name.replace(":", "_"), dir=work))
        tuned = self.contender.endswith("tuned")
        ordered = (
            workloads.grouped(self.workload, rows)
            if tuned and self.workload.task in ("dpo", "orpo", "distill")
            else rows
        )
        (self.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ordered))
        whole = self.workload.rows_per_step * self.workload.num_generations
        usual = TUNED_ROWS.get(self.contender, {}).get(self.kind, whole)
        self.micro_batch = int(micro_batch[0]) if micro_batch else usual
        cell = {"contender": self.contender, "tuned": tuned, "micro_batch": self.micro_batch, **vars(self.workload)}
        cell |= {"model": str(model_of(name, work)), "rows": str(self.folder / "rows.jsonl")}
        cell |= {"folder": str(self.folder), "profile": options.profile, "teacher_model": str(teacher_of(name, work))}
        (self.folder / "cell.json").write_text(json.dumps(cell))
        # Each library and shape has its own compiler caches, so its first cell starts cold.
        cache = work / f"cache-{self.contender.split('-')[0]}-{self.shape}"
        self.is_cold = not cache.exists()
        cache.mkdir(exist_ok=True)
        environment = os.environ | {"TRITON_CACHE_DIR": str(cache), "TORCHINDUCTOR_CACHE_DIR": str(cache)}
        if self.contender.startswith("unsloth") and options.unsloth_path:
            environment["PYTHONPATH"] = options.unsloth_path
        self.process = subprocess.Popen(
            [sys.executable, str(Path(__file__).resolve().with_name("contender.py")), str(self.folder / "cell.json")],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            text=True, env=environment, cwd=self.folder,
        )  # fmt: skip
        self.lines: list[tuple[float, str]] = []
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()

    def _read(self) -> None:
        for line in self.process.stdout:
            self.lines.append((time.perf_counter(), line))

    def run(self, results: dict[str, dict]) -> dict:
        flags = FLAGS.get(self.contender, "")
        if self.contender == "ours-small":
            peak = results.get(f"{self.shape}:{self.kind}:unsloth-default", {}).get("peak_memory")
            if peak is None:
                self.process.kill()
                return {"error": "unsloth-default gave no peak memory to stay within"}
            flags = f"--max_memory {peak // 2**20}MiB"
        if self.process.poll() is None:
            print(flags, file=self.process.stdin, flush=True)
        self.process.wait()
        self.reader.join()
        log = "".join(line for _, line in self.lines)
        (self.folder / "log.txt").write_text(log)
        if not (self.folder / "result.json").exists():
            return {"error": "out of memory" if "OutOfMemoryError" in log else log[-2000:]}
        if (self.folder / "profile.txt").exists():
            print((self.folder / "profile.txt").read_text())
        return self._summary(json.loads((self.folder / "result.json").read_text())) | {"flags": flags}

    def _summary(self, result: dict) -> dict:
        steps, rates, shares = result.pop("steps"), [], []
        for window in self.workload.windows[1:]:
            rows = workloads.rows_in(self.workload, self.rows, window)
            seconds = sum(steps[step]["seconds"] for step in window)
            rates.append(workloads.useful_tokens(rows) / seconds)
            if (self.workload.task == "kto" or self.workload.stop_share) and "num_tokens" in steps[0]:
                # KTO shuffles its rows whatever it is told, so the window held others. Uneven answers end early.
                rates[-1] = (steps[window[-1]]["num_tokens"] - steps[window[0] - 1]["num_tokens"]) / seconds
            flops = workloads.least_flops(self.workload, rows, *shapes.matrix_weights(self.shape))
            if self.workload.teacher:
                flops += workloads.teacher_flops(rows, *shapes.matrix_weights(self.workload.teacher))
            shares.append(flops / seconds / (self.tflops * 1e12))
        loaded, stepped = (
            next(at for at, line in self.lines if line.startswith(word)) for word in ("model  ", "step  ")
        )
        if self.workload.task == "grpo":
            gap = "sampling/sampling_logp_difference/mean"
            result["step_seconds"] = [step["seconds"] for step in steps[: self.workload.windows[-1].stop]]
            result["seconds_per_step"] = statistics.median(result["step_seconds"][self.workload.warm_up_steps :])
            result["sampler_gap"] = [step[gap] for step in steps if gap in step]
        return result | {
            "tokens_per_second": statistics.median(rates),
            "windows": rates,
            "share_of_limit": None if self.workload.stop_share else statistics.median(shares),
            "seconds_to_first_step": stepped - loaded,
            "cold_cache": self.is_cold,
            "micro_batch": None if self.contender.startswith("ours") else self.micro_batch,
            "loss": [step["loss"] for step in steps],
            "grad_norm": [step["grad_norm"] for step in steps],
        }


def _build(folder: Path, tokenizer: str) -> subprocess.Popen:
    shape = folder.name.removesuffix("--bf16")
    flags = [] if shape == folder.name else ["--bf16"]
    return subprocess.Popen([sys.executable, shapes.__file__, shape, tokenizer, folder, *flags])


def _runs_of(name: str, options: argparse.Namespace, rows: list[dict], work: Path) -> Iterator[Cell]:
    """A peer compiles for each new shape of batch. So with cold caches its cell runs twice, and the second counts.

    GRPO's steps have one shape, so there the step of warm-up is enough.
    """
    yield (first := Cell(name, options, rows, work))
    if first.is_cold and not first.contender.startswith("ours") and first.workload.task != "grpo":
        yield Cell(name, options, rows, work)


def measure(options: argparse.Namespace, work: Path) -> None:
    results = json.loads(options.output.read_text()) if options.output.exists() else {}
    names = [name for name in options.cells if "tokens_per_second" not in results.get(name, {})]
    folders = {find(name, work) for name in names for find in (model_of, teacher_of)}
    missing = {folder for folder in folders if folder and not (folder / "config.json").exists()}
    builders = [_build(folder, options.tokenizer) for folder in missing]
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer, model_max_length=10**6)
    sources = {kind: Path(path) for kind, path in (pair.split("=", 1) for pair in options.data)}
    used = {kind: WORKLOADS[kind] for kind in (name.split(":")[1] for name in names)}
    # The profiler starts in one step and records the next. Neither is timed.
    rows = {
        kind: workloads.make(one, sources.get(one.data), tokenizer, 2 * options.profile) for kind, one in used.items()
    }
    cells = (cell for name in names for cell in _runs_of(name, options, rows[name.split(":")[1]], work))
    origin = {key: stored.origin()[key] for key in ("commit", "host")}
    queue = list(itertools.islice(cells, WAITING))
    try:
        if any(builder.wait() for builder in builders):
            raise SystemExit("A model could not be built.")
        while queue:
            queue += itertools.islice(cells, 1)
            cell, began = queue[0], time.perf_counter()
            data = sources.get(cell.workload.data, Path("synthetic")).name
            result = results[cell.name] = cell.run(results) | {"data": data} | origin
            queue.pop(0)
            options.output.write_text(json.dumps(results, indent=1) + "\n")
            print(f"{cell.name:<42}{line_of(result)} [{time.perf_counter() - began:.0f} s]", flush=True)
    finally:
        for cell in queue:
            cell.process.kill()


def line_of(result: dict) -> str:
    if "error" in result:
        return result["error"]
    peak, planned = result.get("peak_memory", 0), result["execution"].get("planned_peak_memory")
    plan = f" (planned {planned / peak - 1:+.1%})" if peak and planned else ""
    share = f"{result['share_of_limit']:.0%} of the limit, " if result["share_of_limit"] else ""
    pace = f"{result['seconds_per_step']:.2f} s a step, " if "seconds_per_step" in result else ""
    return (
        f"{pace}{result['tokens_per_second']:7,.0f} tokens/s, {share}"
        f"{peak / 2**30:.2f} GiB{plan}, first step after {result['seconds_to_first_step']:.0f} s, "
        f"loss {result['loss'][0]:.4f} to {result['loss'][-1]:.4f}, gradient norm {result['grad_norm'][0]:.3g}"
    )


if __name__ == "__main__":
    options = arguments()
    with tempfile.TemporaryDirectory() as scratch:
        work = (options.work or Path(scratch)).resolve()
        work.mkdir(parents=True, exist_ok=True)
        measure(options, work)

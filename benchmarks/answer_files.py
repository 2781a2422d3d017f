"""Measures `generate`: its rate beside that of `eval`, and how its time and memory grow with the rows.

    python -m benchmarks.answer_files rate --output generate-rate.json --shape qwen2.5-3b --rows 5000 --new_tokens 96
    python -m benchmarks.answer_files growth --output generate-growth.json --shape tiny --rows 1000 --new_tokens 4

Both take a 4-bit model with random weights and a random adapter, whose answers run to the token limit.
"""

import argparse
import json
import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch

from benchmarks import stored
from benchmarks.generation import WORDS, save_adapter
from benchmarks.speed import shapes
from fa2_recipes import generate
from fa2_recipes.bulk.answerers import Writing
from fa2_recipes.config.opening import OpenFlags
from fa2_recipes.evaluation import held_out, metrics
from fa2_recipes.evaluation.grading import Grader
from fa2_recipes.trained.saved import SavedModel
from fa2_recipes.trained.variants import TUNED, Variants, compute_dtype


def save_rows(path: Path, count: int, words: tuple[int, int]) -> Path:
    rng = random.Random(count)
    with path.open("w") as file:
        for number in range(count):
            text = " ".join(rng.choices(WORDS, k=rng.randint(*words)))
            print(json.dumps({"id": number, "prompt": text, "response": "late"}), file=file)
    return path


def run_generate(adapter: Path, source: Path, limit: int) -> None:
    output = source.with_name(f"answers-{source.name}")
    generate.main(generate.Config(run=str(adapter), data=(str(source),), output=str(output), max_new_tokens=limit))


def rate(adapter: Path, count: int, limit: int) -> dict:
    """Each command's seconds from the file to the result, for one model that is loaded and has recorded its graphs.

    Of `eval` the loss and the base model's answers are left out. `engine` is its generation alone.
    """
    run = SavedModel(OpenFlags(run=str(adapter)))
    variants, seconds = Variants(run, compute_dtype(run, "auto")), {}
    source = save_rows(adapter / "rows.jsonl", count, (50, 250))
    with mock.patch.object(Writing, "variants", variants):
        # The second wave is smaller than the first, as the last of the timed ones is.
        run_generate(adapter, save_rows(adapter / "first.jsonl", min(count, 512 + count % 512), (50, 250)), 17)
        began = time.perf_counter()
        run_generate(adapter, source, limit)
        seconds["generate"] = time.perf_counter() - began

    began = time.perf_counter()
    grader = Grader(variants.tokenizer, held_out.of_data(run, (str(source),)).questions, metrics.load(["exact_match"]))
    prepared = time.perf_counter()
    answers = variants.generate([TUNED], grader.prompts, limit)[TUNED]
    seconds["engine"] = time.perf_counter() - prepared
    grader.grade(answers)
    seconds["eval"] = time.perf_counter() - began

    tokens = sum(len(answer.ids) for answer in answers)
    written = map(json.loads, (adapter / "answers-rows.jsonl").read_bytes().splitlines())
    found = {name: {"seconds": took, "tokens_per_second": tokens / took} for name, took in seconds.items()}
    same = sum(row["answer"] == answer.text for row, answer in zip(written, answers, strict=True))
    return found | {"tokens": tokens, "prompt_tokens": sum(len(one.ids) for one in grader.prompts), "equal": same}


def growth(adapter: Path, count: int, limit: int) -> dict:
    """Each size in a process of its own, which has answered a few rows before, so that no import is timed."""
    found = {}
    for rows in (count, 10 * count):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found[str(rows)] = process.submit(_measured, adapter, rows, limit).result()
    return {"sizes": found}


def _measured(adapter: Path, count: int, limit: int) -> dict:
    run_generate(adapter, save_rows(adapter / f"before-{count}.jsonl", 2, (5, 25)), limit)
    source = save_rows(adapter / f"rows-{count}.jsonl", count, (5, 25))
    began, used = time.perf_counter(), time.process_time()
    run_generate(adapter, source, limit)
    times = {"seconds": time.perf_counter() - began, "cpu_seconds": time.process_time() - used}
    # In a new process `ru_maxrss` begins at the parent's size.
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return times | {"peak_bytes": int(peak.split()[1]) * 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("rate", "growth"))
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--shape", default="qwen2.5-3b", choices=shapes.SHAPES)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--work", type=Path, help="keeps the random model, as for benchmarks.speed")
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--new_tokens", type=int, default=96)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        adapter, base = Path(scratch), (options.work or Path(scratch)).resolve() / options.shape
        if not (base / "tokenizer_config.json").exists():
            shapes.save(options.shape, options.tokenizer, base)
            torch.cuda.empty_cache()
        torch.manual_seed(0)
        save_adapter(base, adapter)
        found = {"rate": rate, "growth": growth}[options.what](adapter, options.rows, options.new_tokens)
    stored.write(
        options.output, {"model": options.shape, "rows": options.rows, "new_tokens": options.new_tokens} | found
    )
    print(json.dumps(found))


if __name__ == "__main__":
    main()

"""Measures how fast `eval` and `chat` generate, with a random adapter of rank 16.

    python -m benchmarks.generation --output generation.json --shape qwen2.5-3b
    python -m benchmarks.generation --output cpu.json --model HuggingFaceTB/SmolLM2-135M-Instruct --data gsm8k.jsonl

The first form takes a 4-bit model of a real shape with random weights, whose answers run to the token limit. The second
answers the `question` of the first rows of a file. It uses only `open_run`, so it can time an earlier release too.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import stored
from benchmarks.speed import shapes
from fa2_recipes import data
from fa2_recipes.batching.sequences import TokenSequence
from fa2_recipes.config.opening import OpenFlags
from fa2_recipes.evaluation import open_run
from fa2_recipes.system import hardware
from fa2_recipes.trained.saved import SavedModel
from fa2_recipes.trained.variants import TUNED, Variants, compute_dtype

WORDS = ("the", "order", "was", "late", "and", "my", "card", "is", "still", "not", "working", "please", "help")


def save_adapter(base: Path, folder: Path) -> None:
    """A random adapter on every linear layer, as the recipes train by default."""
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    with torch.device("meta"):
        skeleton = get_peft_model(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base)), lora)
    weights = get_peft_model_state_dict(skeleton, save_embedding_layers=False)
    save_file(
        {name: 0.01 * torch.randn(one.shape) for name, one in weights.items()}, folder / "adapter_model.safetensors"
    )
    skeleton.peft_config["default"].save_pretrained(folder)


def of_shape(adapter: Path) -> dict:
    """Only the answers' tokens count, though the prompts are read in the same time."""
    run = SavedModel(OpenFlags(run=str(adapter)))
    variants, rng = Variants(run, compute_dtype(run, "auto")), random.Random(0)
    texts = [" ".join(rng.choices(WORDS, k=rng.randint(50, 250))) for _ in range(500)]
    asked = [[{"role": "user", "content": text}] for text in texts]
    prompts = [TokenSequence.of(data.prompt_ids(variants.tokenizer, chat)) for chat in asked]

    def timed(count: int, limit: int) -> dict:
        began = time.perf_counter()
        tokens = sum(len(answer.ids) for answer in variants.generate([TUNED], prompts[:count], limit)[TUNED])
        seconds = time.perf_counter() - began
        return {"rows": count, "tokens": tokens, "seconds": seconds, "tokens_per_second": tokens / seconds}

    read = sum(len(prompt.ids) for prompt in prompts)
    first, chats = timed(1, 2), [timed(1, 128) for _ in range(3)]
    return {
        "seconds_to_first_answer": first["seconds"],
        "chat": chats[0] | {"median_of_three": statistics.median(one["tokens_per_second"] for one in chats)},
        "eval": timed(500, 96) | {"prompt_tokens": read, "peak_memory": hardware.peak_memory()},
        "eval_again": timed(500, 96),
    }


def of_questions(adapter: Path, source: Path, rows: int, limit: int) -> dict:
    questions = [json.loads(line)["question"] for line in source.read_text().splitlines()[:rows]]
    model, began, used = open_run(adapter), time.perf_counter(), time.process_time()
    answers = model.generate(questions, max_new_tokens=limit)
    times = {"seconds": time.perf_counter() - began, "cpu_seconds": time.process_time() - used}
    sizes = {"rows": len(answers), "max_new_tokens": limit, "characters": sum(map(len, answers))}
    return {"data": source.name, "threads": torch.get_num_threads()} | sizes | times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--shape", default="qwen2.5-3b", choices=shapes.SHAPES)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--work", type=Path, help="keeps the random model, as for benchmarks.speed")
    parser.add_argument("--model", help="a trained model, in place of --shape")
    parser.add_argument("--data", type=Path, help="its questions")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--new_tokens", type=int, default=256)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        adapter, base = Path(scratch), options.model or (options.work or Path(scratch)).resolve() / options.shape
        if not options.model and not (base / "tokenizer_config.json").exists():
            shapes.save(options.shape, options.tokenizer, base)
            torch.cuda.empty_cache()
        torch.manual_seed(0)
        save_adapter(base, adapter)
        found = (
            of_questions(adapter, options.data, options.rows, options.new_tokens)
            if options.model
            else of_shape(adapter)
        )
    stored.write(options.output, {"model": options.model or options.shape} | found)
    print(json.dumps(found))


if __name__ == "__main__":
    main()

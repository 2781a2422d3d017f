"""Measures how fast `eval --metric` generates, on a 4-bit model of a real shape with a rank-16 adapter.

    python -m benchmarks.generation --shape qwen2.5-3b --work /tmp/models

The weights are random, so answers run to the token limit. It prints a line of JSON for each measurement.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.speed import shapes
from fa2_recipes import data, hardware, records
from fa2_recipes.config.opening import OpenFlags
from fa2_recipes.evaluation.model import TrainedModel
from fa2_recipes.generation.text import generate
from fa2_recipes.inference.saved import SavedModel
from fa2_recipes.inference.variants import TUNED, Variants, compute_dtype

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


def measure(variants: Variants, counts: list[int], new_tokens: int) -> None:
    rng, tokenizer = random.Random(0), variants.tokenizer
    texts = [" ".join(rng.choices(WORDS, k=rng.randint(50, 250))) for _ in range(max(counts))]
    prompts = [data.prompt_ids(tokenizer, [{"role": "user", "content": text}]) for text in texts]
    with variants.use(TUNED) as model:
        began = time.perf_counter()
        generate(model, tokenizer, prompts[:8], 2)  # Loads the kernels.
        show("warm-up", began)
        for count in counts:
            began = time.perf_counter()
            answers = generate(model, tokenizer, prompts[:count], new_tokens)
            # The prompts are read in this time, but only the answers' tokens count.
            tokens, asked = sum(len(answer.ids) for answer in answers), sum(map(len, prompts[:count]))
            show("tuned model", began, tokens, rows=count, prompt_tokens=asked, peak_memory=hardware.peak_memory())
    # With tokenizing, the loss and the scores, for the base and the tuned model.
    began = time.perf_counter()
    rows = [{"prompt": text, "answer": "billing"} for text in texts]
    models = TrainedModel(variants).evaluate(rows, metric="exact_match", max_new_tokens=new_tokens)["models"]
    tokens = round(len(rows) * sum(figures["answer_tokens"]["value"] for figures in models.values()))
    show("whole eval", began, tokens, rows=len(rows))


def show(what: str, began: float, tokens: int = 0, **more: object) -> None:
    seconds = time.perf_counter() - began
    rate = {"tokens": tokens, "tokens_per_second": round(tokens / seconds)} if tokens else {}
    print(json.dumps({"what": what, "seconds": round(seconds, 2)} | rate | more), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="qwen2.5-3b", choices=shapes.SHAPES)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--work", type=Path, help="keeps the random model, as for benchmarks.speed")
    parser.add_argument(
        "--rows", type=int, nargs="+", default=[500, 128], help="a run holds out 500 at most by default"
    )
    parser.add_argument("--new_tokens", type=int, default=96)
    options = parser.parse_args()
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as adapter:
        base = (options.work or Path(adapter)).resolve() / options.shape
        if not (base / "tokenizer_config.json").exists():
            shapes.save(options.shape, options.tokenizer, base)
            torch.cuda.empty_cache()
        save_adapter(base, Path(adapter))
        show("making the model", began, shape=options.shape, device=hardware.name(), versions=records.versions())
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        began = time.perf_counter()
        run = SavedModel(OpenFlags(run=adapter, model=str(base)))
        variants = Variants(run, compute_dtype(run, "auto"))
        show("loading", began)
        measure(variants, options.rows, options.new_tokens)


if __name__ == "__main__":
    main()

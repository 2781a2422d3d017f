"""Measures whether fp32 adapters change the result of QLoRA DPO.

    python -m benchmarks.adapter_precision --model DIR --data pairs.jsonl --sft_data chats.jsonl --output result.json

One SFT adapter is trained. Stock TRL's DPOTrainer then goes on from it in two ways, which differ in one line: built
inside `precision.fp32_trainable`, or left to round the adapter to bf16. A seed sets the order of the pairs and is the
same for both. Each result is scored on the same held-out pairs, in fp32, against the adapter that it started from.
"""

import itertools
import json
import math
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

# Stock TRL would fetch kernels from the Hub. Read when transformers is imported.
os.environ["USE_HUB_KERNELS"] = "NO"

import datasets
import torch
import transformers
import trl
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn.functional import softplus

from benchmarks import stored
from fa2_recipes import cli, data, precision
from fa2_recipes.batching.steps import row_of
from fa2_recipes.config import DataConfig
from fa2_recipes.data.tokens import IGNORED
from fa2_recipes.evaluation import intervals
from fa2_recipes.evaluation.figures.scorer import totals
from fa2_recipes.execution.forward import Forward
from fa2_recipes.execution.route import ForwardSettings
from fa2_recipes.system import hardware
from fa2_recipes.terminal import console

BETA, MAX_LENGTH, HELD_OUT = 0.1, 512, 0.2
ARMS = ("fp32", "bf16")
FIGURES = ("loss", "margin", "accuracy", "changed")


@dataclass(kw_only=True)
class Config:
    model: str
    """The base model."""
    data: str
    """Preference pairs. A fifth is held out."""
    output: Path
    """The JSON file to write."""
    sft_data: str | None = None
    """Rows for the SFT adapter. Left out: the chosen answers of the training pairs."""
    learning_rates: tuple[float, ...] = (1e-6, 1e-5)
    """TRL's default for DPO, and the recipe's."""
    seeds: int = 3
    """Runs of each arm at each rate."""
    sft_steps: int = 150
    """Optimizer steps of SFT, at a learning rate of 2e-4."""
    dpo_steps: int = -1
    """Optimizer steps of DPO. Default: one pass over the pairs."""
    batch_size: int = 8
    """Rows per optimizer step."""
    processes: int | None = None
    """Runs at a time. Default: three quarters of the cores with a GPU, which they share, and else 1."""


def load(config, adapter=None):
    """The 4-bit base under steps 1 and 2 of the rule, with a new adapter or a stored one."""
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    base = transformers.AutoModelForCausalLM.from_pretrained(
        config.model, dtype=torch.bfloat16, quantization_config=nf4, device_map={"": hardware.device()}
    )
    if adapter:
        model = PeftModel.from_pretrained(base, adapter, is_trainable=True)
    else:
        model = get_peft_model(
            base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        )
    precision.set_compute_dtype(model, torch.bfloat16)
    precision.cast_frozen(model, torch.bfloat16)
    return model


def settings(config, folder, **own):
    usual = dict(
        output_dir=str(folder),
        per_device_train_batch_size=config.batch_size,
        max_length=MAX_LENGTH,
        activation_checkpointing=False,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    return usual | precision.autocast_args(torch.bfloat16) | own


def train(trainer):
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def train_sft(config, pairs, folder):
    if config.sft_data:
        flags = DataConfig(model=config.model, data=(config.sft_data,), max_length=MAX_LENGTH, eval_fraction=0)
        rows = data.prepare(flags, "sft").train.select_columns(["input_ids", "labels"]).to_list()
    else:
        sides = ((row["prompt_ids"], row["chosen_ids"]) for row in pairs.train)
        rows = [{"input_ids": ask + say, "labels": [IGNORED] * len(ask) + say} for ask, say in sides]
    transformers.set_seed(0)
    model = load(config)
    args = trl.SFTConfig(**settings(config, folder, learning_rate=2e-4, max_steps=config.sft_steps))
    with precision.fp32_trainable(model):
        rows = datasets.Dataset.from_list(rows)
        trainer = trl.SFTTrainer(model, args, train_dataset=rows, processing_class=pairs.tokenizer)
    train(trainer)
    model.save_pretrained(folder)


def run_cell(config, adapter, tokenizer, texts, held_out, rate, seed, arm):
    model = load(config, adapter)
    own = dict(learning_rate=rate, seed=seed, beta=BETA, max_steps=config.dpo_steps, num_train_epochs=1)
    args, rows = trl.DPOConfig(**settings(config, adapter / "dpo", **own)), datasets.Dataset.from_list(texts)
    with precision.fp32_trainable(model) if arm == "fp32" else nullcontext():
        trainer = trl.DPOTrainer(model, args=args, train_dataset=rows, processing_class=tokenizer)
    start = {name: weight.detach().clone() for name, weight in model.named_parameters() if weight.requires_grad}
    train(trainer)
    end = {name: model.get_parameter(name).detach() for name in start}

    # A fresh model, since the trainer has put autocast around this one.
    judge = load(config, adapter).eval()
    precision.set_compute_dtype(judge, torch.float32)
    precision.cast_frozen(judge, torch.float32)
    before, after = (preferences(judge, weights, held_out) for weights in (start, end))
    margins = BETA * (after - before)
    return {
        "learning_rate": rate,
        "seed": seed,
        "arm": arm,
        "adapter_dtype": str(next(iter(end.values())).dtype),
        "steps": trainer.state.global_step,
        "loss": float(softplus(-margins).mean()),
        "margin": float(margins.mean()),
        "accuracy": float((margins > 0).double().mean()),
        "changed": sum(int((start[name] != end[name]).sum()) for name in start) / sum(map(torch.numel, end.values())),
    }


@torch.no_grad()
def preferences(model, weights, rows):
    """For each pair, the chosen answer's log-probability less the rejected one's."""
    for name, weight in weights.items():
        model.get_parameter(name).copy_(weight)
    sums = totals(Forward(model, torch.float32, ForwardSettings(fast=False)), list(map(row_of, rows)))
    chosen, rejected = torch.tensor(sums, dtype=torch.float64).view(-1, 2).T
    return chosen - rejected


def summarize(cells, rate):
    """Each arm's means, and the difference between the arms, paired by seed, with its 95% interval."""
    arms = {arm: [cell for cell in cells if (cell["learning_rate"], cell["arm"]) == (rate, arm)] for arm in ARMS}
    means = {arm: {name: fmean(cell[name] for cell in some) for name in FIGURES} for arm, some in arms.items()}
    paired = list(zip(*arms.values(), strict=True))
    gaps = {name: intervals.mean([fp32[name] - bf16[name] for fp32, bf16 in paired]) for name in FIGURES}
    return {"learning_rate": rate, **means, "fp32_minus_bf16": gaps}


def be_quiet():
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()


def main(config):
    began = time.perf_counter()
    be_quiet()
    grid = list(itertools.product(config.learning_rates, range(config.seeds), ARMS))
    count = config.processes or (max(os.cpu_count() * 3 // 4, 1) if hardware.device().type == "cuda" else 1)
    count, spawn = min(count, len(grid)), multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(count, spawn, be_quiet) as pool:
        # The workers start now, and import their libraries while the SFT adapter trains.
        for _ in range(count):
            pool.submit(be_quiet)
        flags = DataConfig(model=config.model, data=(config.data,), max_length=MAX_LENGTH, eval_fraction=HELD_OUT)
        pairs = data.prepare(flags, "dpo")
        train_sft(config, pairs, Path(folder))
        console.say("sft", f"done after {time.perf_counter() - began:.0f} s")
        parts = ("prompt", "chosen", "rejected")
        texts = [{part: pairs.tokenizer.decode(row[f"{part}_ids"]) for part in parts} for row in pairs.train]
        shared = (config, Path(folder), pairs.tokenizer, texts, pairs.eval.to_list())
        cells = []
        for future in [pool.submit(run_cell, *shared, *cell) for cell in grid]:
            cells.append(future.result())
            console.say("dpo", json.dumps(cells[-1]))

    summary = [summarize(cells, rate) for rate in config.learning_rates]
    result = {
        "settings": {name: value for name, value in asdict(config).items() if name != "output"},
        "pairs": {"train": len(pairs.train), "held_out": len(pairs.eval)},
        "seconds": math.ceil(time.perf_counter() - began),
        "summary": summary,
        "cells": cells,
    }
    stored.write(config.output, result)
    rows = [(one["learning_rate"], arm, *(f"{one[arm][n]:.4g}" for n in FIGURES)) for one in summary for arm in ARMS]
    console.table("Held-out pairs, mean over the seeds", ("learning rate", "adapter", *FIGURES), rows, stderr=False)


if __name__ == "__main__":
    cli.run(main, Config)

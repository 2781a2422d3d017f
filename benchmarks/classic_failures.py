"""Reproduces the classic precision failures on stock TRL, and runs the same jobs with the recipes.

    python -m benchmarks.classic_failures --output failures.json

It makes its own small Llama and rows, and downloads nothing. A case that needs a GPU is not run without one.
"""

import importlib.util
import json
import math
import os
import random
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

# Stock TRL would fetch kernels from the Hub. Read when transformers is imported.
os.environ["USE_HUB_KERNELS"] = "NO"

import torch
import trl
from datasets import Dataset
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    LlamaConfig,
    PreTrainedTokenizerFast,
    PrinterCallback,
)

from benchmarks import stored
from fa2_recipes import cli, dpo, sft
from fa2_recipes.errors import RecipeError, first_line
from fa2_recipes.stored import records
from fa2_recipes.system import hardware
from fa2_recipes.terminal import console

STEPS, BATCH = 10, 4
# Under this share of changed values, most of the training was lost.
LOST = 0.5
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


@dataclass(kw_only=True)
class Config:
    output: Path
    """The JSON file to write."""


class Jobs:
    """One model in bf16, as most are published, and sums to train it on."""

    def __init__(self, folder):
        self.folder, self.model = folder, folder / "model"
        self.on_gpu = hardware.device().type == "cuda"
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        backend.add_special_tokens(["<|end|>", "<|pad|>", "<|user|>", "<|assistant|>"])
        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=backend, eos_token="<|end|>", pad_token="<|pad|>", chat_template=TEMPLATE
        )
        shape = dict(hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4)
        ids = dict(
            bos_token_id=None, eos_token_id=self.tokenizer.eos_token_id, pad_token_id=self.tokenizer.pad_token_id
        )
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(self.tokenizer), **shape, **ids))
        model.to(torch.bfloat16).save_pretrained(self.model)
        self.tokenizer.save_pretrained(self.model)

        sums = [divmod(number, 100) for number in random.Random(0).sample(range(10_000), STEPS * BATCH + 8)]
        pairs = [
            {
                "prompt": [{"role": "user", "content": f"What is {a} plus {b}?"}],
                "chosen": [{"role": "assistant", "content": f"The sum is {a + b}."}],
                "rejected": [{"role": "assistant", "content": f"No idea, maybe {a}."}],
            }
            for a, b in sums
        ]
        self.rows = {"dpo": pairs, "sft": [{"prompt": row["prompt"], "completion": row["chosen"]} for row in pairs]}
        for task, rows in self.rows.items():
            for part, some in (("train", rows[8:]), ("eval", rows[:8])):
                (folder / f"{task}-{part}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in some))

    def load(self, dtype, **options):
        return AutoModelForCausalLM.from_pretrained(
            self.model, dtype=dtype, device_map={"": hardware.device()}, **options
        )

    def stock(self, task, model, learning_rate, ref_model=None, **settings):
        """TRL's trainer as it comes."""
        trainer, config = (trl.SFTTrainer, trl.SFTConfig) if task == "sft" else (trl.DPOTrainer, trl.DPOConfig)
        args = config(
            output_dir=str(self.folder / "stock"),
            per_device_train_batch_size=BATCH,
            max_steps=STEPS,
            learning_rate=learning_rate,
            lr_scheduler_type="constant",
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
            use_cpu=not self.on_gpu,
            **settings,
        )
        built = trainer(
            model=model,
            args=args,
            train_dataset=Dataset.from_list(self.rows[task][8:]),
            eval_dataset=Dataset.from_list(self.rows[task][:8]),
            processing_class=self.tokenizer,
            **({"ref_model": ref_model} if ref_model else {}),
        )
        built.remove_callback(PrinterCallback)
        return built

    def ours(self, task, learning_rate, **flags):
        """Runs a recipe. Returns its folder, its weights and what it recorded."""
        recipe, output = sft if task == "sft" else dpo, Path(tempfile.mkdtemp(dir=self.folder))
        recipe.main(
            recipe.Config(
                model=str(self.model),
                data=(str(self.folder / f"{task}-train.jsonl"),),
                eval_data=(str(self.folder / f"{task}-eval.jsonl"),),
                output_dir=str(output),
                batch_size=BATCH,
                max_steps=STEPS,
                learning_rate=learning_rate,
                trainer_args=("lr_scheduler_type=constant", "warmup_steps=0"),
                **{"precision": "bf16"} | flags,
            )
        )
        record, (file,) = records.read_run(output), output.glob("*model.safetensors")
        results, weights = record["results"], load_file(file)
        facts = {
            "precision": results["precision"],
            "attention": results["execution"]["attention"],
            "not_finite": not_finite(weights),
            "held_out_loss": [results[when]["eval_loss"] for when in ("eval_before", "eval_after")],
        }
        return output, weights, facts


def not_finite(weights):
    return sum(int((~weight.isfinite()).sum()) for weight in weights.values()) / sum(map(torch.numel, weights.values()))


def changed(before, after, part):
    """The share of values that differ, among the weights whose name holds `part`."""
    names = [name for name in before if part in name]
    count = sum(int((before[name].float() != after[name].float().cpu()).sum()) for name in names)
    return count / sum(before[name].numel() for name in names)


def error_of(action):
    try:
        action()
    except (RuntimeError, ValueError) as error:
        return f"{type(error).__name__}: {first_line(error)}"
    return None


def learnt(facts):
    return not facts["not_finite"] and facts["held_out_loss"][1] < facts["held_out_loss"][0]


def fp32_reaches_flash_attention(jobs):
    """Full DPO with fp32 weights, bf16=True and flash_attention_2, evaluated before it trains."""
    if not jobs.on_gpu or importlib.util.find_spec("flash_attn") is None:
        return {"not_run": "needs a GPU and flash-attn"}
    policy, reference = (jobs.load(torch.float32, attn_implementation="flash_attention_2") for _ in range(2))
    trainer = jobs.stock("dpo", policy, 1e-5, ref_model=reference, bf16=True)
    error = error_of(lambda: (trainer.evaluate(), trainer.train()))
    *_, ours = jobs.ours("dpo", 1e-5, method="full", attention="flash_attn")
    return {
        "stock": {"error": error},
        "ours": ours,
        "reproduced": "fp16 and bf16" in str(error),
        "mended": learnt(ours),
    }


def pure_fp16_turns_to_nan(jobs):
    """Full SFT with fp16 weights, no autocast and adamw_torch."""
    trainer = jobs.stock("sft", jobs.load(torch.float16), 2e-5, bf16=False, optim="adamw_torch")
    stock = {"error": error_of(trainer.train), "not_finite": not_finite(trainer.model.state_dict())}
    stock["logged_losses"] = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    # Loss scaling needs a GPU.
    *_, ours = jobs.ours("sft", 2e-5, method="full", precision="fp16" if jobs.on_gpu else "bf16")
    return {"stock": stock, "ours": ours, "reproduced": stock["not_finite"] > 0, "mended": learnt(ours)}


def pure_bf16_loses_updates(jobs):
    """Full SFT with bf16 weights, at a learning rate of 5e-6."""
    start = load_file(jobs.model / "model.safetensors")
    trainer = jobs.stock("sft", jobs.load(torch.bfloat16), 5e-6, bf16=True)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    stock = {"held_out_loss": [before, trainer.evaluate()["eval_loss"]]}
    stock["changed"] = changed(start, trainer.model.state_dict(), ".layers.")
    _, weights, ours = jobs.ours("sft", 5e-6, method="full")
    ours["changed"] = changed(start, weights, ".layers.")
    mended = learnt(ours) and ours["changed"] > LOST
    return {"stock": stock, "ours": ours, "reproduced": stock["changed"] < LOST, "mended": mended}


def bf16_adapters_in_dpo(jobs):
    """QLoRA DPO from an SFT adapter, at TRL's default learning rate of 1e-6."""
    adapter, start, _ = jobs.ours("sft", 1e-3)
    nf4 = dict(bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=torch.bfloat16)
    base = jobs.load(torch.bfloat16, quantization_config=BitsAndBytesConfig(load_in_4bit=True, **nf4))
    trainer = jobs.stock("dpo", PeftModel.from_pretrained(base, adapter, is_trainable=True), 1e-6, bf16=True)
    # After the constructor, so that its rounding does not count as training.
    rounded = {name: weight.cpu().clone() for name, weight in get_peft_model_state_dict(trainer.model).items()}
    trainer.train()
    stock = {"adapter_dtype": str(next(iter(rounded.values())).dtype)}
    _, weights, ours = jobs.ours("dpo", 1e-6, adapter=str(adapter))
    for part in ("lora_A", "lora_B"):
        stock[f"changed_{part}"] = changed(rounded, get_peft_model_state_dict(trainer.model), part)
        ours[f"changed_{part}"] = changed(start, weights, part)
    mended = min(ours["changed_lora_A"], ours["changed_lora_B"]) > LOST
    return {"stock": stock, "ours": ours, "reproduced": stock["changed_lora_A"] < LOST, "mended": mended}


def fp16_weights_under_the_scaler(jobs):
    """Full SFT with fp16 weights and fp16=True."""
    if not jobs.on_gpu:
        return {"not_run": "needs a GPU"}
    error = error_of(jobs.stock("sft", jobs.load(torch.float16), 2e-5, bf16=False, fp16=True).train)
    *_, ours = jobs.ours("sft", 2e-5, method="full", precision="fp16")
    return {"stock": {"error": error}, "ours": ours, "reproduced": "unscale" in str(error), "mended": learnt(ours)}


CASES = (
    fp32_reaches_flash_attention,
    pure_fp16_turns_to_nan,
    pure_bf16_loses_updates,
    bf16_adapters_in_dpo,
    fp16_weights_under_the_scaler,
)


def main(config):
    began = time.perf_counter()
    result = {"steps": STEPS, "batch_size": BATCH, "cases": {}}
    with tempfile.TemporaryDirectory() as folder:
        jobs = Jobs(Path(folder))
        for case in CASES:
            try:
                outcome = case(jobs)
            except (RecipeError, RuntimeError, ImportError) as error:
                outcome = {"broke": f"{type(error).__name__}: {error}"}
            result["cases"][case.__name__] = {"job": case.__doc__} | outcome
            result["seconds"] = math.ceil(time.perf_counter() - began)
            stored.write(config.output, result)
    cases = result["cases"]
    rows = [
        (name, case.get("reproduced", ""), case.get("mended", ""), case.get("not_run") or case.get("broke", ""))
        for name, case in cases.items()
    ]
    console.table("Classic failures", ("case", "fails on stock TRL", "succeeds here", ""), rows, stderr=False)
    if not all(case.get("not_run") or case.get("mended") for case in cases.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    cli.run(main, Config)

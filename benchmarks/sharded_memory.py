"""Each process's peak memory while a sharded model of 1B weights is loaded and saved. Needs Linux, and no GPU.

    python benchmarks/sharded_memory.py --make big-model
    torchrun --nproc_per_node 4 benchmarks/sharded_memory.py --model big-model --strategy fsdp --method lora \
        --data fa2_recipes/data/samples/sft.jsonl --batch_size 4 --eval_fraction 0 --max_steps 1 --save_steps 1

It takes the flags of `sft`. Give a higher --max_steps afterwards to measure the reading of the checkpoint too.
The peak is the kernel's high-water mark of resident memory, mapped files included, which is reset before each phase,
after the memory that the training step has freed is returned to the system.
"""

import functools
import gc
import importlib
import re
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from trl import SFTConfig

from fa2_recipes import cli, data, models, precision, sft
from fa2_recipes.fast import SFTTrainer
from fa2_recipes.parallel import sharding
from fa2_recipes.runs import Run
from fa2_recipes.system import hardware, processes
from fa2_recipes.terminal import console
from fa2_recipes.training.loop import Outcome

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = dict(hidden_size=2048, intermediate_size=5632, num_hidden_layers=18, num_attention_heads=32)
peaks = {}


@dataclass(kw_only=True)
class Config(sft.Config):
    made_up_gradients: bool = False
    """Skips the forward and backward passes, which need more memory than loading and saving. Give --fast false too."""


def made_up_step(trainer, model, inputs, *_):
    trainer.set_mode(model, training=True)
    for weight in trainer.model.parameters():
        weight.grad = torch.ones_like(weight) if weight.requires_grad else None
    trainer.outcome = Outcome(inputs["rows"], loss=1.0)
    trainer.report({"num_tokens": 0})
    return torch.ones(())


def make(folder):
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    config = LlamaConfig(vocab_size=len(tokenizer), num_key_value_heads=4, **SHAPE)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@contextmanager
def phase(name):
    hardware.trim_heap()
    Path("/proc/self/clear_refs").write_text("5")
    yield
    peaks[name] = max(peaks.get(name, 0), status("VmHWM"))


def local_bytes(tensor):
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else getattr(tensor, "ds_tensor", tensor)
    return tensor.numel() * tensor.element_size()


def training_state_bytes(trainer):
    """This process's optimizer state. ZeRO also keeps fp32 masters and gradients beside the modules' weights."""
    optimizer = trainer.optimizer
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    tensors = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    if trainer.strategy.owns_gradients:
        tensors += 2 * [weight for group in optimizer.param_groups for weight in group["params"]]
    return sum(map(local_bytes, tensors))


def main(config):
    rows = data.prepare(config, "sft")
    with Run(config, "sft", rows) as run:
        dtype = precision.choose(config.precision)
        settings = run.settings(SFTConfig, learning_rate=1e-3) | precision.autocast_args(dtype)
        if config.strategy.startswith("zero"):
            importlib.import_module("deepspeed")
        gc.collect()
        baseline = status("VmRSS")
        with phase("loading"):
            model = models.load(config, dtype)
            precision.set_compute_dtype(model, dtype)
            precision.cast_frozen(model, dtype)
            with precision.fp32_trainable(model):
                arguments = dict(train_dataset=rows.train, processing_class=rows.tokenizer, recipe=config)
                trainer = SFTTrainer(model, SFTConfig(**settings), **arguments)
        sizes = [sum(map(local_bytes, weights)) for weights in sharding.units(model).values()]
        layer, shard = max(sizes[:-1]), sum(sizes) / processes.count()
        trainer.strategy.wrap = phase("loading")(trainer.strategy.wrap)
        trainer.strategy.wrap_optimizer = phase("loading")(trainer.strategy.wrap_optimizer)
        trainer.strategy.restore = phase("reading a checkpoint")(trainer.strategy.restore)
        trainer._save_checkpoint = phase("writing a checkpoint")(trainer._save_checkpoint)
        if config.made_up_gradients:
            trainer.training_step = functools.partial(made_up_step, trainer)
            # The memory plan would count the passes.
            hardware.available_memory = lambda: 2**40
        run.train(trainer)
        with phase("saving the model"):
            run.save(trainer)
        table = []
        for name, peak in peaks.items():
            held = shard + (0 if name == "loading" else training_state_bytes(trainer))
            ratio, *figures = max(processes.gather((peak / (held + 2 * layer + baseline), peak, held, layer, baseline)))
            table.append((name, *(f"{figure / 2**30:.2f}" for figure in figures), f"{ratio:.2f}"))
        header = ("phase", "peak", "shard", "a layer", "baseline", "peak / (shard + 2 layers + baseline)")
        console.table("The worst process, in GiB", header, table)


if __name__ == "__main__":
    make(sys.argv[2]) if sys.argv[1:2] == ["--make"] else cli.run(main, Config)

"""Trains one contender on one cell, in a process of its own. The driver starts it with the cell's JSON file.

It waits for a line on standard input before each of its two phases: a few small steps that compile the kernels, and the
steps that are timed.
"""

import functools
import gc
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.speed.contender import LORA, RATES, TARGETS, _profile_step

# Trains on a file for one epoch, given the rows of a step and of a micro-batch. Returns what the result should keep.
Train = Callable[[str, int, int | None], dict]


def ours(cell: dict) -> Train:
    from fa2_recipes import cli, dpo, runs, sft
    from fa2_recipes.stored import records

    recipe = {"sft": sft, "dpo": dpo}[cell["task"]]
    runs.Run.save = lambda *_: None
    sys.stdin.readline()

    def train(rows: str, rows_per_step: int, _: int | None) -> dict:
        folder = Path(f"run-{rows_per_step}")
        options = {"model": cell["model"], "data": rows, "output_dir": folder, "eval_fraction": 0}
        options |= {"batch_size": rows_per_step, "learning_rate": RATES[cell["task"]], "method": "qlora"}
        # The warm-up shares the card with the other cells.
        options |= {"max_memory": "8GiB"} if rows == cell["warm_up_rows"] else {}
        flags = [word for name, value in options.items() for word in (f"--{name}", str(value))]
        flags += ["--trainer_args", "train_sampling_strategy=sequential", "lr_scheduler_type=constant"]
        cli.run(recipe.main, recipe.Config, [*flags, "warmup_steps=0", "save_strategy=no"])
        losses = [step["loss"] for step in records.read_metrics(folder) if "loss" in step]
        return {"loss": losses, "execution": records.read_run(folder)["results"]["execution"]}

    return train


def peer(cell: dict) -> Train:
    os.environ |= {"USE_HUB_KERNELS": "NO", "UNSLOTH_FUSED_PREFERENCE_LOSS": "1"}
    is_unsloth = cell["contender"] == "unsloth"
    if is_unsloth:
        import unsloth  # noqa: F401
    import datasets
    import torch
    import trl

    trainer_class, config_class = (getattr(trl, cell["task"].upper() + kind) for kind in ("Trainer", "Config"))
    sys.stdin.readline()
    model, processor, extra = (_unsloth_model if is_unsloth else _trl_model)(cell)
    settings = extra.pop("config", {})

    def train(rows: str, rows_per_step: int, micro_batch: int) -> dict:
        lines = [json.loads(line) for line in Path(rows).read_text().splitlines()]
        lines = [line | {"images": [str(Path(rows).with_name(name)) for name in line["images"]]} for line in lines]
        dataset = datasets.Dataset.from_list(lines).cast_column("images", datasets.List(datasets.Image()))
        args = config_class(
            output_dir=".",
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=rows_per_step // micro_batch,
            gradient_checkpointing=False,
            dataloader_num_workers=cell["workers"],
            train_sampling_strategy="sequential",
            max_length=None,
            learning_rate=RATES[cell["task"]],
            lr_scheduler_type="constant",
            warmup_steps=0,
            num_train_epochs=1,
            optim="adamw_torch_fused",
            bf16=True,
            use_cpu=not torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **settings,
        )
        trainer = trainer_class(model=model, args=args, train_dataset=dataset, processing_class=processor, **extra)
        # DPO copies a given adapter as its reference. Without the copy, that pass skips LoRA, as with a new adapter.
        if "ref" in model.peft_config:
            model.delete_adapter("ref")
        trainer.train()
        trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
        in_text = sum("language_model" in name for name in trained)
        attention = {part: getattr(model.config, part)._attn_implementation for part in model.config.sub_configs}
        losses = [float(entry["loss"]) for entry in trainer.state.log_history if "loss" in entry]
        return {"loss": losses, "execution": {"attention": attention, "trained": len(trained), "in_text": in_text}}

    return train


def _unsloth_model(cell: dict) -> tuple:
    from unsloth import FastVisionModel
    from unsloth.trainer import UnslothVisionDataCollator

    model, processor = FastVisionModel.from_pretrained(
        cell["model"], max_seq_length=4096, load_in_4bit=True, use_gradient_checkpointing=False
    )
    model = FastVisionModel.get_peft_model(
        model, **LORA, finetune_vision_layers=False, use_gradient_checkpointing=False
    )
    FastVisionModel.for_training(model, use_gradient_checkpointing=False)
    if cell["task"] != "sft":
        return model, processor, {}
    # By default its collator shrinks the images, which would leave it less work than the others have.
    collator = UnslothVisionDataCollator(model, processor, resize="max")
    config = {"remove_unused_columns": False, "dataset_kwargs": {"skip_prepare_dataset": True}}
    return model, processor, {"data_collator": collator, "config": config}


def _trl_model(cell: dict) -> tuple:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from transformers.utils import is_flash_attn_2_available

    model = AutoModelForImageTextToText.from_pretrained(
        cell["model"],
        dtype=torch.bfloat16,
        device_map={"": "cuda" if torch.cuda.is_available() else "cpu"},
        attn_implementation="flash_attention_2" if is_flash_attn_2_available() else "sdpa",
    )
    if torch.cuda.is_available():
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model=model, fused_linear_cross_entropy=False, rope=False)
    lora = LoraConfig(**LORA, target_modules=rf".*language_model.*\.({'|'.join(TARGETS)})", task_type="CAUSAL_LM")
    return get_peft_model(model, lora), AutoProcessor.from_pretrained(cell["model"]), {}


def _widen_flash_attn() -> None:
    """Sends the head sizes that a slim build of flash-attn lacks to the same kernel inside PyTorch.

    Qwen's tower has heads of 80. Without this a peer would attend to its windows one at a time.
    """
    import flash_attn
    from torch.nn.attention.varlen import varlen_attn

    slim = flash_attn.flash_attn_varlen_func

    @functools.wraps(slim)
    def widened(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
        layout = (cu_seqlens_q, cu_seqlens_k, int(max_seqlen_q), int(max_seqlen_k))
        if q.size(-1) in (64, 128):
            return slim(q, k, v, *layout, **options)
        assert not options.get("causal")
        return varlen_attn(q, k, v, *layout, scale=options.get("softmax_scale"))

    flash_attn.flash_attn_varlen_func = widened


def _timed(train: Train, cell: dict, micro_batch: int | None) -> dict:
    """What `train` returns, with the seconds from its start to the end of each optimizer step."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    began, ends = time.perf_counter(), []
    hook = register_optimizer_step_post_hook(lambda *_: ends.append(time.perf_counter() - began))
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    try:
        result = train(cell["rows"], cell["rows_per_step"], micro_batch)
        # Ours first tries its optimizer on other weights.
        result["step_ends"] = ends[-len(result["loss"]) :]
    except torch.OutOfMemoryError:
        result = {"error": "out of memory"}
    hook.remove()
    if torch.cuda.is_available():
        result |= {"peak_memory": torch.cuda.max_memory_allocated()}
    names = ("torch", "triton", "transformers", "trl", "peft", "bitsandbytes", "flash_attn", "unsloth", "fa2_recipes")
    versions = {name: str(module.__version__) for name in names if (module := sys.modules.get(name))}
    return result | {"micro_batch": micro_batch, "versions": versions}


def _free_memory() -> None:
    import torch

    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    cell = json.loads(Path(sys.argv[1]).read_text())
    if cell["slim_flash_attn"] and "gemma" in cell["shape"]:
        # Its heads of 256 and 72 are both missing.
        sys.path[:] = [folder for folder in sys.path if not Path(folder, "flash_attn").is_dir()]
    elif cell["slim_flash_attn"] and cell["contender"] != "ours":
        _widen_flash_attn()
    train = (ours if cell["contender"] == "ours" else peer)(cell)
    train(cell["warm_up_rows"], 2, 2)
    _free_memory()
    Path("ready").touch()
    sys.stdin.readline()
    if cell["profile"]:
        # The step that follows the timed ones, and the optimizer's trial before them.
        _profile_step(cell["steps"] + 2, Path("profile.txt"))
    for micro_batch in (sizes := cell["micro_batches"]):
        result = _timed(train, cell, micro_batch)
        with Path("results.jsonl").open("a") as results:
            print(json.dumps(result), file=results)
        if "error" in result and micro_batch == sizes[-1] and (micro_batch or 1) > 1:
            sizes.append(micro_batch // 2)
        _free_memory()


if __name__ == "__main__":
    main()
    # The next cell is waiting for the GPU, and the libraries take seconds to wind down.
    sys.stdout.flush()
    os._exit(0)

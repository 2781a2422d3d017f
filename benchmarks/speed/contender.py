"""Trains one contender on one cell, in a process of its own. The driver starts it with the cell's JSON file.

It imports its libraries, waits for a line on standard input, and only then takes the GPU.
"""

import importlib
import json
import os
import sys
import time
from pathlib import Path

LORA = {"r": 16, "lora_alpha": 32}
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
# Those of a gated delta net.
TARGETS += ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"]
RATES = {"sft": 2e-4, "distill": 2e-4} | dict.fromkeys(("dpo", "kto", "orpo", "grpo"), 1e-6)


def reward(completion_ids: list[list[int]], **_) -> list[float]:
    """Takes no time, and differs within a group."""
    return [float(sum(ids) % 7) for ids in completion_ids]


def _group_settings(cell: dict) -> dict:
    return {"num_generations": cell["num_generations"], "max_completion_length": cell["answer_tokens"]}


def ours(cell: dict) -> dict:
    from fa2_recipes import (
        cli,
        distill,
        dpo,
        grpo,
        kto,
        runs,
        sft,
    )
    from fa2_recipes.stored import records

    if cell["contender"] == "ours-unreplayed":
        importlib.import_module("fa2_recipes.execution.replay").MOST_WORK = 0
    flags = sys.stdin.readline().split()
    recipe = {"sft": sft, "dpo": dpo, "orpo": dpo, "kto": kto, "grpo": grpo, "distill": distill}[cell["task"]]
    folder = Path(cell["folder"], "run")
    rows = [json.loads(line) for line in Path(cell["rows"]).read_text().split("\n") if line]
    source = Path(cell["folder"], "data.jsonl")
    source.write_text("".join(json.dumps({k: v for k, v in row.items() if k != "ids"}) + "\n" for row in rows))
    options = {"model": cell["model"], "data": source, "output_dir": folder, "eval_fraction": 0}
    options |= {
        "batch_size": cell["rows_per_step"] * cell["num_generations"],
        "max_length": cell["max_length"],
        "learning_rate": RATES[cell["task"]],
        "lora_dropout": cell["lora_dropout"],
    }
    own = {"orpo": {"loss_type": "orpo"}, "grpo": {"reward": f"{__file__}:reward", **_group_settings(cell)}}
    own["distill"] = {"teacher": cell["teacher_model"]}
    options |= own.get(cell["task"], {})
    if cell["profile"]:
        _profile_step(len(rows) // cell["rows_per_step"], Path(cell["folder"], "profile.txt"))
    flags += [word for name, value in options.items() for word in (f"--{name}", str(value))]
    flags += ["--trainer_args", "train_sampling_strategy=sequential", "lr_scheduler_type=constant", "warmup_steps=0"]
    # Saving a full run would take longer than the steps that are timed.
    flags.append("save_strategy=no")
    runs.Run.save = lambda *_: None
    sampling = _time_sampling(cell["stop_share"]) if cell["task"] == "grpo" else []
    cli.run(recipe.main, recipe.Config, flags)
    result = {"steps": records.read_metrics(folder), "execution": records.read_run(folder)["results"]["execution"]}
    return result | ({"sampling_seconds": sampling} if sampling else {})


def _time_sampling(stop_share: float) -> list[float]:
    """The list gets the seconds that each step samples for. The last `stop_share` of the vocabulary ends an answer."""
    from fa2_recipes.objectives import rollouts

    seconds, generate = [], rollouts.generate

    def timed(engine, *args, **options):
        model, began = engine.forward.base, time.perf_counter()
        if size := int(stop_share * model.config.vocab_size):
            model.generation_config.eos_token_id = list(range(model.config.vocab_size - size, model.config.vocab_size))
        answers = generate(engine, *args, **options)
        seconds.append(time.perf_counter() - began)
        return answers

    rollouts.generate = timed
    return seconds


def _profile_step(number: int, target: Path) -> None:
    """Writes the GPU time of each kernel in one step."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    kind = torch.profiler.ProfilerActivity.CUDA if torch.cuda.is_available() else torch.profiler.ProfilerActivity.CPU
    profiler, times = torch.profiler.profile(activities=[kind]), []

    def after_step(*_) -> None:
        times.append(time.perf_counter())
        if len(times) == number - 1:
            profiler.start()
        elif len(times) == number:
            profiler.stop()
            kernels = sorted(profiler.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
            lines = [f"{one.self_device_time_total / 1e3:7.1f} ms {one.count:5} {one.key[:110]}" for one in kernels]
            busy = sum(kernel.self_device_time_total for kernel in kernels) / 1e3
            head = f"The GPU is busy for {busy:.0f} ms. The step before took {1e3 * (times[-2] - times[-3]):.0f} ms."
            target.write_text("\n".join([head, *lines[:60]]))

    register_optimizer_step_post_hook(after_step)


def peer(cell: dict) -> dict:
    is_unsloth = cell["contender"].startswith("unsloth")
    os.environ |= {"USE_HUB_KERNELS": "NO", "UNSLOTH_FUSED_PREFERENCE_LOSS": "1"}
    if is_unsloth:
        import unsloth  # noqa: F401
    import torch
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    task = cell["task"].upper()
    if cell["teacher"]:
        import trl_distillation

        trainer_class, config_class = trl_distillation.classes(cell)
    else:
        home = trl if hasattr(trl, f"{task}Trainer") else importlib.import_module(f"trl.experimental.{cell['task']}")
        trainer_class, config_class = (getattr(home, task + kind) for kind in ("Trainer", "Config"))
    sys.stdin.readline()
    model, tokenizer, extra = (_unsloth_model if is_unsloth else _trl_model)(cell)
    print("model      loaded", file=sys.stderr, flush=True)
    rows = [json.loads(line) for line in Path(cell["rows"]).read_text().split("\n") if line]
    if cell["task"] in ("sft", "distill"):
        rows = [{"input_ids": p + a, "labels": [-100] * len(p) + a} for p, a in (row["ids"] for row in rows)]
    own = {"max_length": cell["max_length"]}
    if cell["task"] == "grpo":
        own, extra["reward_funcs"] = _group_settings(cell) | {"shuffle_dataset": False}, reward
        own |= {"use_transformers_continuous_batching": True} if "continuous" in cell["contender"] else {}
    if cell["teacher"]:
        own, more = trl_distillation.settings(cell, model)
        extra |= more
    steps = []

    class Clock(TrainerCallback):
        def on_train_begin(self, *_, **__):
            self.since = time.perf_counter()

        def on_log(self, args, state, control, logs, **_):
            if "loss" in logs:
                now = time.perf_counter()
                names = (name for name in ("loss", "grad_norm", "num_tokens") if name in logs)
                steps.append({name: float(logs[name]) for name in names} | {"seconds": now - self.since})
                self.since = now
                print(f"step       {state.global_step}/{state.max_steps}", file=sys.stderr, flush=True)

    args = config_class(
        output_dir=cell["folder"],
        per_device_train_batch_size=cell["micro_batch"],
        gradient_accumulation_steps=cell["rows_per_step"] * cell["num_generations"] // cell["micro_batch"],
        gradient_checkpointing=not cell["tuned"],
        train_sampling_strategy="sequential",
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
        **own | extra.pop("config", {}),
    )
    dataset = Dataset.from_list([{name: value for name, value in row.items() if name != "ids"} for row in rows])
    trainer = trainer_class(model=model, args=args, train_dataset=dataset, processing_class=tokenizer, **extra)
    trainer.add_callback(Clock())
    trainer.train()
    return {"steps": steps, "execution": {"padding_free": bool(getattr(trainer.args, "padding_free", False))}}


def _unsloth_model(cell: dict) -> tuple:
    from unsloth import FastLanguageModel

    checkpointing = False if cell["tuned"] else "unsloth"
    model, tokenizer = FastLanguageModel.from_pretrained(
        cell["model"], max_seq_length=cell["max_length"], load_in_4bit=True, use_gradient_checkpointing=checkpointing
    )
    model = FastLanguageModel.get_peft_model(
        model,
        **LORA,
        lora_dropout=cell["lora_dropout"],
        target_modules=TARGETS,
        use_gradient_checkpointing=checkpointing,
    )
    return model, tokenizer, {}


def _trl_model(cell: dict) -> tuple:
    import torch
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(
        cell["model"],
        dtype=torch.bfloat16,
        device_map={"": "cuda" if torch.cuda.is_available() else "cpu"},
        attn_implementation="flash_attention_2" if cell["tuned"] else "sdpa",
    )
    extra = {
        "peft_config": LoraConfig(
            **LORA, lora_dropout=cell["lora_dropout"], target_modules=TARGETS, task_type="CAUSAL_LM"
        )
    }
    if cell["tuned"]:
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model=model, fused_linear_cross_entropy=False)
        if cell["task"] == "sft":
            extra["config"] = {"padding_free": True, "max_length": None}
    return model, AutoTokenizer.from_pretrained(cell["model"]), extra


def main() -> None:
    cell = json.loads(Path(sys.argv[1]).read_text())
    result = (ours if cell["contender"].startswith("ours") else peer)(cell)
    import torch

    if torch.cuda.is_available():
        result |= {"peak_memory": torch.cuda.max_memory_allocated(), "peak_reserved": torch.cuda.max_memory_reserved()}
        # Each retry gives cached memory back to the driver, which can stall a run under a tight budget.
        result["allocator_retries"] = torch.cuda.memory_stats()["num_alloc_retries"]
        result["device"] = torch.cuda.get_device_name()
    names = ("torch", "triton", "transformers", "trl", "peft", "bitsandbytes", "flash_attn", "unsloth", "fa2_recipes")
    result["versions"] = {name: str(sys.modules[name].__version__) for name in names if name in sys.modules}
    Path(cell["folder"], "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
    # The next cell is waiting for the GPU, and the libraries take seconds to wind down.
    sys.stdout.flush()
    os._exit(0)

"""Times GRPO's step on episodes with a tool, beside its step on plain answers of as many sampled tokens.

    python -m benchmarks.episodes --output episodes.json --shape qwen2.5-3b

A step has 8 long prompts with 8 answers each. An episode has 4 turns, and between two of them a tool sleeps and returns
text. Random weights never write a call, so each turn runs to its limit, is parsed, and then counts as a call.
"""

import argparse
import gc
import json
import statistics
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

TURNS, TOOL_SECONDS, TOOL_TOKENS, WARM_UP_STEPS = 4, 0.1, 50, 2


def search(words: str) -> str:
    """Searches.

    Args:
        words: What to look for.
    """
    time.sleep(TOOL_SECONDS)
    return "the" + " answer" * (TOOL_TOKENS - 1)


def reward(completion_ids: list[list[int]], **_) -> list[float]:
    """Takes no time, and differs within a group."""
    return [float(sum(ids) % 7) for ids in completion_ids]


def _clocked(method, spent: Counter, name: str):
    """`method`, which adds its seconds to `spent[name]`, with those of the work that it queues on a GPU."""
    import torch

    def clocked(*args):
        began, result = time.perf_counter(), method(*args)
        if torch.cuda.is_available():
            torch.cuda.current_stream().synchronize()
        spent[name] += time.perf_counter() - began
        return result

    return clocked


def timed(folder: Path, flags: dict) -> dict:
    """The medians of one run's steps after the warm-up."""
    from fa2_recipes import cli, grpo, runs
    from fa2_recipes.config.trl_fields import SAMPLER_GAP
    from fa2_recipes.generation.runner import Runner
    from fa2_recipes.inspection.architecture import overridden
    from fa2_recipes.objectives.rollouts import RolloutLoop
    from fa2_recipes.rollouts.hosting import ToolCall
    from fa2_recipes.rollouts.replies import ReplyReader
    from fa2_recipes.rollouts.stages import Stage
    from fa2_recipes.stored import records

    sampling, groups, read, spent, parts = [], RolloutLoop.groups, ReplyReader.read, Counter(), []

    def timed_groups(trainer, prompts):
        began, found = time.perf_counter(), groups(trainer, prompts)
        sampling.append(time.perf_counter() - began)
        parts.append(dict(spent))
        spent.clear()
        return found

    def calling(reader, ids, begun, tools):
        message, calls = read(reader, ids, begun, tools)
        is_probe = tools[0]["function"]["name"] != search.__name__
        return message, calls if is_probe else [ToolCall(search.__name__, {"words": "it"})]

    words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
    words += ["--output_dir", str(folder), "--trainer_args", "train_sampling_strategy=sequential", "save_strategy=no"]
    changes = (RolloutLoop, "groups", timed_groups), (ReplyReader, "read", calling), (runs.Run, "save", lambda *_: None)
    clocks = {"reading": (Runner, "read"), "decoding": (Runner, "decode"), "waiting": (Stage, "receive")}
    changes += tuple((*place, _clocked(getattr(*place), spent, name)) for name, place in clocks.items())
    with overridden(*changes):
        grpo.main(cli.parse(grpo.Config, words))
    gc.collect()
    steps = [step for step in records.read_metrics(folder) if "loss" in step]
    names = {"seconds": "seconds", "sampled_tokens": "completions/mean_length", "gap": f"{SAMPLER_GAP}/mean"}
    names |= {"turns": "episodes/turns", "calls": "tools/call_frequency"} if "tools" in flags else {}
    return {name: statistics.median(step[key] for step in steps[WARM_UP_STEPS:]) for name, key in names.items()} | {
        "sampling_seconds": statistics.median(sampling[WARM_UP_STEPS:]),
        "sampling_parts": {name: statistics.median(one[name] for one in parts[WARM_UP_STEPS:]) for name in parts[-1]},
        "step_seconds": [step["seconds"] for step in steps],
    }


def main() -> None:
    # Imported here, since the process that runs the tool imports this file too.
    from transformers import AutoTokenizer
    from trl.chat_template_utils import qwen2_5_chat_template

    from benchmarks import stored
    from benchmarks.speed import shapes, workloads

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--shape", default="qwen2.5-3b", choices=shapes.SHAPES)
    parser.add_argument("--workload", default="grpo-long", choices=("grpo-long", "grpo-tiny"))
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--work", type=Path, help="keeps the random model, as for benchmarks.speed")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    workload = replace(workloads.WORKLOADS[options.workload], warm_up_steps=options.steps - workloads.WINDOWS)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        base = (options.work or scratch).resolve() / options.shape
        if not (base / "tokenizer_config.json").exists():
            shapes.save(options.shape, options.tokenizer, base)
        rows = workloads.make(workload, None, AutoTokenizer.from_pretrained(base))
        (scratch / "rows.jsonl").write_text("".join(json.dumps({"prompt": row["prompt"]}) + "\n" for row in rows))
        (scratch / "template.jinja").write_text(qwen2_5_chat_template)
        flags = {"model": base, "data": scratch / "rows.jsonl", "chat_template": scratch / "template.jinja"}
        flags |= {"reward": f"{__file__}:reward", "eval_fraction": 0, "learning_rate": 1e-6, "max_refills": 0}
        flags |= {"num_generations": workload.num_generations, "max_steps": options.steps}
        flags["batch_size"] = workload.rows_per_step * workload.num_generations
        tokens = workload.answer_tokens
        plain = timed(scratch / "plain", flags | {"max_completion_length": tokens})
        flags |= {"tools": f"{__file__}:search", "max_tool_calling_iterations": TURNS - 1}
        # The template writes some 30 tokens around each result.
        flags |= {
            "max_turn_length": tokens // TURNS,
            "max_completion_length": tokens + (TURNS - 1) * (TOOL_TOKENS + 30),
        }
        episodes = timed(scratch / "episodes", flags)
    found = {"plain": plain, "episodes": episodes, "ratio": episodes["seconds"] / plain["seconds"]}
    stored.write(options.output, {"model": options.shape, "workload": options.workload} | found)
    print(json.dumps(found))


if __name__ == "__main__":
    main()

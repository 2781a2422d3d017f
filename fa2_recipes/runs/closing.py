"""What a run says of itself: its figures for run.json, and its closing lines."""

import shlex
from pathlib import Path
from typing import Any

from fa2_recipes.config import recipes
from fa2_recipes.config.episode_flags import words_of
from fa2_recipes.config.method import METHODS
from fa2_recipes.execution import memory
from fa2_recipes.reporting import groups
from fa2_recipes.reporting.page import NAME as REPORT
from fa2_recipes.runs.progress import held_out
from fa2_recipes.stored import records
from fa2_recipes.system import hardware
from fa2_recipes.terminal import console

# A run of this many steps or fewer has hardly begun to learn.
_HANDFUL = 10


def status(folder: Path) -> str:
    """That of a run that has taken all its steps: "finished", or "untrained" if none had a gradient."""
    return "untrained" if groups.trained_nothing(records.read_metrics(folder)) else "finished"


def figures(folder: Path, best: dict[str, Any] | None) -> dict[str, Any]:
    """The `results` that follow from metrics.jsonl. `best` names the step whose weights are saved, if not the last."""
    entries = records.read_metrics(folder)
    steps, evaluations = ([entry for entry in entries if name in entry] for name in ("loss", "eval_loss"))
    evaluations = [entry for entry in evaluations if not best or entry["step"] <= best["step"]]
    seconds = sum(entry["seconds"] for entry in steps)
    return {
        "steps": len(steps),
        "seconds": seconds,
        "tokens_per_second": steps[-1]["num_tokens"] / seconds if steps else None,
        "peak_memory": hardware.peak_memory(),
        "loss": steps[-1]["loss"] if steps else None,
        "eval_before": evaluations[0] if evaluations and evaluations[0]["step"] == 0 else None,
        "eval_after": evaluations[-1] if evaluations and evaluations[-1]["step"] > 0 else None,
    }


def show(folder: Path, record: dict[str, Any]) -> None:
    results, method, quoted = record["results"], METHODS[record["config"]["method"]], shlex.quote(str(folder))
    steps = "1 step" if results["steps"] == 1 else f"{results['steps']:,} steps"
    speed = f"{steps} in {results['seconds']:,.0f} s, {results['tokens_per_second'] or 0:,.0f} tokens/s"
    peak = f", at most {memory.gib(results['peak_memory'])}" if results["peak_memory"] else ""
    if record["status"] == "untrained":
        kept = f"{folder} holds the weights that the run began with."
        upload = " It is not uploaded." if record["config"].get("push_to_hub") else ""
        console.alert("the run trained nothing", f"{groups.NOTHING_TRAINED} Then add --overwrite.", kept + upload)
        return
    console.say("finished", f"{speed}{peak}; saved in {folder}", "bold green")
    if results["eval_before"] and results["eval_after"]:
        before, after = (held_out(results[name], results["metrics"]) for name in ("eval_before", "eval_after"))
        console.say("held out", f"before: {before}; after: {after}")
    hardware.check_gpu()
    if results["steps"] <= _HANDFUL:
        fix = "Add rows, or raise --num_train_epochs or --max_steps"
        console.say("note", f"only {steps}, which is probably too few to learn much. {fix}", "bold yellow")
    rewards = record["config"].get("reward")
    metric = f" --metric {shlex.join(rewards)}" if rewards else ""
    equipped = "".join(f" {shlex.quote(word)}" for word in words_of(record["config"]))
    rows = "" if record["data"]["eval"] else " --data NEW_ROWS"
    console.say("next", f"python -m fa2_recipes.eval --run {quoted}{rows}{metric}{equipped}")
    console.say("or", f"open {shlex.quote(str(folder / REPORT))}")
    if (objective := recipes.recorded(record)).head.writes_text:
        console.say("or", f"python -m fa2_recipes.chat --run {quoted}{equipped}")
    if objective.rows == "sft" and objective.head.writes_text:
        start = f"--adapter {quoted}" if method.has_adapter else f"--model {quoted} --method {method.name}"
        console.say("or", f"python -m fa2_recipes.dpo {start} --data PAIRS")

"""python -m benchmarks.speed.chart RESULTS.json CHART.png. Needs matplotlib."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

SHAPES = {"llama-3-8b": "Llama-3-8B shape", "qwen2.5-3b": "Qwen2.5-3B shape"}
# A label, the workload, and the two contenders.
GROUPS = (
    ("SFT, 64 rows a step", "sft", "ours", "unsloth-tuned"),
    ("DPO, long prompts", "dpo-long", "ours", "unsloth-tuned"),
    ("DPO, short prompts", "dpo-short", "ours", "unsloth-tuned"),
    ("SFT, little memory", "sft", "ours-small", "unsloth-default"),
    ("DPO, little memory", "dpo-long", "ours-small", "unsloth-default"),
)


def best(results: dict, cell: str) -> float:
    """The highest rate of `cell` over the micro-batch sizes that were tried."""
    return max(
        found.get("tokens_per_second", 0) for name, found in results.items() if f"{name}:".startswith(f"{cell}:")
    )


def main(source: Path, target: Path) -> None:
    results = json.loads(source.read_text())
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, (shape, title) in zip(figure.subplots(1, 2, sharey=True), SHAPES.items(), strict=True):
        ours, theirs = ([best(results, f"{shape}:{g[1]}:{g[side]}") for g in GROUPS] for side in (2, 3))
        places = range(len(GROUPS))
        bars = axes.barh([place - 0.2 for place in places], ours, 0.38, color="#1f6feb", label="fa2_recipes")
        axes.barh([place + 0.2 for place in places], theirs, 0.38, color="#adb5bd", label="Unsloth")
        axes.bar_label(bars, [f"{a / b:.2f} times" for a, b in zip(ours, theirs, strict=True)], padding=4)
        axes.set(title=title, xlabel="useful tokens/s", xlim=(0, 1.25 * max(ours)), ylim=(len(GROUPS) - 0.5, -0.5))
        axes.set_yticks(places, [label for label, *_ in GROUPS])
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(target, dpi=110)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

"""Rows a second of QLoRA with one image in each row, beside Unsloth and TRL, in a first epoch with decoding included.

    python -m benchmarks.images --output images.json --unsloth_path /path/to/its/site-packages

Each cell is SHAPE:TASK:CONTENDER and runs in a process of its own. The cells compile their kernels side by side, and
are then timed one at a time. Where Unsloth fails, TRL takes its place. docs/speed.md has the method.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks import stored
from benchmarks.images import rows as image_rows
from benchmarks.images.rows import WORKLOADS

ROOT = Path(__file__).resolve().parents[2]
# The rows or pairs that a peer takes at once, without checkpointing. The fastest counts.
MICRO_BATCHES = {"sft": [16, 8], "dpo": [8, 4]}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cells = itertools.product(("qwen2.5-vl-3b", "gemma-3-4b"), WORKLOADS, ("unsloth", "ours"))
    parser.add_argument("--cells", nargs="+", default=[*map(":".join, cells)], help="more parts set a peer's rows")
    parser.add_argument("--sides", nargs=2, type=int, default=[448, 896], help="the least and most pixels of a side")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--unsloth_path", help="the PYTHONPATH for Unsloth, which pins older libraries")
    parser.add_argument("--workers", type=int, default=8, help="the processes of a peer's data loader")
    slim = "flash-attn was built for heads of 64 and 128 only, and has an entry of its own in PYTHONPATH"
    parser.add_argument("--slim_flash_attn", action="store_true", help=slim)
    parser.add_argument("--patience", type=float, default=900, help="the seconds that the cells may warm up for")
    parser.add_argument("--profile", action="store_true", help="print the kernels of one more step of ours")
    parser.add_argument("--work", type=Path, help="keeps the models and each cell's log; default: a temporary folder")
    parser.add_argument("--output", type=Path, required=True, help="cells that it holds already are kept")
    return parser.parse_args()


class Cell:
    def __init__(self, name: str, options: argparse.Namespace, rows: dict[str, list[dict]], work: Path) -> None:
        shape, task, contender, *sizes = name.split(":")
        self.name, self.contender, self.workload = f"{shape}:{task}:{contender}", contender, WORKLOADS[task]
        self.folder = Path(tempfile.mkdtemp(prefix=f"{shape}_{task}_{contender}", dir=work))
        is_ours, per_step, timed = contender == "ours", self.workload.rows_per_step, rows[task]
        timed = timed if is_ours else image_rows.grouped(self.workload, timed, by_area="qwen" in shape)
        profile = options.profile and is_ours
        cell = {"shape": shape, "task": task, "contender": contender, "model": str(work / shape), "profile": profile}
        cell |= {"rows_per_step": per_step, "steps": len(timed) // per_step, "workers": options.workers}
        cell |= {"micro_batches": [None] if is_ours else [*map(int, sizes)] or MICRO_BATCHES[task]}
        files = {"rows": timed + timed[: per_step * profile], "warm_up_rows": rows[task][:6]}
        cell |= {key: image_rows.write(work / f"{self.folder.name}-{key}.jsonl", some) for key, some in files.items()}
        (self.folder / "cell.json").write_text(json.dumps(cell | {"slim_flash_attn": options.slim_flash_attn}))
        libraries = options.unsloth_path if contender == "unsloth" else os.environ.get("PYTHONPATH")
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, (str(ROOT), libraries)))}
        with (self.folder / "log.txt").open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.images.trainee", "cell.json"],
                stdin=subprocess.PIPE, stdout=log, stderr=log, text=True, env=environment, cwd=self.folder,
            )  # fmt: skip

    @property
    def is_ready(self) -> bool:
        return (self.folder / "ready").exists()

    def go_on(self) -> None:
        if self.process.poll() is None:
            print(file=self.process.stdin, flush=True)

    def run(self) -> dict:
        """Times the cell, and gives the result of its fastest micro-batch."""
        self.go_on()
        self.process.wait()
        file = self.folder / "results.jsonl"
        tries = [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []
        finished = [self._with_rates(one) for one in tries if "error" not in one]
        if not finished:
            return {"error": tries[0]["error"] if tries else (self.folder / "log.txt").read_text()[-2500:]}
        if (self.folder / "profile.txt").exists():
            print((self.folder / "profile.txt").read_text())
        tried = {one["micro_batch"]: one.get("error") for one in tries}
        tried |= {one["micro_batch"]: one["rows_per_second"] for one in finished}
        return max(finished, key=lambda one: one["rows_per_second"]) | {"tried": tried}

    def _with_rates(self, result: dict) -> dict:
        ends, per_step = result["step_ends"], self.workload.rows_per_step
        rates = [len(one) * per_step / (ends[one[-1]] - ends[one[0] - 1]) for one in self.workload.windows[1:]]
        return result | {"rows_per_second": statistics.median(rates), "windows": rates, "rows_per_step": per_step}


def _warm_up(cells: list[Cell], seconds: float) -> None:
    """Lets the cells compile side by side, and ends those that take longer than `seconds`."""
    deadline, waiting = time.monotonic() + seconds, cells
    for cell in cells:
        cell.go_on()
    while waiting and time.monotonic() < deadline:
        time.sleep(0.2)
        waiting = [cell for cell in waiting if not cell.is_ready and cell.process.poll() is None]
    for cell in waiting:
        cell.process.kill()
        cell.process.wait()


def measure(names: list[str], options: argparse.Namespace, work: Path) -> dict[str, dict]:
    """Times those of the cells `names` that the output does not hold yet. Returns all that it holds then."""
    results = json.loads(options.output.read_text()) if options.output.exists() else {}
    names = [name for name in names if "windows" not in results.get(":".join(name.split(":")[:3]), {})]
    shapes = {name.split(":")[0] for name in names}
    builders = [
        subprocess.Popen([sys.executable, "-m", "benchmarks.images.models", shape, options.tokenizer, work / shape])
        for shape in shapes
        if not (work / shape / "processor_config.json").exists()
    ]
    tokenizer, began = AutoTokenizer.from_pretrained(options.tokenizer), time.perf_counter()
    tasks = {name.split(":")[1] for name in names}
    rows = {task: image_rows.make(WORKLOADS[task], tokenizer, options.sides, work) for task in tasks}
    cells = [Cell(name, options, rows, work) for name in names]
    try:
        if any(builder.wait() for builder in builders):
            raise SystemExit("A model could not be built.")
        _warm_up(cells, options.patience)
        print(f"Warm after {time.perf_counter() - began:.0f} s.", flush=True)
        origin = {key: stored.origin()[key] for key in ("commit", "host", "device")} | {"sides": options.sides}
        # A peer keeps its model on the card while it waits, so ours come last, and plan for the whole card.
        for cell in sorted(cells, key=lambda cell: cell.contender == "ours"):
            result = results[cell.name] = cell.run() | origin
            options.output.write_text(json.dumps(results, indent=1) + "\n")
            print(f"{cell.name:<28}{_line_of(result)} [{time.perf_counter() - began:.0f} s]", flush=True)
    finally:
        for cell in cells:
            cell.process.kill()
    return results


def _line_of(result: dict) -> str:
    if "error" in result:
        return result["error"]
    windows = ", ".join(f"{rate:.1f}" for rate in result["windows"])
    return (
        f"{result['rows_per_second']:.1f} rows/s ({windows}), {result.get('peak_memory', 0) / 2**30:.1f} GiB, "
        f"micro-batch {result['micro_batch']}, loss {result['loss'][0]:.4f} to {result['loss'][-1]:.4f}"
    )


if __name__ == "__main__":
    options = arguments()
    with tempfile.TemporaryDirectory() as scratch:
        work = (options.work or Path(scratch)).resolve()
        work.mkdir(parents=True, exist_ok=True)
        results = measure(options.cells, options, work)
        failed = [name for name in options.cells if "error" in results[":".join(name.split(":")[:3])]]
        if spares := [name.replace(":unsloth", ":trl") for name in failed if ":unsloth" in name]:
            measure(spares, options, work)

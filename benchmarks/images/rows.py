"""The rows that every contender trains on: a JPEG image of its own, a question, and one answer or two."""

import json
import random
from pathlib import Path

import numpy as np
from PIL import Image
from transformers import PreTrainedTokenizerBase

from benchmarks.speed import workloads
from benchmarks.speed.workloads import Workload

WORKLOADS = {
    "sft": Workload("sft", "images", 16, 30, 60, steps_per_window=2),
    "dpo": Workload("dpo", "images", 8, 30, 60, steps_per_window=2),
}


def make(workload: Workload, tokenizer: PreTrainedTokenizerBase, sides: list[int], folder: Path) -> list[dict]:
    """Saves the images in `folder`. Each side has between `sides[0]` and `sides[1]` pixels."""
    rng, rows = random.Random(0), workloads.make(workload, None, tokenizer)
    for number, row in enumerate(rows):
        row["size"] = [rng.randint(*sides), rng.randint(*sides)]
        row["images"] = [f"{workload.task}-{number}.jpg"]
        _photo(*row["size"], seed=number).save(folder / row["images"][0], quality=90)
    return rows


def write(path: Path, rows: list[dict]) -> str:
    """Writes the rows with each message as a list of parts, which every contender reads."""

    def parts(column: str, message: dict) -> dict:
        image = [{"type": "image"}] if column == "prompt" else []
        return message | {"content": [*image, {"type": "text", "text": message["content"]}]}

    columns = [name for name in rows[0] if name not in ("ids", "size", "images")]
    lines = ({"images": row["images"]} | {name: [parts(name, *row[name])] for name in columns} for row in rows)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return str(path)


def grouped(workload: Workload, rows: list[dict], by_area: bool) -> list[dict]:
    """Each window's rows by their tokens, so that a peer's padded batches hold little padding."""

    def tokens(row: dict) -> float:
        return workloads.width(row) + by_area * row["size"][0] * row["size"][1] / 28**2

    windows = (workloads.rows_in(workload, rows, steps) for steps in workload.windows)
    return [row for window in windows for row in sorted(window, key=tokens, reverse=True)]


def _photo(width: int, height: int, seed: int) -> Image.Image:
    """Smooth colours under a fine grain. As a JPEG it has about as many bytes for each pixel as a photo."""
    rng = np.random.default_rng(seed)
    colours = Image.fromarray(rng.integers(32, 224, (24, 24, 3), np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(colours) + rng.integers(0, 24, (height, width, 1), np.uint8))

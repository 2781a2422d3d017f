"""Prints the smallest memory budget that `plan` accepts for each shape and method, as in docs/models.md.

    python -m benchmarks.least_memory

It counts, and so needs no weights and no GPU.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoConfig

from benchmarks import stored
from benchmarks.speed.shapes import SHAPES
from fa2_recipes import sft
from fa2_recipes.config.recipes import SFT
from fa2_recipes.execution import memory, route
from fa2_recipes.models.loading import trainable_skeleton

METHODS = ("qlora", "lora", "full")


def count(shape: str, tokens: int) -> dict:
    """The number of weights, the path, and the least GiB for each method."""
    ids = [[first] * tokens for first in range(2)]
    rows, objective = (
        Dataset.from_dict({"input_ids": ids, "labels": ids, "length": [tokens] * 2}),
        SFT,
    )
    sizes = {}
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model(**SHAPES[shape]).save_pretrained(folder)
        for method in METHODS:
            config = sft.Config(model=folder, method=method)
            model = trainable_skeleton(config)
            way = route.choose(model, route.ForwardSettings.of(config, objective))
            least = memory.least(*memory.needs(model, config, objective, way, torch.bfloat16, [rows], processes=1))
            sizes[method] = round(least / 2**30, 1)
    return {"weights": model.num_parameters(), "path": way.path} | sizes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--shapes", nargs="+", default=[shape for shape in SHAPES if "tiny" not in shape], choices=SHAPES
    )
    parser.add_argument("--tokens", type=int, default=2048, help="the length of each row")
    parser.add_argument("--output", type=Path, help="a JSON file for the result")
    options, shapes = parser.parse_args(), {}
    for shape in options.shapes:
        shapes[shape] = count(shape, options.tokens)
        print(shape, shapes[shape], flush=True)
    if options.output:
        stored.write(options.output, {"tokens": options.tokens, "shapes": shapes})

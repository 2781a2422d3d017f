"""Run by torchrun: several runs in one set of processes, since starting them takes longer than a run."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import tiny
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from fa2_recipes import processes, records
from fa2_recipes.errors import RecipeError
from fa2_recipes.runs import Run


def rewound(folder, copy, step):
    """A copy of a finished run, as a kill just after `step`'s checkpoint would have left it."""
    later = [path.name for path in Path(folder).glob("checkpoint-*") if path.name != f"checkpoint-{step}"]
    shutil.copytree(
        folder,
        copy,
        ignore=lambda parent, _: (
            [*later, "adapter_model.safetensors", "model.safetensors"] * (Path(parent) == Path(folder))
        ),
    )
    records.write_run(Path(copy), records.read_run(Path(copy)) | {"status": "running"})


def main(jobs):
    dist.init_process_group(processes.backend())
    save, seen = Run.save, {}

    def save_and_look(run, trainer):
        weights = dict(trainer.model.named_parameters())
        seen["sharded"] = sum(isinstance(w, DTensor) or hasattr(w, "ds_id") for w in weights.values()) / len(weights)
        seen["wrapper"] = type(trainer.model_wrapped).__name__
        save(run, trainer)

    Run.save = save_and_look
    for job in jobs:
        folder = job["flags"]["output_dir"]
        seen.clear()
        if "resumes" in job and dist.get_rank() == 0:
            rewound(job["resumes"], folder, 2)
        dist.barrier()
        try:
            tiny.run(importlib.import_module(job["recipe"]), **job["flags"])
        except RecipeError as error:
            seen["error"] = str(error)
        Path(f"{folder}.{dist.get_rank()}.json").write_text(json.dumps(seen))
        torch.cuda.empty_cache()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))

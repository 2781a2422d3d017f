"""Several runs in one set of processes, since starting those takes longer than a run. `launch` starts them."""

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
import tiny
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback

from fa2_recipes.errors import Stopped
from fa2_recipes.parallel import files
from fa2_recipes.runs import Run
from fa2_recipes.stored import records
from fa2_recipes.system import processes


def torchrun(count, *words):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", str(count), "--rdzv_backend", "c10d"]
    command += ["--rdzv_endpoint", "127.0.0.1:0", "--local_addr", "127.0.0.1", *words]
    # On its first use, DeepSpeed compiles an extension for minutes, with the ninja beside this Python.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return subprocess.run(command, capture_output=True, text=True, timeout=1200, env=os.environ | {"PATH": path})


def launch(folder, jobs, count):
    """Runs `jobs` in `folder`. Each has a `recipe` and its `flags`.

    With `resumes`, it goes on from step 2 of that finished run. With `stop`, the last process alone gets SIGTERM in
    that step.
    """
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    ended = torchrun(count, __file__, folder / "jobs.json")
    assert ended.returncode == 0, ended.stderr[-6000:]


def seen_by(rank, output_dir):
    """What one process noted of a job."""
    return json.loads(Path(f"{output_dir}.{rank}.json").read_text())


def needs_deepspeed(strategy):
    if strategy.startswith("zero") and importlib.util.find_spec("deepspeed") is None:
        if os.environ.get("FA2_REQUIRE_DEEPSPEED"):
            pytest.fail("DeepSpeed is not installed")
        pytest.skip("needs DeepSpeed")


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


def share_held(model):
    """The bytes of weights that this process holds, over those of the whole model."""
    tensors = [*model.parameters(), *(weight.own_rows for weight in model.parameters() if hasattr(weight, "own_rows"))]
    held = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    return sum(held.values()) / sum(weight.nbytes for weight in model.parameters())


def run_job(job):
    train, save, seen = Run.train, Run.save, {}

    class Stop(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step + 1 == job.get("stop") and processes.rank() == processes.count() - 1:
                os.kill(os.getpid(), signal.SIGTERM)

    def look_and_train(run, trainer):
        seen["share_loaded"] = share_held(trainer.model)
        trainer.add_callback(Stop())
        train(run, trainer)

    def save_and_look(run, trainer):
        weights = dict(trainer.model.named_parameters())
        seen["sharded"] = sum(isinstance(w, DTensor) or hasattr(w, "ds_id") for w in weights.values()) / len(weights)
        seen["wrapper"] = type(trainer.model_wrapped).__name__
        save(run, trainer)

    if "resumes" in job and dist.get_rank() == 0:
        rewound(job["resumes"], job["flags"]["output_dir"], 2)
    dist.barrier()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Run, "train", look_and_train)
        patch.setattr(Run, "save", save_and_look)
        patch.setattr(files, "PIECE_BYTES", job.get("piece_bytes", files.PIECE_BYTES))
        try:
            tiny.run(importlib.import_module(job["recipe"]), **job["flags"])
        except Stopped as stop:
            seen["stopped"] = str(stop)
    Path(f"{job['flags']['output_dir']}.{dist.get_rank()}.json").write_text(json.dumps(seen))
    torch.cuda.empty_cache()


if __name__ == "__main__":
    dist.init_process_group(processes.backend())
    for job in json.loads(Path(sys.argv[1]).read_text()):
        with chdir(job.get("folder", Path(sys.argv[1]).parent)):
            run_job(job)
    processes.leave()

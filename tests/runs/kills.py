"""PYTHONPATH=tests python tests/runs/kills.py FOLDER KILLS

Kills SFT, and DPO from its adapter, at seeded moments, and restarts them.

Each attempt is a fork, so that the libraries are imported once. Half of the kills wait for a save to be under way.
"""

import os
import random
import signal
import sys
import time
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "TOKENIZERS_PARALLELISM": "false"}

import tiny
import trl

from fa2_recipes import cli, dpo, sft


def start(recipe, flags):
    if (child := os.fork()) == 0:
        code = 1
        try:
            os.dup2(os.open(f"{flags['output_dir']}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
            cli.run(recipe.main, recipe.Config, tiny.argv(**flags))
            code = 0
        finally:
            os._exit(code)
    return child


def finish(recipe, flags):
    assert os.waitpid(start(recipe, flags), 0)[1] == 0, Path(f"{flags['output_dir']}.log").read_text()[-2000:]
    return tiny.Finished(flags["output_dir"])


def kill(recipe, flags, rng, in_save):
    """Returns whether a checkpoint was left half written."""
    folder, began = flags["output_dir"], time.time()
    child = start(recipe, flags)
    watched = folder / (".staging" if in_save else "metrics.jsonl")
    while True:
        assert os.waitpid(child, os.WNOHANG)[0] == 0, "the run ended before it was killed"
        try:
            if watched.stat().st_mtime > began:
                break
        except FileNotFoundError:
            pass
        time.sleep(0.001)
    time.sleep(rng.uniform(0, 0.02 if in_save else 0.3))
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    return in_save and watched.exists()


def main(folder, kills):
    assert trl.SFTTrainer and trl.DPOTrainer
    rng = random.Random(0)
    model = tiny.save_model(folder / "model")
    for recipe, task, more in ((sft, "sft", dict(lora_dropout=0.1)), (dpo, "dpo", dict(adapter=folder / "sft-whole"))):
        flags = dict(model=model, data=tiny.save_rows(folder / f"{task}.jsonl", task), batch_size=6, save_steps=2)
        flags |= dict(max_steps=10 + 6 * kills, learning_rate=1e-3, eval_fraction=0.2, **more)
        whole = finish(recipe, flags | dict(output_dir=folder / f"{task}-whole"))
        flags["output_dir"] = folder / f"{task}-killed"
        torn = sum(kill(recipe, flags, rng, in_save=index % 2 == 1) for index in range(kills))
        killed = finish(recipe, flags)
        assert tiny.distance(killed.weights, whole.weights) == 0
        assert all(killed.series(name) == whole.series(name) for name in ("step", "loss", "eval_loss", "grad_norm"))
        print(f"{task}: identical after {kills} kills, {torn} of them inside a save", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

"""PYTHONPATH=tests python tests/runs/stops.py FOLDER ROUNDS

Stops runs in each way that can be caught, at seeded moments: anywhere, in a checkpoint's save and in the final save.
Each attempt is a fork, so that the libraries are imported once.
"""

import os
import pty
import random
import signal
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "TOKENIZERS_PARALLELISM": "false"}

import tiny
import trl
from run_helpers import assert_same_run

from fa2_recipes import cli, sft
from fa2_recipes.stored import records

STEPS = 16
# The signal, where the output goes, and whether that is closed first.
WAYS = {
    "SIGHUP": (signal.SIGHUP, os.pipe, False),
    "SIGINT": (signal.SIGINT, os.pipe, False),
    "SIGTERM": (signal.SIGTERM, os.pipe, False),
    "Ctrl-C under tee": (signal.SIGINT, os.pipe, True),
    "a closed terminal": (signal.SIGHUP, pty.openpty, True),
    "a closed pipe": (0, os.pipe, True),
}


def start(flags, output):
    """The child's id, and the end from which its output can be read."""
    reader, writer = output()
    if (child := os.fork()) == 0:
        code = 1
        try:
            os.close(reader)
            os.dup2(writer, 1), os.dup2(writer, 2)
            signal.signal(signal.SIGHUP, signal.SIG_DFL)
            cli.run(sft.main, sft.Config, tiny.argv(**flags))
            code = 0
        except SystemExit as stop:
            code = stop.code
        except Exception:  # noqa: BLE001 (the output may be closed)
            Path(f"{flags['output_dir']}.error").write_text(traceback.format_exc())
        finally:
            os._exit(code)
    os.close(writer)
    os.set_blocking(reader, False)
    return child, reader


def steps_in(folder):
    return sum("loss" in entry for entry in records.read_metrics(folder))


def attempt(flags, way, moment, rng):
    """Runs the command and stops it once. Returns whether the stop came while the save that it aimed at was on."""
    folder, (number, output, closes) = flags["output_dir"], WAYS[way]
    target = STEPS if moment == "final save" else steps_in(folder) + 1
    child, reader = start(flags, output)

    def is_running():
        with suppress(OSError):
            os.read(reader, 2**16)
        return os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None

    def is_saving():
        # The save may end, and remove its folder, while this looks.
        with suppress(FileNotFoundError):
            return any(folder.glob(".staging/adapter*" if moment == "final save" else ".staging/checkpoint-*"))
        return False

    while is_running() and not (steps_in(folder) >= target and (moment == "anywhere" or is_saving())):
        time.sleep(0.001)
    time.sleep(rng.uniform(0, 0.15 if moment == "anywhere" else 0.003))
    was_saving, done = (folder / ".staging").exists(), steps_in(folder)
    if closes:
        os.close(reader)
    os.kill(child, number)
    while not closes and is_running():
        time.sleep(0.01)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    error = "".join(path.read_text() for path in folder.parent.glob("*.error"))
    if records.read_run(folder)["status"] == "finished":
        # A signal that comes after the save is an ordinary one.
        assert code in (0, 128 + number, -number) and (number or code == 0), (way, moment, code, error)
    else:
        step, checkpoint = records.checkpoints(folder)[0]
        assert number and code == 128 + number, (way, moment, code, error)
        assert step == steps_in(folder) >= done and records.checkpoint_damage(checkpoint) is None, (way, moment)
    return was_saving


def main(folder, rounds):
    assert trl.SFTTrainer
    rng = random.Random(0)
    flags = dict(model=tiny.save_model(folder / "model"), data=tiny.save_rows(folder / "rows.jsonl", "sft"))
    flags |= dict(batch_size=6, max_steps=STEPS, save_steps=3, learning_rate=1e-3, lora_dropout=0.1, eval_fraction=0.2)
    whole = flags | dict(output_dir=folder / "whole")
    assert os.waitpid(start(whole, os.pipe)[0], 0)[1] == 0
    hits = 0
    for way in WAYS:
        for index in range(rounds):
            run = tiny.Finished(folder / f"{way}-{index}")
            moments = ["anywhere", "checkpoint", "final save"]
            # A closed pipe does not end the run, so it can be tried only once.
            for moment in moments if WAYS[way][0] else [rng.choice(moments)]:
                was_saving = attempt(flags | dict(output_dir=run.folder), way, moment, rng)
                hits += was_saving and moment == "final save"
                if run.record["status"] == "finished":
                    break
            assert_same_run(run, tiny.Finished(whole["output_dir"]))
        print(f"{way}: identical in {rounds} runs", flush=True)
    assert hits, "no stop came during a final save"
    print(f"{hits} stops came during the final save")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

"""A job of several processes that has done its work exits with 0. Run as a script, this is one such process."""

import atexit
import ctypes
import os
import sys
from pathlib import Path

import pytest
import tiny
import torch.distributed as dist
from jobs import torchrun

from fa2_recipes import sft
from fa2_recipes.system import processes


def starve_gloo():
    """Lets gloo's threads run only while this one waits, so they put a collective away long after it has returned."""
    cores = sorted(os.sched_getaffinity(0))
    core = {cores[dist.get_rank() % len(cores)]}
    threads = {int(task.name) for task in Path("/proc/self/task").iterdir()} - {os.getpid()}
    assert threads
    os.sched_setaffinity(0, core)
    for thread in threads:
        os.sched_setaffinity(thread, core)
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="sets the priority of single threads")
def test_a_late_thread_of_gloo_does_not_abort_the_exit():
    ended = torchrun(2, __file__)

    assert ended.returncode == 0, ended.stderr[-3000:]


@pytest.mark.slow
def test_a_run_leaves_its_group_when_it_finishes_and_when_it_was_finished_already(flags_for, tmp_path):
    recipe = tmp_path / "my_sft.py"
    last_words = "import atexit, torch.distributed as d; atexit.register(lambda: print(f'joined={d.is_initialized()}'))"
    recipe.write_text(Path(sft.__file__).read_text().replace("cli.run(", f"{last_words}; cli.run("))
    words = tiny.argv(**flags_for(sft))

    for said in ("saved in", "already finished"):
        ended = torchrun(2, recipe, *words)
        assert ended.returncode == 0 and said in ended.stderr, ended.stderr[-3000:]
        assert ended.stdout.count("joined=False") == 2


if __name__ == "__main__":
    dist.init_process_group("gloo")
    # As a device mesh does, this keeps the threads alive.
    group = dist.group.WORLD
    starve_gloo()
    processes.gather("a last collective")
    # The threads get their turn in this sleep, which holds the GIL. Nothing else comes between it and Python's end.
    sys.setswitchinterval(60)
    atexit._clear()
    atexit.register(ctypes.PyDLL(None).usleep, 200_000)
    processes.leave()

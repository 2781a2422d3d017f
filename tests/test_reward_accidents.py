"""Whatever happens in a reward function, a real process loses no step, and goes on as an unbroken one."""

import json
import multiprocessing
import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest
import reward_accidents
import tiny

from fa2_recipes import cli, grpo
from fa2_recipes.runs import Run
from fa2_recipes.stored import records

pytestmark = pytest.mark.slow

FILE = reward_accidents.__file__
ROWS = r"prompts.jsonl line \d+, .*prompts.jsonl line \d+"
# Each accident, the signal that the test then sends to the job, the exit code, and what the run says.
EITHER_WAY = [
    ("checker", signal.SIGINT, 130, "got SIGINT"),
    ("stubborn", signal.SIGTERM, 143, "got SIGTERM"),
    ("regex", None, 2, f"plain gave no scores in 1 s for .*{ROWS}"),
    ("silent", None, 2, r"The reward \S*awaited gave no scores in 1 s"),
    ("cancel", None, 2, r"awaited fails on .*line \d+.*CancelledError"),
    ("interrupt", None, 2, r"plain fails on .*line \d+.*KeyboardInterrupt"),
]
IN_A_FILE = [
    ("system", signal.SIGINT, 130, "got SIGINT"),
    ("native", signal.SIGTERM, 143, "got SIGTERM"),
    ("crash", None, 2, f"plain ended its process with exit code 7, while it scored .*{ROWS}"),
    ("huge", None, 2, r"The reward plain gave 1e\+30, .* for .*line \d+"),
]
STEPS = len(EITHER_WAY + IN_A_FILE) + 3


def job(folder, words, environment, are_objects):
    os.setsid()
    os.chdir(folder)
    os.environ |= environment
    os.dup2(os.open("said", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    multiprocessing.set_start_method("fork", force=True)
    if are_objects:  # As a copied recipe passes them.
        rewards = Run.rewards
        Run.rewards = lambda run, _: rewards(run, [reward_accidents.plain, reward_accidents.awaited])
    cli.run(grpo.main, grpo.Config, words)


def ends(process):
    """Whether the process with this id is gone within a few seconds."""
    for _ in range(100):
        try:
            if Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2].startswith("Z"):
                return True
        except (FileNotFoundError, ProcessLookupError):
            return True
        time.sleep(0.1)
    return False


@pytest.fixture(scope="module")
def launch(model_of, tmp_path_factory):
    """Runs the command in a process that is forked after the imports. Gives its exit code and what it said."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fa2_recipes.fast", "fa2_recipes.runs", "pytest"])
    data = tmp_path_factory.mktemp("rows") / "prompts.jsonl"
    data.write_text("\n".join(json.dumps({"prompt": word}) for word in tiny.WORDS[:8]))
    flags = dict(model=model_of("llama"), data=data, reward=[f"{FILE}:plain", f"{FILE}:awaited"], method="lora")
    flags |= dict(num_generations=3, batch_size=6, max_completion_length=2, max_steps=STEPS, eval_fraction=0)
    flags |= dict(precision="fp32", fast=False, learning_rate=1e-3, scale_rewards="none", output_dir="run")

    def launch(folder, accident="", after=0, number=None, are_objects=False):
        mark = folder / "mark"
        mark.unlink(missing_ok=True)
        environment = {"ACCIDENT": accident, "ACCIDENT_AFTER": str(after), "ACCIDENT_MARK": str(mark)}
        words = tiny.argv(**flags, reward_timeout=1 if accident in ("regex", "silent") else 600)
        process = context.Process(target=job, args=(folder, words, environment, are_objects))
        process.start()
        try:
            while number and process.is_alive() and not (mark.exists() and mark.read_text()):
                time.sleep(0.05)
            if number:
                os.killpg(process.pid, number)
            process.join(300)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        assert not number or ends(mark.read_text().strip())
        return process.exitcode, (folder / "said").read_text()

    return launch


@pytest.fixture(scope="module")
def unbroken(launch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    code, said = launch(folder)
    assert code == 0, said
    return tiny.Finished(folder / "run")


@pytest.mark.parametrize("are_objects", [False, True], ids=["in a file", "in the recipe"])
def test_each_accident_saves_and_stops_and_the_run_ends_as_an_unbroken_one(launch, unbroken, tmp_path, are_objects):
    for step, (accident, number, wanted, words) in enumerate(EITHER_WAY + IN_A_FILE * (not are_objects), 1):
        code, said = launch(tmp_path, accident, step, number, are_objects)
        assert code == wanted and re.search(words, said) and "Traceback" not in said, (accident, said)
        assert "--learning_rate" not in said
        assert records.checkpoints(tmp_path / "run")[0][0] == step, accident

    code, said = launch(tmp_path, "pool chdir", STEPS - 2, are_objects=are_objects)
    assert code == 0, said
    resumed = tiny.Finished(tmp_path / "run")
    assert tiny.distance(resumed.weights, unbroken.weights) == 0
    assert resumed.series("reward") == unbroken.series("reward") and len(set(unbroken.series("reward"))) == STEPS


def test_a_killed_run_leaves_no_function_behind(launch, tmp_path):
    assert launch(tmp_path, "stubborn", 0, signal.SIGKILL)[0] == -signal.SIGKILL

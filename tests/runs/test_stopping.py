"""Once a step is done, no way of stopping that can be caught loses it."""

import errno
import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from run_helpers import assert_same_run, names

from fa2_recipes import cli, sft
from fa2_recipes.errors import Stopped


def send(number):
    return lambda *_, **__: os.kill(os.getpid(), number)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_saves_and_exits(flags_for, at_step, number):
    flags = flags_for(sft, max_steps=6)
    # Twice, as under `timeout` or from an impatient user.
    at_step(2, lambda _: [os.kill(os.getpid(), number) for _ in range(2)])
    with pytest.raises(SystemExit) as stop:
        cli.run(sft.main, sft.Config, tiny.argv(**flags))

    run = tiny.Finished(flags["output_dir"])
    assert stop.value.code == 128 + number and run.record["status"] == "interrupted"
    assert names(run.folder, "checkpoint-*") == ["checkpoint-2"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_under_nohup_a_hangup_changes_nothing(train, at_step):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    at_step(2, send(signal.SIGHUP))
    assert train(sft).record["status"] == "finished"


@pytest.mark.parametrize(
    ("step", "words"), [(2, []), (6, []), (4, ["eval_strategy=epoch"])], ids=["middle", "last", "epoch"]
)
def test_an_evaluation_that_a_signal_cut_short_is_made_up_for(train, at_step, tmp_path, step, words):
    def interrupt_the_evaluation(trainer):
        evaluate = trainer.evaluate
        trainer.evaluate = lambda **options: (os.kill(os.getpid(), signal.SIGTERM), evaluate(**options))[1]

    flags = dict(max_steps=6, lora_dropout=0.1, trainer_args=words)
    at_step(step, interrupt_the_evaluation)
    with pytest.raises(Stopped, match=f"stopped after step {step}"):
        train(sft, **flags)

    assert tiny.Finished(tmp_path / "run").series("step").count(step) == 1
    assert_same_run(train(sft, **flags), train(sft, "unbroken", **flags))


def test_a_signal_waits_for_the_final_save(train, at_step, tmp_path):
    def interrupt_the_save(trainer):
        save = trainer.save_model
        trainer.save_model = lambda folder: (os.kill(os.getpid(), signal.SIGTERM), save(folder))

    at_step(3, interrupt_the_save)
    with pytest.raises(Stopped, match="The run is whole") as stop:
        train(sft)

    run = tiny.Finished(tmp_path / "run")
    assert stop.value.exit_code == 143 and run.record["status"] == "finished" and run.weights


def test_a_recipe_may_print_to_an_output_that_is_gone(train, at_step, monkeypatch):
    class Gone(io.StringIO):
        def write(self, text):
            raise OSError(errno.EIO, "the terminal is closed")

    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, Gone())
    at_step(2, print)
    assert train(sft).record["status"] == "finished"


@pytest.mark.slow
@pytest.mark.parametrize(("script", "count", "lines"), [("kills.py", 4, 2), ("stops.py", 1, 6)])
def test_runs_that_are_stopped_at_random_end_on_the_same_bits(tmp_path, script, count, lines):
    command = [sys.executable, Path(__file__).with_name(script), tmp_path, str(count)]
    path = os.pathsep.join(filter(None, [str(Path(tiny.__file__).parent), os.environ.get("PYTHONPATH")]))
    ended = subprocess.run(command, capture_output=True, text=True, timeout=580, env=os.environ | {"PYTHONPATH": path})

    assert ended.returncode == 0, ended.stdout + ended.stderr[-3000:]
    assert ended.stdout.count("identical") == lines

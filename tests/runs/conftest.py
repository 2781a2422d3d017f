import os
import signal

import pytest
import tiny
from transformers import TrainerCallback

from fa2_recipes import sft
from fa2_recipes.errors import Stopped
from fa2_recipes.runs import Run


@pytest.fixture(autouse=True)
def usual_signals():
    """A shell starts a background job with SIGINT and SIGQUIT ignored, and nohup ignores SIGHUP."""
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGQUIT: signal.SIG_DFL, signal.SIGHUP: signal.SIG_DFL}
    before = {number: signal.signal(number, handler) for number, handler in usual.items()}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture
def at_step(monkeypatch):
    """Has the next run call `action(trainer)` as it begins a step."""

    def plan(step, action):
        train = Run.train

        def train_once(run, trainer):
            class Act(TrainerCallback):
                def on_step_begin(self, args, state, control, **_):
                    if state.global_step + 1 == step:
                        action(trainer)

            monkeypatch.setattr(Run, "train", train)
            trainer.add_callback(Act())
            train(run, trainer)

        monkeypatch.setattr(Run, "train", train_once)

    return plan


@pytest.fixture
def interrupted(train, at_step, tmp_path):
    """Runs to the end of step 3 of 6, and gets SIGTERM."""

    def run(recipe=sft, name="run", **flags):
        at_step(3, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        with pytest.raises(Stopped):
            train(recipe, name, **dict(max_steps=6) | flags)
        return tiny.Finished(tmp_path / name)

    return run

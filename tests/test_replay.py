"""Replayed training passes give the loss and the gradients of the usual ones.

A CPU has no CUDA graphs. There a graph is a list of PyTorch's operations, with the very tensors that they were recorded
on, so all but the driver's part is tested.
"""

import signal
from contextlib import contextmanager

import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fa2_recipes import dpo, kto, reward, sft
from fa2_recipes.batching.steps import fetch
from fa2_recipes.errors import Stopped
from fa2_recipes.execution.planned import PlannedForward
from fa2_recipes.training.loop import StepLoop

pytest.importorskip("triton")
from fa2_recipes.execution import replay
from fa2_recipes.fused.tape import Tape

ON_GPU = torch.cuda.is_available()
WHERE = pytest.mark.parametrize("where", [pytest.param("gpu", marks=pytest.mark.gpu) if ON_GPU else "cpu"])
PRECISION, TOLERANCE = ("bf16", 0.02) if ON_GPU else ("fp32", 2e-4)


class ListedTape(Tape):
    @contextmanager
    def recording(self):
        steps = self._steps

        class Listing(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                assert function is not torch.ops.aten._local_scalar_dense.default
                results = function(*args, **kwargs or {})
                if not (function.is_view or isinstance(results, bool)):
                    given = tree_map_only(torch.Tensor, lambda one: one.data, (args, kwargs or {}))
                    into = [one.data for one in tree_leaves(results)]
                    steps.append(lambda *_: run(function, *given, into))
                return results

        def run(function, args, kwargs, into):
            with torch.no_grad():
                for target, values in zip(into, tree_leaves(function(*args, **kwargs)), strict=True):
                    is_new = "empty" in function.__name__ and target.is_floating_point()
                    target.fill_(torch.nan) if is_new else target.copy_(values)

        with Listing():
            yield

    def between(self, step):
        self._steps.append(step)

    @staticmethod
    def borrowed(tensor):
        return tensor.data


@pytest.fixture(autouse=True)
def plays(monkeypatch):
    """The padded size of each pass that is played."""
    if not ON_GPU:
        start = PlannedForward.start
        monkeypatch.setattr(PlannedForward, "start", lambda self, rows: (start(self, rows), self.plan_replay()))
        monkeypatch.setattr(replay, "Tape", ListedTape)
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    sizes, play = [], replay.Replayer._play

    def counted(self, call):
        sizes.append(call.recording.tokens.size(2))
        return play(self, call)

    monkeypatch.setattr(replay.Replayer, "_play", counted)
    return sizes


def step(trainer, rows):
    trainer.model.zero_grad()
    torch.manual_seed(3)
    loss = trainer.training_step(trainer.model, {"rows": fetch(trainer.train_dataset, rows)})
    return float(loss), tiny.gradients_of(trainer.model)


@WHERE
@pytest.mark.parametrize(
    ("recipe", "family", "flags"),
    [
        (sft, "qwen2", {"lora_dropout": 0.2}),
        pytest.param(dpo, "llama", {}, marks=pytest.mark.slow),
        pytest.param(reward, "llama", {"method": "lora"}, marks=pytest.mark.slow),
        pytest.param(sft, "gemma3_text", {}, marks=pytest.mark.slow),
        pytest.param(sft, "qwen3_5_text", {}, marks=pytest.mark.slow),
        pytest.param(sft, "llama", {"frozen_products": "fp8"}, marks=pytest.mark.gpu),
    ],
)
def test_steps_of_changing_sizes_equal_the_usual_ones(flags_for, model_of, plays, recipe, family, flags, where):
    trainer = tiny.trainer_of(recipe, **flags_for(recipe, model=model_of(family), precision=PRECISION, **flags))
    tiny.wake(trainer.model)
    steps = [range(2), range(2, 9), range(9, 11), range(2), range(3, 10)]
    found = []
    for rows in steps:
        found.append(step(trainer, rows))
        # A recording must read the weights as they are now.
        for weight in trainer.forward.fused.adapter_weights():
            weight.data *= 2
    assert len(plays) >= len(steps) > len(set(plays)) > 1
    assert trainer.forward.replayer

    trainer.forward.replayer = None
    for rows, replayed in reversed(list(zip(steps, found, strict=True))):
        for weight in trainer.forward.fused.adapter_weights():
            weight.data /= 2
        tiny.assert_same_step(replayed, step(trainer, rows), TOLERANCE)


@WHERE
@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "flags"), [(sft, {"lora_dropout": 0.1}), (dpo, {}), (kto, {})])
def test_a_resumed_run_equals_an_unbroken_one(train, plays, monkeypatch, recipe, flags, where):
    flags = flags | {"precision": PRECISION, "max_steps": 4, "batch_size": 4}
    if recipe is dpo:
        # Its reference swaps the weights.
        flags["adapter"] = train(sft, "first", precision=PRECISION).folder
    unbroken = train(recipe, "unbroken", **flags)
    assert plays and unbroken.record["results"]["execution"]["replayed_tokens"]
    training_step = StepLoop.training_step

    def interrupted(trainer, *args):
        if trainer.state.global_step == 1:
            signal.raise_signal(signal.SIGTERM)
        return training_step(trainer, *args)

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(StepLoop, "training_step", interrupted)
        train(recipe, **flags)
    resumed = train(recipe, **flags).weights
    assert all(torch.equal(values, resumed[name]) for name, values in unbroken.weights.items())


@WHERE
def test_hooks_still_run_and_two_passes_keep_their_own_activations(flags_for, plays, where):
    trainer = tiny.trainer_of(sft, **flags_for(sft, precision=PRECISION))
    tiny.wake(trainer.model.train())
    forward = trainer.forward

    def two_passes():
        trainer.model.zero_grad()
        loss = sum(forward.log_probs(fetch(trainer.train_dataset, [at]))[0][0].mean() for at in (0, 1))
        loss.backward()
        return float(loss.detach()), tiny.gradients_of(trainer.model)

    found, calls = two_passes(), []
    assert len(plays) == 1
    forward.base.get_decoder().layers[0].register_forward_hook(lambda *_: calls.append(1))
    tiny.assert_same_step(found, two_passes(), TOLERANCE)
    assert (len(plays), len(calls)) == (1, 2)

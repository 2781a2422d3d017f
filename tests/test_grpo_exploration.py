"""The entropy bonus for prompts on which the model is stuck, and runs that began before it was a default."""

import json
import math
import random

import pytest
import tiny
import torch
from jobs import rewound
from test_grpo import GROUP, flags_for  # noqa: F401

from fa2_recipes import grpo
from fa2_recipes.batching.steps import fetch
from fa2_recipes.errors import InputError
from fa2_recipes.fused import head
from fa2_recipes.generation.answering import Answer
from fa2_recipes.objectives.exploration import Exploration
from fa2_recipes.objectives.rollouts import RolloutLoop
from fa2_recipes.system import hardware


def test_only_a_group_that_is_wrong_and_varies_little_gets_the_bonus(flags_for, tmp_path):  # noqa: F811
    (tmp_path / "own.py").write_text("def first(references):\n    return [one == '0' for one in references]")
    flags = flags_for(reward=f"{tmp_path}/own.py:first", eval_fraction=0, max_refills=0)
    ours = tiny.trainer_of(grpo, **flags)
    # The first prompt is solved. The others are not, and the model is sure of its answer to the second only.
    ours._sampled = lambda *_: [
        Answer.of(ours.processing_class, [7, 2], [2], [log_prob] * 2)
        for log_prob in (-0.1, -1.4, -1.6)
        for _ in range(GROUP)
    ]
    _, gradients = tiny.step_of(ours, 3)
    assert [row.weight for row in ours.outcome.rows[::GROUP]] == [0, 1, 0]
    assert ours._metrics["train"]["frac_stuck"] == [pytest.approx(1 / 3)]

    ours.model.zero_grad()
    ids = torch.tensor([[*fetch(ours.train_dataset, [1])[0].sequences[0].ids, 7]])
    entropy = torch.distributions.Categorical(logits=ours.model(input_ids=ids).logits[0, -2:]).entropy()
    (-0.05 * entropy.mean() / 3).backward()
    assert tiny.distance(gradients, tiny.gradients_of(ours.model)) < 2e-3


SCORES = sorted(map(random.Random(0).gauss, [3] * 200, [2] * 200))


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        pytest.param([0], [1], id="0 or 1"),
        pytest.param([], [0], id="nothing was right yet"),
        pytest.param([-1], [0, math.nan], id="a cost"),
        pytest.param([0, 1], [2], id="form and answer"),
        pytest.param([0, 0.1], [1], id="countdown"),
        pytest.param([-0.3, -0.25], [0.75, 0.9, 0.95, 1], id="a cost for each turn"),
        pytest.param([-0.2, -0.01], [0.8, 0.98, 0.99], id="a length penalty"),
        pytest.param([], [0.98, 0.99], id="a length penalty, and all are right"),
        pytest.param([0], [0.25, 0.5, 0.75, 1], id="partial credit"),
        pytest.param(SCORES[:1], SCORES[1:], id="a reward model"),
    ],
)
def test_a_reward_that_is_only_a_little_below_the_best_is_not_wrong(wrong, right):
    for seed in range(3):
        exploration, rewards = Exploration(), random.Random(seed).sample(wrong + right, len(wrong + right))
        for reward in rewards:
            exploration.see([reward, reward])
        assert sorted(filter(exploration.is_wrong, rewards)) == wrong


def test_a_resumed_run_remembers_the_best_reward(train, tmp_path, monkeypatch):
    def sampled(self, prompts, size, *_):
        return [Answer.of(self.processing_class, [7], [2], [-0.1])] * (len(prompts) * size)

    monkeypatch.setattr(RolloutLoop, "_sampled", sampled)
    (tmp_path / "own.py").write_text("def early(references):\n    return [int(one) < 3 for one in references]")
    flags = dict(reward=f"{tmp_path}/own.py:early", train_sampling_strategy="sequential", eval_fraction=0)
    flags |= dict(max_steps=2, save_steps=1, max_refills=0, fast=False)
    run = train(grpo, **flags)
    rewound(run.folder, tmp_path / "resumed", 1)
    resumed = train(grpo, "resumed", **flags)
    assert run.series("frac_stuck") == resumed.series("frac_stuck") == [0, 1]
    assert tiny.distance(resumed.weights, run.weights) == 0


def test_a_run_from_before_these_defaults_goes_on_with_its_own(train, tmp_path, capsys):
    flags = dict(max_steps=2, save_steps=1, max_completion_length=2, eval_fraction=0, fast=False)
    run = train(grpo, **flags, learning_rate=1e-5, exploration=0, max_refills=0)
    rewound(run.folder, tmp_path / "old", 1)
    record = json.loads((tmp_path / "old/run.json").read_text())
    for name in ("exploration", "max_refills", "advantage"):
        del record["config"][name]
    record["config"]["learning_rate"] = None
    (tmp_path / "old/run.json").write_text(json.dumps(record))

    with pytest.raises(InputError, match=r"--exploration was 0\.0 and is now 0\.05"):
        train(grpo, "old", **flags, learning_rate=None, exploration=0.05)
    resumed = train(grpo, "old", **flags, learning_rate=None)
    assert "keeps --learning_rate 1e-05" in capsys.readouterr().err and resumed.record["config"]["exploration"] == 0
    assert tiny.distance(resumed.weights, run.weights) == 0


@pytest.mark.parametrize("trains_head", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_head_gives_the_entropy_its_gradient_in_half_precision(dtype, trains_head):
    torch.manual_seed(0)
    device, rows = hardware.device(), 300
    hidden = torch.randn(rows, 32, device=device).to(dtype).requires_grad_()
    weight = (0.3 * torch.randn(208, 32, device=device)).to(dtype).float().requires_grad_(trains_head)
    targets, shares = torch.randint(208, (rows,), device=device), torch.randn(2, rows, device=device)
    shares[0, ::2] = shares[1, ::3] = 0
    inputs = [hidden, weight][: 1 + trains_head]
    ours = head.score_tokens(hidden, weight, targets, (1.0, None), rows)
    exact = torch.distributions.Categorical(logits=hidden.double() @ weight.double().T)
    found, wanted = (
        torch.autograd.grad((torch.stack(fields) * shares).sum(), inputs)
        for fields in ((ours["log_probs"], ours["entropy"]), (exact.log_prob(targets), exact.entropy()))
    )
    assert max(map(tiny.distance, found, wanted)) < 0.03

"""GRPO on episodes equals TRL's own trainer, and a run that is stopped in one goes on as an unbroken one."""

import copy
import json
import multiprocessing
import signal
import time

import episode_tools
import pytest
import scripting
import tiny
import tiny_vision
import torch
import trl
from datasets import Dataset
from episode_tools import Counter, add, echo, total, wordy
from jobs import launch
from scripting import END, call
from transformers import AutoTokenizer

from fa2_recipes import cli, fast, grpo, models
from fa2_recipes.errors import InputError, Stopped
from fa2_recipes.runs import Run

FILE, GROUP = episode_tools.__file__, 3
SCRIPTS = [
    [call("add", a=1, b=2) + END, call("increase", step=3) + END, f"the cat{END}"],
    [f"red{END}"],
    [f"a dog\n{call('increase', step=2)}\n{call('echo', text='blue')}{END}", f"sings{END}"],
    [call("absent") + END, call("add", a=1, b="x") + END, f"no{END}"],
    [call("echo", text="z" * 70) + END],  # Its result does not fit.
    [call("increase", step=5) + END, "z" * 300],  # It is cut off.
]


def rows_in(folder):
    rows = [
        {"prompt": [{"role": "user", "content": f"count the {word}"}], "start": at, "level": at % 3}
        for at, word in enumerate(tiny.WORDS[:10])
    ]
    (folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "tasks.jsonl"


@pytest.fixture
def flags_for(flags_for, model_with, tmp_path):
    usual = dict(data=rows_in(tmp_path), num_generations=GROUP, batch_size=2 * GROUP, method="lora")
    usual |= dict(model=model_with("smollm2"), max_completion_length=80)
    return lambda name="run", **changes: flags_for(grpo, name, **usual | changes)


def as_objects(patch, rewards, **given):
    """As a copied recipe passes them."""
    own, build = Run.rewards, fast.GRPOTrainer
    patch.setattr(Run, "rewards", lambda run, _: own(run, rewards))
    patch.setattr(fast, "GRPOTrainer", lambda **keywords: build(**keywords | given))


@pytest.mark.parametrize(
    "changes",
    [
        dict(beta=0.1, reward_weights=[0.5, 2], mask_truncated_completions=True),
        pytest.param(dict(loss_type="grpo", fast=False, max_tool_calling_iterations=1), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_tokens_masks_loss_and_gradients_equal_trls(flags_for, model_with, monkeypatch, changes):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    given = dict(tools=[add, echo], environment_factory=Counter)
    as_objects(monkeypatch, [total, wordy], **given)
    ours = tiny.trainer_of(grpo, **flags_for(model=model_with("qwen2_5"), max_completion_length=170, **changes))
    tiny.wake(ours.model)
    scripts = [scripting.ids_of(ours.processing_class, turns) for turns in SCRIPTS]
    scripting.script(monkeypatch, lambda request: scripts[request.seed[-2] * GROUP + request.seed[-1]])
    loss, gradients = tiny.step_of(ours, 2)

    model, tokenizer = models.load(ours.recipe, torch.float32), AutoTokenizer.from_pretrained(ours.recipe.model)
    inputs = [ours.rewards.question(row).columns for row in ours.outcome.rows]
    rows = [Dataset.from_list(inputs)] * 2
    stock = trl.GRPOTrainer(model, [total, wordy], copy.copy(ours.args), *rows, processing_class=tokenizer, **given)
    tiny.wake(model)

    def sample(prompts, *_, **__):
        if not hasattr(stock, "so_far"):
            stock.so_far = {at: (list(prompt), iter(scripts[at])) for at, prompt in enumerate(prompts)}
            places = list(stock.so_far)
        else:
            places = [next(at for at, (ids, _) in stock.so_far.items() if one[: len(ids)] == ids) for one in prompts]
        turns = [next(stock.so_far[at][1]) for at in places]
        stock.so_far |= {
            at: (one + turn, stock.so_far[at][1]) for at, one, turn in zip(places, prompts, turns, strict=True)
        }
        return turns, None, None

    stock._generate_single_turn, stock.current_gradient_accumulation_steps = sample, 1
    model.train()
    batch = stock._generate_and_score_completions(inputs)
    for at, row in enumerate(ours.outcome.rows):
        (sequence,), count = row.sequences, len(row.sequences[0].answer)
        assert sequence.prompt.tolist() == batch["prompt_ids"][at][batch["prompt_mask"][at].bool()].tolist()
        assert sequence.answer.tolist() == batch["completion_ids"][at, :count].tolist()
        scored = (batch["completion_mask"] * batch["tool_mask"])[at]
        assert (sequence.mask[-count:] * row.values["counts"]).tolist() == scored[:count].tolist()
        assert not scored[count:].any()
    wanted = stock.compute_loss(model, batch)
    wanted.backward()
    assert loss == pytest.approx(wanted.item(), rel=1e-4, abs=1e-6)
    assert tiny.distance(gradients, tiny.gradients_of(model)) < 2e-4
    for name in ("tools/call_frequency", "tools/failure_frequency", "rewards/Counter/mean", "completions/mean_length"):
        assert ours._metrics["train"][name][-1] == pytest.approx(stock._metrics["train"][name][-1]) != 0


def test_an_environment_alone_can_give_the_reward_in_python(flags_for, monkeypatch):
    as_objects(monkeypatch, [], environment_factory=episode_tools.Quiz)
    run = tiny.run(grpo, **flags_for(max_turn_length=4, max_steps=1, eval_fraction=0))
    assert run.record["results"]["rewards"] == ["Quiz"] and run.series("episodes/turns") == [3]
    assert run.series("grad_norm")[0] > 0


@pytest.mark.slow
def test_a_run_that_stops_in_mid_episode_closes_all_and_resumes_as_an_unbroken_one(flags_for, monkeypatch, tmp_path):
    monkeypatch.setenv("QUIZ_LOG", str(log := tmp_path / "log"))
    flags = dict(environment=f"{FILE}:Quiz", reward=f"{FILE}:heard", max_turn_length=4, save_steps=100)
    whole, step = tiny.run(grpo, **flags_for("whole", **flags)), fast.GRPOTrainer.training_step
    accidents = {1: "fault", 2: json.dumps([["run", signal.SIGTERM]])}

    def unlucky(trainer, *arguments, **keywords):
        if accident := accidents.pop(trainer.state.global_step, None):
            (tmp_path / "accident").write_text(accident)
        return step(trainer, *arguments, **keywords)

    monkeypatch.setattr(fast.GRPOTrainer, "training_step", unlucky)
    for kind, said in ((InputError, r"Quiz fails in user_turn: KeyError.*tasks.jsonl line"), (Stopped, "after step 2")):
        with pytest.raises(kind, match=said):
            tiny.run(grpo, **flags_for(**flags))
        (tmp_path / "accident").unlink()
        assert log.read_text().count("open") == log.read_text().count("close")
    resumed = tiny.run(grpo, **flags_for(**flags))
    assert resumed.series("reward") == whole.series("reward") and len(set(whole.series("reward"))) == 3
    assert tiny.distance(resumed.weights, whole.weights) == 0


@pytest.mark.slow
@pytest.mark.parametrize("signals", [[["run", signal.SIGKILL]], [["run", signal.SIGTERM], ["worker", signal.SIGTERM]]])
def test_environments_are_closed_when_the_job_is_killed(flags_for, monkeypatch, tmp_path, signals):
    monkeypatch.setenv("QUIZ_LOG", str(log := tmp_path / "log"))
    (tmp_path / "accident").write_text(json.dumps(signals))
    words = tiny.argv(**flags_for(environment=f"{FILE}:Quiz", max_turn_length=4, eval_fraction=0))
    job = multiprocessing.get_context("fork").Process(target=cli.run, args=(grpo.main, grpo.Config, words))
    job.start()
    job.join(200)
    assert job.exitcode == (143 if len(signals) > 1 else -signal.SIGKILL)
    for _ in range(100):
        time.sleep(0.2 * (log.read_text().count("close") < 2 * GROUP))
    assert log.read_text().count("open") == log.read_text().count("close") == 2 * GROUP


@pytest.mark.slow
def test_two_processes_play_what_one_does(flags_for, tmp_path):
    flags = dict(environment=f"{FILE}:Quiz", reward=f"{FILE}:heard", metric=f"{FILE}:heard", max_turn_length=3)
    flags |= dict(max_steps=2, batch_size=3 * GROUP, eval_fraction=0.1)
    strategies = ("ddp", "fsdp")
    launch(
        tmp_path, [{"recipe": grpo.__name__, "flags": flags_for(one, strategy=one, **flags)} for one in strategies], 2
    )
    one = tiny.run(grpo, **flags_for(**flags))
    for name in ("reward", "grad_norm", "eval_reward", "eval_heard", "episodes/turns"):
        for strategy in strategies:
            assert tiny.Finished(tmp_path / strategy).series(name) == pytest.approx(one.series(name), rel=5e-3) != []


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2_5_vl", "smolvlm"])
def test_an_episode_keeps_the_images_of_its_prompt(flags_for, monkeypatch, tmp_path, family):
    class Looking(episode_tools.Quiz):
        def reset(self):
            return super().reset() or " Not <image>."

    as_objects(monkeypatch, [], environment_factory=Looking)
    flags = dict(model=tiny_vision.save_model(tmp_path / "model", family), eval_fraction=0, max_turn_length=3)
    flags |= dict(data=tiny_vision.save_rows(tmp_path / "rows.jsonl", "grpo", 4), max_completion_length=120)
    trainer = tiny.trainer_of(grpo, **flags_for(**flags, batch_size=4 * GROUP))
    tiny.wake(trainer.model)
    tiny.step_of(trainer, 4)
    rows = trainer.outcome.rows
    assert sorted(len(row.sequences[0].media) for row in rows[::GROUP]) == [0, 1, 1, 2]
    assert {row.rollout.answer.turns for row in rows} == {3}
    with torch.no_grad():
        for row, (found,) in zip(rows, trainer.forward.log_probs(rows), strict=True):
            (text,) = row.sequences
            # The sampler gives the others the small share of the image tokens, which it never draws.
            gaps = text.values["sampled"][text.mask] - found.numpy()
            assert gaps.min() > 0 and gaps.max() < 0.02

"""Several steps on one batch of answers, RLOO's baseline, refilling, and the warning of a collapse."""

import copy
import json
import random

import grpo_rewards
import pytest
import tiny
import torch
import trl
from datasets import Dataset
from jobs import launch, rewound
from test_grpo import GROUP, LETTERS, LIMIT, PROMPTS, answer_alike, fixed_answers, flags_for  # noqa: F401

from fa2_recipes import cli, grpo, models
from fa2_recipes.batching.steps import fetch
from fa2_recipes.errors import InputError
from fa2_recipes.generation.answering import Answer
from fa2_recipes.objectives.rollouts import RolloutLoop

EVEN_ROWS = f"{grpo_rewards.__file__}:on_even_rows"


def scripted(prompts):
    """Answers of uneven length that depend on the prompt and on their place in its group."""
    generators = [random.Random(f"{list(map(int, ids))}{at % GROUP}") for at, ids in enumerate(prompts)]
    return [[*rng.choices(range(3, tiny.VOCABULARY), k=rng.randint(1, LIMIT - 1)), 2] for rng in generators]


def stock_rows(ours, count):
    rows = fetch(ours.train_dataset, range(count))
    decode, question = ours.processing_class.decode, ours.rewards.question
    return [{"prompt": decode(row.sequences[0].ids), "level": question(row).columns["level"]} for row in rows]


@pytest.mark.parametrize(
    "changes",
    [
        dict(num_iterations=2, steps_per_generation=2, epsilon=0.02, epsilon_high=0.05, entropy_coef=0.05),
        pytest.param(dict(num_iterations=3, loss_type="grpo", epsilon=0.02, beta=0.1), marks=pytest.mark.slow),
        pytest.param(dict(generation_batch_size=16, loss_type="bnpo", epsilon=0.01), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_run_with_rounds_ends_in_the_weights_of_trl(flags_for, train, monkeypatch, tmp_path, changes):  # noqa: F811
    flags = dict(batch_size=2 * GROUP, max_steps=6, optim="sgd", learning_rate=0.3, eval_fraction=0, max_refills=0)
    flags |= dict(train_sampling_strategy="sequential", fast=False, **changes)
    ours = tiny.trainer_of(grpo, **flags_for(name="unused", **flags))
    args = copy.copy(ours.args)
    args.shuffle_dataset, args.output_dir, args.train_sampling_strategy = False, str(tmp_path / "trl"), "random"
    model, rows = models.load(ours.recipe, torch.float32), Dataset.from_list(stock_rows(ours, 12))
    model.load_state_dict(ours.model.state_dict())
    stock = trl.GRPOTrainer(model, grpo_rewards.letters, args, rows, processing_class=ours.processing_class)
    stock._generate_single_turn = lambda prompts, *_: (scripted(prompts), None, None)
    # TRL deals single answers to the steps, at random. Ours deals whole groups in turn.
    order = torch.arange(args.generation_batch_size).view(-1, args.steps_per_generation, GROUP).transpose(0, 1)
    module = trl.trainer.grpo_trainer
    monkeypatch.setattr(module, "shuffle_sequence_dict", lambda all: module.permute_sequence_dict(all, order.flatten()))
    stock.train()

    def sampled(self, prompts, size, *_):
        answers = scripted([one.ids for one in prompts for _ in range(size)])
        return [Answer.of(self.processing_class, ids, [2], [-5.7] * len(ids)) for ids in answers]

    monkeypatch.setattr(RolloutLoop, "_sampled", sampled)
    run = train(grpo, **flags)
    assert max(run.series("clip_ratio/region_mean")) > 0.05
    for name in ("loss", "grad_norm", "clip_ratio/region_mean"):
        wanted = [entry[name] for entry in stock.state.log_history if name in entry]
        assert run.series(name) == pytest.approx(wanted, rel=2e-3, abs=1e-5), name
    trained = {name.replace(".default", ""): one for name, one in model.named_parameters() if "lora_B.default" in name}
    assert tiny.distance({name: run.weights[name] for name in trained}, trained) < 1e-3


@pytest.mark.parametrize(("reward", "scale"), [("letters", {}), ("choosy", {"scale_rewards": "batch"})])
def test_rloo_has_the_advantages_and_the_gradient_of_trls_trainer(flags_for, tmp_path, reward, scale):  # noqa: F811
    flags = dict(advantage="rloo", loss_type="dr_grpo", max_refills=0, beta=0, fast=False, **scale)
    ours = tiny.trainer_of(grpo, **flags_for(reward=f"{grpo_rewards.__file__}:{reward}", **flags))
    answer_alike(ours)
    model = models.load(ours.recipe, torch.float32)
    model.load_state_dict(ours.model.state_dict())
    settings = dict(per_device_train_batch_size=PROMPTS * GROUP, num_generations=GROUP, use_cpu=True, bf16=False)
    args = trl.RLOOConfig(tmp_path, beta=0, normalize_advantages=bool(scale), **settings)
    inputs = [row for row in stock_rows(ours, PROMPTS) for _ in range(GROUP)]
    stock = trl.RLOOTrainer(
        model, getattr(grpo_rewards, reward), args, Dataset.from_list(inputs), processing_class=ours.processing_class
    )
    stock._generate_single_turn = lambda *_: fixed_answers()
    stock.current_gradient_accumulation_steps = 1
    batch = stock._generate_and_score_completions(inputs) if model.train() else None
    stock.compute_loss(model, batch).backward()

    _, gradients = tiny.step_of(ours, PROMPTS)
    assert [row.values["advantage"] for row in ours.outcome.rows] == pytest.approx(batch["advantages"], abs=1e-5)
    # dr_grpo divides each answer's sum by the limit.
    assert tiny.distance({name: one * LIMIT for name, one in gradients.items()}, tiny.gradients_of(model)) < 2e-4


@pytest.mark.parametrize(("refills", "sampled", "taught"), [(0, 4, 2), (1, 8, 4), (5, 8, 4)])
def test_fresh_prompts_replace_the_groups_that_tie(flags_for, refills, sampled, taught):  # noqa: F811
    flags = dict(reward=EVEN_ROWS, batch_size=4 * GROUP, max_completion_length=2, eval_fraction=0, fast=False)
    ours = tiny.trainer_of(grpo, **flags_for(max_refills=refills, train_sampling_strategy="sequential", **flags))
    tiny.step_of(ours, 4)
    rows, logged = ours.outcome.rows, {name: values[-1] for name, values in ours._metrics["train"].items()}
    teaching = {row.origin.record for row in rows if row.values["advantage"]}
    assert len(rows) == 4 * GROUP and sorted(teaching) == list(range(1, 2 * taught, 2))
    # The figures are of all that was sampled, or refilling would flatter them.
    assert (logged["sampling/prompts"], logged["frac_reward_zero_std"], logged["reward"]) == (sampled, 0.5, 0.75)


def test_refilling_takes_no_prompt_twice_and_ends_with_the_data(flags_for):  # noqa: F811
    flags = dict(reward=f"{grpo_rewards.__file__}:same", max_completion_length=1, eval_fraction=0, fast=False)
    ours = tiny.trainer_of(grpo, **flags_for(max_refills=9, **flags))
    asked, groups = [], ours.groups
    ours.groups = lambda prompts: asked.extend(row.origin.record for row in prompts) or groups(prompts)
    tiny.step_of(ours, PROMPTS)
    assert sorted(asked) == list(range(1, 15)) != asked and len(ours.outcome.rows) == PROMPTS * GROUP


# 14 prompts make rounds of 6, 6 and 2, so an epoch has 4 + 4 + 2 steps.
ROUNDS = dict(reward=EVEN_ROWS, num_iterations=2, steps_per_generation=2, max_refills=1, entropy_coef=0.01)
ROUNDS |= dict(max_completion_length=2, learning_rate=1e-2, epsilon=0.01, eval_fraction=0, save_total_limit=20)


def test_a_run_resumes_exactly_within_a_round_and_between_two(train, tmp_path):
    flags = ROUNDS | dict(max_steps=None, num_train_epochs=1.2, save_steps=5, fast=False)
    run = train(grpo, **flags)
    groups = (run.folder / "sampled_answers.jsonl").read_text()
    assert [json.loads(line)["step"] for line in groups.splitlines()] == [1, 5, 9, 11]
    assert len(run.series("loss")) == 12 and max(run.series("sampling/prompts")) == 12
    for step in (5, 10):
        rewound(run.folder, tmp_path / f"from-{step}", step)
        resumed = train(grpo, f"from-{step}", **flags)
        assert tiny.distance(resumed.weights, run.weights) == 0 and resumed.series("reward") == run.series("reward")
        assert (resumed.folder / "sampled_answers.jsonl").read_text() == groups


@pytest.mark.slow
def test_episodes_train_twice_and_resume_between_the_two(train, tmp_path):
    (tmp_path / "own.py").write_text(
        "class Again:\n    def reset(self): ...\n    def user_turn(self, reply):\n        return 'again'"
    )
    flags = dict(environment=f"{tmp_path}/own.py:Again", reward=EVEN_ROWS, max_turns=2, max_turn_length=2)
    flags |= dict(num_iterations=2, max_steps=2, save_steps=1, epsilon=0.01, learning_rate=1e-2, eval_fraction=0)
    flags |= dict(max_completion_length=40, fast=False)
    run = train(grpo, **flags)
    assert run.series("episodes/turns") == [2, 2]
    assert [share > 0 for share in run.series("clip_ratio/region_mean")] == [False, True]
    rewound(run.folder, tmp_path / "resumed", 1)
    assert tiny.distance(train(grpo, "resumed", **flags).weights, run.weights) == 0


@pytest.mark.slow
def test_two_processes_take_the_rounds_of_one(train, flags_for, tmp_path):  # noqa: F811
    flags = ROUNDS | dict(max_steps=6, save_steps=3, epsilon=0.2)
    job = {"recipe": grpo.__name__, "flags": flags_for(grpo, "two", strategy="fsdp", **flags)}
    launch(tmp_path, [job], 2)
    one, two = train(grpo, **flags), tiny.Finished(tmp_path / "two")
    for name in ("reward", "loss", "grad_norm", "sampling/prompts"):
        assert two.series(name) == pytest.approx(one.series(name), rel=5e-3, abs=1e-5), name


def test_the_audit_allows_steps_that_tie_in_a_round_that_does_not(train, tmp_path):
    (tmp_path / "own.py").write_text("def first(level):\n    return [at == 0 for at in range(len(level))]")
    flags = dict(batch_size=GROUP, steps_per_generation=7, max_steps=7, warmup_steps=1, max_completion_length=1)
    run = train(grpo, reward=f"{tmp_path}/own.py:first", eval_fraction=0, fast=False, **flags)
    assert [norm > 0 for norm in run.series("grad_norm")] == [True] + [False] * 6


def test_steps_per_generation_counts_micro_batches_beside_trls_accumulation():
    flags = dict(model="none", per_device_train_batch_size=8, gradient_accumulation_steps=2)
    config = cli.parse(grpo.Config, tiny.argv(steps_per_generation=6, **flags))
    assert (config.batch_size, config.trainer_args) == (16, ("steps_per_generation=3",))
    with pytest.raises(InputError, match="Give a multiple of 2"):
        cli.parse(grpo.Config, tiny.argv(steps_per_generation=3, **flags))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (dict(generation_batch_size=20), "multiple of --batch_size"),
        (dict(generation_batch_size=24, steps_per_generation=3), "only one of the two"),
        (dict(advantage="rloo", scale_rewards="group"), "does not scale them by group"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(train, flags, cause):
    with pytest.raises(InputError, match=cause):
        train(grpo, **flags)


@pytest.mark.parametrize("collapsed", [True, False])
def test_one_answer_to_all_prompts_is_called_a_collapse_and_one_for_each_is_not(train, monkeypatch, capsys, collapsed):
    def sampled(self, prompts, size, *_):
        tokens = [7 if collapsed else len(one.ids) for one in prompts for _ in range(size)]
        return [Answer.of(self.processing_class, [token, 2], [2], [-5.7] * 2) for token in tokens]

    monkeypatch.setattr(RolloutLoop, "_sampled", sampled)
    run = train(grpo, max_steps=6, eval_fraction=0, fast=False)
    before_the_last_step = capsys.readouterr().err.partition("6/6")[0]
    assert ("The answers have collapsed" in before_the_last_step) == collapsed
    assert ("The answers have collapsed" in (run.folder / "report.html").read_text()) == collapsed
    assert (set(run.series("frac_same_answer")) == {1}) == collapsed

"""GRPO equals TRL's own trainer however a step is split, and its runs work with every other command."""

import copy
import dataclasses
import json
import math
import random

import grpo_rewards
import pytest
import tiny
import torch
import trl
from datasets import Dataset
from jobs import launch, needs_deepspeed, rewound

from fa2_recipes import chat, cli, export, grpo, merge, models, plan, precision, preview
from fa2_recipes import eval as evaluate
from fa2_recipes.batching.steps import fetch
from fa2_recipes.config.trl_fields import SAMPLER_GAP
from fa2_recipes.errors import GuardError, InputError
from fa2_recipes.generation.answering import Answer
from fa2_recipes.objectives import rollouts

PROMPTS, GROUP, LIMIT = 3, 4, 9
LETTERS, EVEN, SAME = (f"{grpo_rewards.__file__}:{name}" for name in ("letters", "even", "same"))
GAP = f"{SAMPLER_GAP}/max"


@pytest.fixture
def flags_for(flags_for, tmp_path):
    rng = random.Random(0)
    rows = [{"prompt": " ".join(rng.choices(tiny.WORDS, k=4 + at)), "answer": at, "level": at % 2} for at in range(14)]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    usual = dict(data=tmp_path / "prompts.jsonl", reward=LETTERS, num_generations=GROUP, batch_size=PROMPTS * GROUP)
    usual |= dict(max_completion_length=LIMIT, method="lora")
    return lambda recipe=grpo, name="run", **changes: flags_for(recipe, name, **usual | changes)


def fixed_answers():
    """Of uneven length. Those at the limit were cut off."""
    rng = random.Random(0)
    lengths = [LIMIT, *(rng.randint(2, LIMIT) for _ in range(PROMPTS * GROUP - 1))]
    return [[*rng.choices(range(3, tiny.VOCABULARY), k=size - 1), 2 if size < LIMIT else 7] for size in lengths]


def answer_alike(ours):
    """Gives `ours` the fixed answers."""
    answers = fixed_answers()
    log_probs = [[-5.7] * len(ids) for ids in answers]
    ours._sampled = lambda *_: [
        Answer.of(ours.processing_class, ids, [2], values) for ids, values in zip(answers, log_probs, strict=True)
    ]


def stock_step(ours):
    """TRL's own trainer on the fixed answers, with its own rewards, advantages and reference.

    `ours` is left with the same weights.
    """
    model = models.load(ours.recipe, torch.float32)
    precision.set_compute_dtype(model, torch.float32)
    decode, rows = ours.processing_class.decode, fetch(ours.train_dataset, range(PROMPTS))
    inputs = [
        {"prompt": decode(row.sequences[0].ids), "level": ours.rewards.question(row).columns["level"]}
        for row in rows
        for _ in range(GROUP)
    ]
    assert {one["level"] for one in inputs} == {0, 1}
    functions = [getattr(grpo_rewards, name) for name in ours.rewards.names]
    stock = trl.GRPOTrainer(
        model, functions, copy.copy(ours.args), *[Dataset.from_list(inputs)] * 2, processing_class=ours.processing_class
    )
    stock.current_gradient_accumulation_steps = 1
    stock._generate_single_turn = lambda *_: (fixed_answers(), None, None)
    torch.manual_seed(0)
    for name, weight in ours.model.named_parameters():
        if weight.requires_grad:
            weight.data += 0.01 * torch.randn_like(weight)
            model.get_parameter(name).data.copy_(weight)
    model.train()
    loss = stock.compute_loss(model, stock._generate_and_score_completions(inputs))
    loss.backward()
    return loss.item(), tiny.gradients_of(model), {name: values[0] for name, values in stock._metrics["train"].items()}


def assert_equals_trl(ours):
    answer_alike(ours)
    loss, gradients, metrics = stock_step(ours)
    assert abs(loss) > 1e-5 and (metrics.get("kl", 0) > 1e-3) == bool(ours.beta)
    # Ours counts the groups that tie, however the rewards are scaled.
    skipped = ("num_tokens", "terminated", "frac_reward_zero_std", "importance_sampling_ratio/mean", "entropy_coef")
    metrics = {name: value for name, value in metrics.items() if not any(word in name for word in skipped)}
    tiny.step_of(ours, PROMPTS)
    if not all(row.weight for row in ours.outcome.rows):
        # A group that ties is not computed, so it is not in this mean.
        del metrics["entropy"]
    whole = ours.forward.plan
    computed = sum(bool(row.weight) for row in ours.outcome.rows)
    for capacity, least in ((whole.capacity, 1), (60, 3 if computed == PROMPTS * GROUP else 2), (1, computed)):
        ours.forward.use(dataclasses.replace(whole, capacity=capacity))
        found = tiny.step_of(ours, PROMPTS)
        assert len(ours.forward.step(ours.outcome.rows).batches) >= least
        assert found[0] == pytest.approx(loss, rel=1e-4, abs=1e-6)
        assert tiny.distance(found[1], gradients) < 2e-4
        logged = {name: ours._metrics["train"][name][-1] for name in metrics}
        assert logged == pytest.approx(metrics, rel=1e-3, abs=1e-5)


def slow(**changes):
    return pytest.param(changes, marks=pytest.mark.slow, id=str(changes))


@pytest.mark.parametrize(
    "changes",
    [
        dict(method="qlora", beta=0.1, temperature=0.7, family="gemma2"),
        dict(loss_type="grpo", beta=0.1, method="full", scale_rewards="batch"),
        dict(loss_type="dr_grpo", fast=False, temperature=1.3, scale_rewards="false", mask_truncated_completions=True),
        slow(loss_type="bnpo", mask_truncated_completions=True, beta=0.1, use_bias_correction_kl=False),
        slow(loss_type="cispo", multi_objective_aggregation="normalize_then_sum", family="starcoder2", beta=0.1),
        dict(loss_type="grpo", entropy_coef=0.3, temperature=0.7, family="gemma2", mask_truncated_completions=True),
        slow(entropy_coef=0.3, method="full"),
        slow(entropy_coef=0.3, fast=False, temperature=1.3),
        slow(entropy_coef=0.3, family="starcoder2"),
        slow(loss_type="sapo", beta=0.1),
        slow(loss_type="luspo", importance_sampling_level="sequence", beta=0.1),
        slow(loss_type="vespo", beta=0.1, temperature=0.7, family="starcoder2"),
    ],
    ids=str,
)
def test_a_step_equals_that_of_trl_however_it_is_split(flags_for, model_of, changes):
    changes = dict(changes)
    family = changes.pop("family", "llama")
    flags = flags_for(model=model_of(family), reward=[LETTERS, EVEN], reward_weights=[2, 0.5], **changes)
    ours = tiny.trainer_of(grpo, **flags)
    assert ours.forward.route.path == (
        "packed" if family == "starcoder2" else "fused" if ours.recipe.fast else "padded"
    )
    assert_equals_trl(ours)


@pytest.mark.parametrize("changes", [{}, dict(multi_objective_aggregation="normalize_then_sum")], ids=str)
def test_answers_that_no_reward_scores_count_as_in_trl(flags_for, changes):
    ours = tiny.trainer_of(grpo, **flags_for(reward=f"{grpo_rewards.__file__}:choosy", fast=False, **changes))
    assert_equals_trl(ours)
    unscored = [row.values["advantage"] for row in ours.outcome.rows if math.isnan(row.values["reward"])]
    assert not all(row.weight for row in ours.outcome.rows)
    assert len(unscored) > GROUP and set(unscored) == {0}


def test_each_prompt_is_computed_once_in_sampling_and_in_training(flags_for):
    ours = tiny.trainer_of(grpo, **flags_for(temperature=0.6, method="qlora"))
    tiny.wake(ours.model)
    tiny.step_of(ours, 1)  # The engine checks itself.
    sizes = []
    ours.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: sizes.append(ids[0].shape))
    tiny.step_of(ours, PROMPTS)

    rows = ours.outcome.rows
    prompts = [len(row.sequences[0].prompt) - 1 for row in rows[::GROUP]]
    assert sizes[0][1] <= sum(prompts) and sizes[1] == (1, PROMPTS * GROUP) and len(sizes) == LIMIT + 2
    assert sizes[-1][1] <= sum(prompts) + sum(len(row.sequences[0].answer) for row in rows)
    assert len({row.key for row in rows}) == len(rows)
    assert ours._metrics["train"][GAP][-1] < 1e-4
    # A group that does not fit one micro-batch is cut into runs that do.
    ours.forward.use(dataclasses.replace(ours.forward.plan, capacity=max(prompts) + 2 * LIMIT))
    assert [len(batch.rows) for batch in ours.forward.step(rows[-GROUP:]).batches] == [2, 2]


def test_a_run_learns_resumes_and_opens_in_the_other_commands(model_of, train, flags_for, tmp_path, capsys):
    flags = dict(max_steps=8, save_steps=4, learning_rate=1e-2, beta=0.01, max_completion_length=3, batch_size=32)
    flags |= dict(reward=[LETTERS, "number"], num_generations=8, num_generations_eval=8, load_best_model_at_end=True)
    run = train(grpo, **flags, save_total_limit=9)
    assert run.record["results"]["execution"]["path"] == "fused"
    assert run.record["results"]["best"]["metric"] == "reward"
    audit = run.audit
    assert "fp32 before and after" in audit["weights around each generation"] and "sampler against trainer" in audit
    assert run.series("kl")[0] == 0 < run.series("kl")[-1]
    assert run.series("eval_reward")[-1] > run.series("eval_reward")[0] + 0.08
    said = capsys.readouterr().err
    assert "Most answers hit the length limit" in said
    assert f"eval --run {run.folder} --metric {LETTERS} number\n" in said
    report = (run.folder / "report.html").read_text()
    for text in ("Group relative", "Reward: letters", "Reward: number", "Tokens in an answer", "Step 8: ", "(cut off)"):
        assert text in report
    assert "hit the length limit" in report and "Held-out loss" not in report

    rewound(run.folder, tmp_path / "resumed", 4)
    resumed = train(grpo, "resumed", **flags, save_total_limit=9)
    assert tiny.distance(resumed.weights, run.weights) == 0
    assert len({(one.folder / "sampled_answers.jsonl").read_text() for one in (run, resumed)}) == 1

    def command(module, **flags):
        capsys.readouterr()
        module.main(cli.parse(module.Config, tiny.argv(**flags)))
        return capsys.readouterr().out

    brief = dict(run=run.folder, max_new_tokens=3)
    tuned = json.loads(command(evaluate, **brief, metric=LETTERS, json=True))["models"]["tuned"]
    assert (tuned["letters"]["rows"], tuned["answer_tokens"]["value"]) == (3, 3)
    assert "Other rows scored: 3" in command(evaluate, **brief, data=flags_for()["data"], answers=0)
    command(chat, **brief, prompt="the bird")
    command(merge, run=run.folder, output_dir=tmp_path / "merged")
    assert (tmp_path / "merged/model.safetensors").exists()
    command(export, run=run.folder, format="adapter", output_dir=tmp_path / "exported", allow_failed_check=True)
    assert (tmp_path / "exported/adapter_model.safetensors").exists()
    sample = dict(task="grpo", model=flags_for()["model"])
    assert "<|im_start|>assistant\n\nreference: " in command(preview, **sample)
    sample["model"] = model_of("llama", max_position_embeddings=2**15)
    short, long = (command(plan, **sample, num_generations=32, beta=0, max_completion_length=n) for n in (8, 30_000))
    assert "longer row" in long and "Memory per GPU" in short != long


def test_a_step_that_ties_does_not_hide_the_gradients_from_the_audit(train, tmp_path):
    (tmp_path / "own.py").write_text(
        "def early(references):\n    return [at * (references[0] == '0') for at in range(12)]"
    )
    flags = dict(reward=f"{tmp_path}/own.py:early", eval_fraction=0, train_sampling_strategy="sequential")
    run = train(grpo, **flags, max_completion_length=1, fast=False)
    assert [norm > 0 for norm in run.series("grad_norm")] == [True, False, False]
    assert {row["check"]: row["found"] for row in run.record["audit"]}["non-zero gradients"] == "14 of 28 tensors"


def test_an_evaluation_takes_any_group_size_and_names_a_metric_that_cuts_answers(train, capsys):
    flags = dict(num_generations_eval=5, metric="number", max_new_tokens=1, max_completion_length=2)
    run = train(grpo, **flags, max_steps=1, fast=False)
    assert len(run.series("eval_reward_std")) == 2
    assert "--max_new_tokens 2 scores them whole" in capsys.readouterr().err
    for limit in (1, 2):
        evaluate.main(evaluate.Config(run=str(run.folder), metric=("number",), max_new_tokens=limit))
        assert ("--max_new_tokens 2 scores them whole" in capsys.readouterr().err) == (limit == 1)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("[1 / (int(one) != 5) for one in references]", r"fails on .*prompts.jsonl line 6, .*ZeroDivision.*line 2"),
        ("[float('nan' if one == '5' else 1) for one in references]", r"gave nan for .*prompts.jsonl line 6"),
        ("[1] * (len(references) - ('5' in references))", r"list of 11 for 12 answers, the first to .* line 4"),
    ],
    ids=["raises", "nan", "length"],
)
def test_a_reward_that_fails_names_the_row_and_loses_no_step(train, tmp_path, body, cause):
    (tmp_path / "own.py").write_text(f"def check(references):\n    return {body}\n")
    flags = dict(reward=f"{tmp_path}/own.py:check", eval_fraction=0, max_completion_length=1, fast=False)
    flags |= dict(train_sampling_strategy="sequential")
    with pytest.raises(InputError, match=cause):
        train(grpo, **flags)
    assert (tmp_path / "run/checkpoint-1").is_dir()
    (tmp_path / "own.py").write_text("def check(completion_ids):\n    return [sum(ids) for ids in completion_ids]\n")
    rewards = train(grpo, **flags).series("reward")
    assert len(rewards) == 3 and rewards[0] < 2 < rewards[1]


@pytest.mark.parametrize(
    ("rows", "changes", "cause"),
    [
        ([{}, {}], dict(reward="exact_match"), r"needs references .* line . has no reference.\nFix: .*answer=COLUMN"),
        ([{"answer": 1}, {"answer": "one"}], dict(reward="number"), r"1 of 2 do not. That of .* line 2 is 'one'"),
        ([{}, {}], dict(reward=None), "No reward is named"),
        ([{}, {}], dict(reward="numbr"), "--reward numbr is unknown"),
        ([{}, {}], dict(reward=[SAME, SAME]), "Two rewards are called same"),
        ([{}, {}], dict(reward_weights=[1, 2]), "has 2 numbers, and the run has 1 reward"),
        ([{}, {}], dict(max_completion_length=510), "of the model's positions"),
    ],
)
def test_rows_that_cannot_be_scored_are_refused_before_training(train, tmp_path, rows, changes, cause):
    lines = (json.dumps(row | {"prompt": f"{at}"}) for at, row in enumerate(rows))
    (tmp_path / "few.jsonl").write_text("\n".join(lines))
    with pytest.raises(InputError, match=cause):
        train(grpo, data=tmp_path / "few.jsonl", **changes)
    assert not (tmp_path / "run/run.json").exists()


@pytest.mark.parametrize("flag", ["reward", "metric"])
def test_a_function_that_cannot_be_called_is_refused_before_the_model_loads(train, tmp_path, monkeypatch, flag):
    (tmp_path / "own.py").write_text("def score(completions, truth): ...")
    monkeypatch.delattr(models, "load")
    with pytest.raises(InputError, match="cannot be called: missing a required argument: 'truth'"):
        train(grpo, **{flag: f"{tmp_path}/own.py:score"})


def test_plan_refuses_the_answer_limit_that_the_run_would(model_of, rows_of):
    flags = tiny.argv(model=model_of("llama"), data=rows_of("sft"), task="grpo", max_completion_length=510)
    with pytest.raises(InputError, match="of the model's positions"):
        plan.main(cli.parse(plan.Config, flags))


@pytest.mark.parametrize(
    "flags",
    [
        *(dict(batch_size=12), dict(num_generations=1), dict(temperature=0), dict(beta=-1), dict(top_p=0)),
        *(dict(reward_weights="nan"), dict(reward_timeout=0), dict(max_completion_length=0), dict(max_new_tokens=9)),
        *(
            dict(num_iterations=0),
            dict(use_adaptive_entropy=True),
            dict(max_refills=-1),
            dict(top_entropy_quantile=0.2),
        ),
        dict(beta=0.1, strategy="zero3", method="lora"),
    ],
    ids=str,
)
def test_a_setting_that_cannot_take_effect_is_refused_at_once(flags):
    with pytest.raises(InputError, match=next(iter(flags))):
        cli.parse(grpo.Config, tiny.argv(model="none", reward="number", **flags))


@pytest.mark.parametrize(
    ("cast", "cause"), [(torch.Tensor.bfloat16, "is bf16"), (lambda w: w.half().float(), "changed")]
)
def test_the_audit_stops_a_generation_that_rounds_the_adapter(train, monkeypatch, cast, cause):
    def rounding(engine, *args, real=rollouts.generate, **kwargs):
        answers = real(engine, *args, **kwargs)
        for weight in (weight for weight in engine.forward.model.parameters() if weight.requires_grad):
            weight.data = cast(weight.data)
        return answers

    monkeypatch.setattr(rollouts, "generate", rounding)
    with pytest.raises(GuardError, match=f"precision audit failed.*{cause}"):
        train(grpo, max_completion_length=1, fast=False)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_qlora_in_bf16_samples_what_it_trains(train, device):
    run = train(grpo, method="qlora", precision="bf16", beta=0.1, top_k=50, temperature=0.8)
    assert run.record["results"]["execution"]["path"] == "fused"
    assert run.audit["policy pass"] == "autocast bf16, attention in bf16" and run.series("kl")[0] == 0
    assert run.audit["weights around each generation"] == "fp32 before and after, and unchanged"
    assert 0 < max(run.series(f"{SAMPLER_GAP}/mean")) < 0.03
    assert {values.dtype for values in run.weights.values()} == {torch.float32}


@pytest.mark.slow
@pytest.mark.parametrize("strategies", [("ddp", "fsdp"), ("zero2", "zero3")], ids=" ".join)
def test_two_processes_sample_train_and_resume_as_one_does(train, flags_for, tmp_path, strategies):
    needs_deepspeed(strategies[0])
    # 11 prompts in steps of 5: in the third step one process gets no prompt.
    shared = dict(batch_size=5 * GROUP, max_steps=4, save_steps=2, save_total_limit=5, max_completion_length=3)
    cases = {"ddp": dict(beta=0.1), "fsdp": dict(method="full", beta=0.1), "zero2": dict(beta=0.1), "zero3": {}}
    jobs = []
    for strategy in strategies:
        job = {
            "recipe": grpo.__name__,
            "flags": flags_for(grpo, strategy, strategy=strategy, **shared, **cases[strategy]),
        }
        again = job["flags"] | {"output_dir": tmp_path / f"{strategy}-resumed"}
        jobs += [job, job | {"flags": again, "resumes": tmp_path / strategy, "stop": 4}, job | {"flags": again}]
    launch(tmp_path, jobs, 2)

    for strategy in strategies:
        one, two = train(grpo, f"{strategy}-one", **shared, **cases[strategy]), tiny.Finished(tmp_path / strategy)
        assert max(one.series("kl"), default=1) > 1e-5
        for name in ("reward", "loss", "kl", "grad_norm", "eval_reward"):
            assert two.series(name) == pytest.approx(one.series(name), rel=5e-3, abs=1e-6), (strategy, name)
        assert (tmp_path / f"{strategy}-resumed/checkpoint-3").is_dir()  # One process got a signal as step 4 began.
        assert tiny.distance(tiny.Finished(tmp_path / f"{strategy}-resumed").weights, two.weights) == 0

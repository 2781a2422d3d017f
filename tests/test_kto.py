"""KTO equals TRL's own trainer however a step is split, and its runs work with every other command."""

import copy
import dataclasses
import json

import pytest
import tiny
import torch
import trl
from jobs import launch, rewound

from fa2_recipes import chat, cli, export, kto, merge, models, plan, precision, preview
from fa2_recipes import eval as evaluate
from fa2_recipes.batching.steps import fetch, row_of
from fa2_recipes.errors import InputError

COUNT = 7


def wake(model, ids):
    """Moves the adapter towards text like `ids`. A random move would make the KL estimate negative, and so 0."""
    tiny.wake(model)
    model(input_ids=ids, labels=ids).loss.backward()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data -= 0.1 * weight.grad / weight.grad.norm()
    model.zero_grad()


def stock_step(ours):
    """TRL's own trainer on the first rows. It makes the mismatched rows itself, and runs its own reference.

    `ours` is left with the same weights.
    """
    model = models.load(ours.recipe, torch.float32)
    precision.set_compute_dtype(model, torch.float32)
    args = copy.copy(ours.args)
    args.per_device_train_batch_size = COUNT
    rows = ours.train_dataset.select(range(COUNT)).select_columns(["prompt_ids", "completion_ids", "label"])
    decode = ours.processing_class.decode
    texts = rows.map(
        lambda row: {"prompt": decode(row["prompt_ids"]), "completion": decode(row["completion_ids"])},
        remove_columns=["prompt_ids", "completion_ids"],
    )
    stock = trl.KTOTrainer(
        model, args=args, train_dataset=texts, eval_dataset=texts, processing_class=ours.processing_class
    )
    assert list(stock.eval_dataset["completion_ids"]) == list(rows["completion_ids"])
    wake(model, torch.tensor([[token for ids in rows["completion_ids"] for token in ids]]))
    for name, weight in ours.model.named_parameters():
        if weight.requires_grad:
            weight.data.copy_(model.get_parameter(name))
    model.train()
    loss = stock.compute_loss(model, stock._prepare_inputs(stock.data_collator(list(stock.eval_dataset))))
    loss.backward()
    return loss.item(), tiny.gradients_of(model), {name: values[0] for name, values in stock._metrics["train"].items()}


@pytest.mark.parametrize(
    "changes",
    [{}, dict(loss_type="apo_zero_unpaired", desirable_weight=2), dict(fast=False), dict(family="starcoder2")],
    ids=str,
)
def test_a_step_equals_that_of_trl_however_it_is_split(flags_for, model_of, changes):
    changes = dict(changes)
    ours = tiny.trainer_of(kto, **flags_for(kto, model=model_of(changes.pop("family", "llama")), **changes))
    loss, gradients, metrics = stock_step(ours)
    del metrics["num_tokens"]
    assert "rewards/margins" in metrics and (metrics["kl"] > 0.05) == ours.calculate_KL, metrics

    whole = ours.forward.plan
    for capacity, least in ((whole.capacity, 1), (100, 2), (1, COUNT)):
        ours.forward.use(dataclasses.replace(whole, capacity=capacity))
        assert len(ours.forward.step(fetch(ours.train_dataset, range(COUNT))).batches) >= least
        found = tiny.step_of(ours, COUNT)
        assert found[0] == pytest.approx(loss, rel=1e-5)
        assert tiny.distance(found[1], gradients) < 2e-4
        logged = {name: values[-1] for name, values in ours._metrics["train"].items() if name != "num_tokens"}
        assert logged == pytest.approx(metrics, rel=1e-3, abs=1e-5)


def test_a_mismatched_row_is_cut_as_trl_cuts_it(flags_for):
    ours = tiny.trainer_of(kto, **flags_for(kto, max_length=100))
    sizes = ((90, 5), (10, 80))
    rows = [
        row_of({"prompt_ids": [5] * prompt, "completion_ids": [6] * answer, "label": True}) for prompt, answer in sizes
    ]
    assert [row.length for row in ours.compared(rows)[1]] == [100, 15]


def test_the_audit_checks_the_reference_on_bad_answers_alone(train, tmp_path):
    rows = (json.dumps({"prompt": f"{at}", "answer": "blue", "label": "bad"}) for at in range(6))
    (tmp_path / "bad.jsonl").write_text("\n".join(rows))
    run = train(kto, data=tmp_path / "bad.jsonl", eval_fraction=0, max_steps=1, fast=False)
    assert float(run.audit["policy = reference at start"].split()[-1]) < 1e-3


def test_a_run_learns_resumes_and_opens_in_the_other_commands(train, flags_for, tmp_path, capsys):
    # Steps of two rows: some hold one class alone, in training and in evaluation.
    flags = dict(batch_size=2, max_steps=12, eval_fraction=0.3, save_steps=6, learning_rate=3e-3)
    run = train(kto, **flags)
    assert run.record["results"]["execution"]["path"] == "fused"
    assert float(run.audit["policy = reference at start"].split()[-1]) < 1e-3
    assert len(run.series("rewards/margins")) < 12
    assert "Kahneman-Tversky" in (run.folder / "report.html").read_text()

    rewound(run.folder, tmp_path / "resumed", 6)
    assert tiny.distance(train(kto, "resumed", **flags).weights, run.weights) == 0

    def command(module, **flags):
        capsys.readouterr()
        module.main(cli.parse(module.Config, tiny.argv(**flags)))
        return capsys.readouterr().out

    brief = dict(run=run.folder, max_new_tokens=2)
    margin = json.loads(command(evaluate, **brief, json=True))["models"]["tuned"]["margin"]
    assert 0 < margin["value"] == pytest.approx(run.series("eval_rewards/margins")[-1], rel=1e-3)
    assert "reward of bad answers" in command(evaluate, **brief, data=flags_for(kto)["data"], answers=0)
    command(chat, **brief, prompt="the bird")
    command(merge, run=run.folder, output_dir=tmp_path / "merged")
    assert (tmp_path / "merged/model.safetensors").exists()
    command(export, run=run.folder, format="adapter", output_dir=tmp_path / "exported", allow_failed_check=True)
    assert (tmp_path / "exported/adapter_model.safetensors").exists()
    sample = dict(task="kto", model=flags_for(kto)["model"])
    assert "bad:      [[You could" in command(preview, **sample)
    assert "Memory per GPU" in command(plan, **sample, loss_type="kto", desirable_weight=2)


@pytest.mark.parametrize(("given", "weights"), [({}, (1, 3)), (dict(desirable_weight=2), (2, 1))])
def test_the_weights_balance_the_classes_unless_one_is_given(flags_for, tmp_path, given, weights):
    rows = (json.dumps({"prompt": f"{at}", "answer": "red", "label": at % 4 > 0}) for at in range(8))
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    ours = tiny.trainer_of(kto, **flags_for(kto, data=tmp_path / "rows.jsonl", eval_fraction=0, fast=False, **given))
    assert (ours.desirable_weight, ours.undesirable_weight) == weights


@pytest.mark.parametrize(
    "flags", [dict(batch_size=1), dict(beta=0), dict(desirable_weight=0), dict(undesirable_weight=-1)]
)
def test_a_setting_that_makes_no_sense_is_refused_at_once(flags):
    with pytest.raises(InputError, match=next(iter(flags))):
        cli.parse(kto.Config, tiny.argv(model="none", **flags))


@pytest.mark.slow
def test_two_processes_train_and_resume_as_one_does(train, flags_for, tmp_path):
    # 19 rows in steps of 9, for two epochs: in the third step one process gets no row.
    shared = dict(batch_size=9, max_steps=5, save_steps=2, trainer_args=["save_total_limit=5"])
    cases = {"ddp": dict(method="lora", learning_rate=1e-2), "fsdp": dict(method="full", learning_rate=1e-3)}
    jobs = []
    for strategy, flags in cases.items():
        job = {"recipe": kto.__name__, "flags": flags_for(kto, strategy, strategy=strategy, **shared, **flags)}
        again = job["flags"] | {"output_dir": tmp_path / f"{strategy}-resumed"}
        jobs += [job, job | {"flags": again, "resumes": tmp_path / strategy}]
    launch(tmp_path, jobs, 2)

    for strategy, flags in cases.items():
        one, two = train(kto, f"{strategy}-one", **shared, **flags), tiny.Finished(tmp_path / strategy)
        assert max(one.series("kl")) > 0
        for name in ("loss", "kl", "grad_norm", "eval_loss", "eval_rewards/margins"):
            assert two.series(name) == pytest.approx(one.series(name), rel=5e-3, abs=1e-4), name
        assert tiny.distance(tiny.Finished(tmp_path / f"{strategy}-resumed").weights, two.weights) == 0

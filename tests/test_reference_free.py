"""ORPO and SimPO: the losses of TRL's own trainers, with no reference anywhere."""

import dataclasses
import json
import re

import pytest
import tiny
import torch
from datasets import Dataset
from jobs import rewound
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from fa2_recipes import cli, dpo, models, precision, sft
from fa2_recipes import eval as evaluate
from fa2_recipes.batching.packing import packed_length
from fa2_recipes.batching.steps import fetch
from fa2_recipes.data.tokens import IGNORED
from fa2_recipes.errors import InputError
from fa2_recipes.execution import memory, route
from fa2_recipes.models.loading import trainable_skeleton
from fa2_recipes.objectives import pair_losses
from fa2_recipes.reporting import findings
from fa2_recipes.reporting.history import History

COUNT = 7
PAIRS = Dataset.from_list([{"prompt": f"the {word}", "chosen": " red", "rejected": " blue"} for word in tiny.WORDS])
STOCK = {"orpo": (ORPOTrainer, ORPOConfig), "simpo": (CPOTrainer, CPOConfig)}


def stock_trainer(loss, model, folder, **settings):
    trainer_class, config_class = STOCK[loss]
    settings |= dict(loss_type="simpo") if loss == "simpo" else {}
    args = config_class(str(folder), use_cpu=not torch.cuda.is_available(), bf16=False, report_to=[], **settings)
    with precision.fp32_trainable(model):
        return trainer_class(model, args=args, train_dataset=PAIRS, processing_class=tiny.tokenizer())


def stock_step(ours, folder):
    """The loss, gradients and metrics of TRL's trainer on the same tokens, in one padded batch."""
    flags, loss = ours.recipe, ours.objective.name
    model = models.load(flags, torch.float32)
    precision.set_compute_dtype(model, torch.float32)
    names = ["beta", *["simpo_gamma", "cpo_alpha", "label_smoothing"] * (loss == "simpo")]
    stock = stock_trainer(loss, model, folder, **{name: getattr(flags, name) for name in names})
    tiny.wake(model)
    rows = []
    for row in ours.train_dataset.select(range(COUNT)):
        rows.append({})
        for side in ("chosen", "rejected"):
            prompt, answer = row["prompt_ids"], row[f"{side}_ids"]
            rows[-1][f"{side}_input_ids"] = prompt + answer
            rows[-1][f"{side}_attention_mask"] = [1] * len(prompt + answer)
            rows[-1][f"{side}_labels"] = [IGNORED] * len(prompt) + answer
    value, metrics = stock.get_batch_loss_metrics(model.train(), stock._prepare_inputs(stock.data_collator(rows)))
    value.backward()
    return (value.item(), tiny.gradients_of(model)), metrics


@pytest.mark.parametrize(
    ("path", "changes"),
    [
        ("fused", dict(loss_type="orpo", beta=0.7)),
        ("packed", dict(loss_type="orpo", family="starcoder2", method="lora")),
        ("padded", dict(loss_type="orpo", fast=False, method="full")),
        ("fused", dict(loss_type="simpo", method="lora")),
        ("fused", dict(loss_type="simpo", beta=2, simpo_gamma=1.2, cpo_alpha=0.3, label_smoothing=0.1)),
        ("padded", dict(loss_type="simpo", fast=False, method="lora", cpo_alpha=1)),
    ],
    ids=lambda one: one if isinstance(one, str) else one["loss_type"],
)
def test_a_step_is_that_of_trls_trainer_however_it_is_split(flags_for, model_of, tmp_path, path, changes):
    changes = dict(changes)
    ours = tiny.trainer_of(dpo, **flags_for(dpo, model=model_of(changes.pop("family", "llama")), **changes))
    tiny.wake(ours.model)
    wanted, metrics = stock_step(ours, tmp_path / "stock")
    # TRL logs an SFT term that has no weight as 0.
    names = [name for name, value in metrics.items() if "logits" not in name and (value or name != "nll_loss")]

    assert ours.forward.route.path == path and len(names) >= 6
    whole = tiny.roomy(ours.forward.plan)
    for capacity, counts in ((whole.capacity, [1]), (160, range(2, COUNT)), (1, [COUNT])):
        ours.forward.use(dataclasses.replace(whole, capacity=capacity))
        assert len(ours.forward.step(fetch(ours.train_dataset, range(COUNT))).batches) in counts
        tiny.assert_same_step(tiny.step_of(ours, COUNT), wanted)
        for name in names:
            assert ours._metrics["train"][name][-1] == pytest.approx(metrics[name], rel=1e-3, abs=1e-5), name


def test_orpo_scores_the_prompt_and_still_computes_it_once(flags_for):
    ours = tiny.trainer_of(dpo, **flags_for(dpo, loss_type="orpo", method="lora"))
    rows = fetch(ours.train_dataset, [0])

    assert packed_length(ours.forward.step(rows).rows) == packed_length(rows) < rows[0].length - 10


def test_orpo_stays_finite_for_an_answer_that_is_certain():
    log_probs = torch.tensor([[0.0, -3.0, 0.0, -200.0], [-3.0, 0.0, 0.0, -300.0]], requires_grad=True)
    losses = pair_losses.orpo(*log_probs, beta=0.1)
    losses.sum().backward()

    assert losses.isfinite().all() and log_probs.grad.isfinite().all()
    assert log_probs.grad[0, 1] < 0 < log_probs.grad[1, 1]


@pytest.mark.parametrize(
    ("flags", "title"),
    [(dict(loss_type="orpo"), "Odds ratio"), (dict(loss_type="simpo", beta=2, cpo_alpha=0.2), "Simple")],
    ids=["orpo", "simpo"],
)
def test_a_run_learns_resumes_and_is_measured_by_its_own_loss(train, capsys, flags, title):
    flags = flags | dict(method="lora", max_steps=4, save_steps=2, batch_size=4, learning_rate=3e-3, eval_fraction=0.25)
    run = train(dpo, **flags)
    weights, results = run.weights, run.record["results"]

    margins = run.series("eval_rewards/margins")
    assert margins[-1] > margins[0] != 0
    assert "reference" not in str(run.record["audit"]) and not list(run.folder.rglob("reference.json"))
    card = (run.folder / "README.md").read_text()
    assert f"{title} preference optimization" in card and f"- {flags['loss_type']}\n" in card
    assert re.search(r"Held-out margin \| \S+ → ", card) and "becoming unlikely" not in card
    assert ("simpo_gamma" in card) == (flags["loss_type"] == "simpo")

    capsys.readouterr()
    evaluate.main(cli.parse(evaluate.Config, tiny.argv(run=run.folder, answers=0, json=True)))
    result = json.loads(capsys.readouterr().out)
    assert result["reference"] is None and result["loss_type"] == flags["loss_type"]
    for model, when in (("base", "eval_before"), ("tuned", "eval_after")):
        for ours, theirs in {"margin": "rewards/margins", "accuracy": "rewards/accuracies", "loss": "loss"}.items():
            assert result["models"][model][ours]["value"] == pytest.approx(results[when][f"eval_{theirs}"], abs=1e-4)

    rewound(run.folder, run.folder.with_name("resumed"), 2)
    assert tiny.distance(train(dpo, "resumed", **flags).weights, weights) == 0
    assert "going on after step 2" in capsys.readouterr().err


def test_the_plan_keeps_no_copy_of_the_adapter(flags_for):
    rows = Dataset.from_list([{"prompt_ids": [1] * 9, "chosen_ids": [2], "rejected_ids": [3], "length": 11}])

    def weights(loss):
        config = cli.parse(dpo.Config, tiny.argv(**flags_for(dpo, loss_type=loss)))
        model, objective = trainable_skeleton(config), config.recipe_objective.under(config)
        way = route.choose(model, route.ForwardSettings.of(config, objective))
        adapter = 4 * sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        return memory.needs(model, config, objective, way, torch.float32, [rows], 1)[0].weights, adapter

    with_reference, adapter = weights("sigmoid")
    assert weights("orpo")[0] == weights("simpo")[0] == with_reference - adapter < with_reference


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--loss_type orpo sft", "cannot be added"),
        ("--loss_type sigmoid simpo", "cannot be added"),
        ("--loss_type orpo --label_smoothing 0.1", "does not use --label_smoothing"),
        ("--loss_type simpo --ld_alpha 0.5", "does not use --ld_alpha"),
        ("--loss_type orpo --trainer_args loss_weights=[2]", "does not use --loss_weights"),
        ("--simpo_gamma 1", "belongs to SimPO"),
        ("--loss_type orpo --cpo_alpha 1", "belongs to SimPO"),
        ("--loss_type simpo --simpo_gamma nan", "--simpo_gamma is nan"),
        ("--loss_type simpo --cpo_alpha -1", "--cpo_alpha is -1"),
    ],
)
def test_a_setting_that_the_loss_does_not_read_is_refused(words, message):
    with pytest.raises(InputError, match=message):
        cli.parse(dpo.Config, ["--model", "m", *words.split()])


def test_another_recipe_says_where_simpos_flags_belong():
    with pytest.raises(InputError, match="dpo --loss_type simpo"):
        cli.parse(sft.Config, ["--model", "m", "--simpo_gamma", "1"])


@pytest.mark.parametrize(("last", "warns"), [(-3.2, False), (-4.5, True)])
def test_unlikely_answers_are_judged_against_the_first_evaluation(tmp_path, last, warns):
    record = {"results": {"objective": "simpo"}, "config": {"beta": 2.0}}
    values = enumerate([-3.0, last])
    entries = [{"step": step, "eval_logps/chosen": one, "eval_rewards/chosen": 2 * one} for step, one in values]

    assert ("becoming unlikely" in str(findings.of(History(tmp_path, "run", record, entries)))) == warns


@pytest.mark.parametrize("loss", STOCK)
def test_the_audit_passes_trls_own_trainers(flags_for, tmp_path, loss):
    model = models.load(cli.parse(dpo.Config, tiny.argv(**flags_for(dpo))), torch.float32)
    precision.set_compute_dtype(model, torch.float32)
    trainer = stock_trainer(loss, model, tmp_path, max_steps=2, learning_rate=1e-3, save_strategy="no")
    trainer.add_callback(audit := precision.Audit())
    trainer.train()

    assert trainer.state.log_history[0]["rewards/chosen"] < -0.1
    checks = {row["check"]: row["found"] for row in audit.results}
    assert float(checks["values an update changed"].partition("%")[0]) > 90 and "reference" not in str(checks)

"""Packed, split steps give the loss, gradients and metrics of one padded batch in TRL's own trainers."""

import copy
import dataclasses
import typing

import pytest
import tiny
import trl
from transformers import Trainer

from fa2_recipes import dpo, models, precision, reward, sft
from fa2_recipes.batching.steps import fetch
from fa2_recipes.config import recipes

LOSSES = [loss for loss in typing.get_args(dpo.Loss) if loss not in (recipes.ORPO.name, recipes.SIMPO.name)]
COUNT = 7


def stock_step(trainer_class, ours, args, rows):
    """Loss, gradients and metrics from a trainer that has nothing of ours."""
    model = models.load(ours.recipe, ours.forward.dtype)
    precision.set_compute_dtype(model, ours.forward.dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer_class, "_prepare_dataset", lambda self, dataset, *_: dataset)
        stock = trainer_class(
            model,
            args=args,
            train_dataset=ours.train_dataset,
            eval_dataset=ours.eval_dataset,
            processing_class=ours.processing_class,
        )
    tiny.wake(model)
    model.train()
    loss = stock.compute_loss(model, stock._prepare_inputs(stock.data_collator(rows)))
    loss.backward()
    return loss.item(), tiny.gradients_of(model), {name: values[0] for name, values in stock._metrics["train"].items()}


def assert_same_step(ours, wanted, metric_names):
    loss, gradients, metrics = wanted
    whole = ours.forward.plan
    for capacity, least in ((whole.capacity, 1), (100, 2), (1, COUNT)):
        ours.forward.use(dataclasses.replace(whole, capacity=capacity))
        assert len(ours.forward.step(fetch(ours.train_dataset, range(COUNT))).batches) >= least
        found = tiny.step_of(ours, COUNT)
        assert found[0] == pytest.approx(loss, rel=1e-4, abs=1e-6)
        assert tiny.distance(found[1], gradients) < 2e-4
        for name in metric_names:
            assert ours._metrics["train"][name][-1] == pytest.approx(metrics[name], rel=1e-3, abs=1e-5), name


def fields(trainer):
    return trainer.train_dataset.select(range(COUNT)).to_list()


def test_every_loss_of_trl_is_offered(flags_for):
    trainer = tiny.trainer_of(dpo, **flags_for(dpo, trainer_args=["loss_weights=[1]"]))
    trainer.loss_types = ["no such loss"]
    with pytest.raises(ValueError, match="Should be one of") as refusal:
        tiny.step_of(trainer)
    assert set(str(refusal.value).split("[")[1].split("'")[1::2]) == set(LOSSES)


@pytest.mark.parametrize(
    "changes",
    [
        *(dict(loss_type=loss) for loss in LOSSES),
        dict(loss_type=["sigmoid", "sft", "aot"], trainer_args=["loss_weights=[1,0.3,2]"]),
        dict(loss_type=["sigmoid", "sft"], trainer_args=["loss_weights=[1,0.3]"]),
        dict(loss_type="sft", trainer_args=["use_weighting=true"]),
        dict(trainer_args=["ld_alpha=0.3", "f_divergence_type=js_divergence"]),
        dict(loss_type=["ipo", "sft"], fast=False),
        dict(loss_type=["ipo", "aot"], family="starcoder2"),
    ],
    ids=lambda changes: "-".join(map(str, changes.values())),
)
def test_dpo(flags_for, model_of, changes):
    changes = dict(changes)
    model = model_of(changes.pop("family", "llama"))
    if any(loss in str(changes.get("loss_type")) for loss in ("robust", "udpo", "aot", "exo_pair")):
        changes["label_smoothing"] = 0.1
    ours = tiny.trainer_of(dpo, **flags_for(dpo, model=model, **changes))
    tiny.wake(ours.model)

    wanted = stock_step(trl.DPOTrainer, ours, copy.copy(ours.args), fields(ours))
    rewards = ("rewards/chosen", "rewards/margins", "rewards/accuracies", "logps/rejected")
    assert_same_step(ours, wanted, (*rewards, "logits/chosen", "logits/rejected", "entropy", "mean_token_accuracy"))


@pytest.mark.parametrize("family", ["llama", "starcoder2"])
@pytest.mark.parametrize(
    "changes", [{}, dict(fast=False), dict(trainer_args=["loss_type=dft"]), dict(train_on="all")], ids=str
)
def test_sft(flags_for, model_of, family, changes):
    ours = tiny.trainer_of(sft, **flags_for(sft, model=model_of(family), **changes))
    tiny.wake(ours.model)

    wanted = stock_step(trl.SFTTrainer, ours, copy.copy(ours.args), fields(ours))
    assert_same_step(ours, wanted, ("entropy", "mean_token_accuracy"))


def test_a_reward_step_is_the_same_however_it_is_split(flags_for):
    ours = tiny.trainer_of(reward, **flags_for(reward))
    tiny.wake(ours.model)
    pairs = [{side: row["prompt_ids"] + row[side] for side in ("chosen_ids", "rejected_ids")} for row in fields(ours)]
    ours.model.train()
    loss = trl.RewardTrainer.compute_loss(ours, ours.model, ours._prepare_inputs(ours.data_collator(pairs)))
    loss.backward()
    metrics = {name: values[0] for name, values in ours._metrics["train"].items()}

    assert_same_step(ours, (loss.item(), tiny.gradients_of(ours.model), metrics), ("accuracy", "margin", "min_reward"))


def test_the_reward_model_beats_chance_and_saves_its_head(train, rows_of, capsys):
    run = train(reward, data=rows_of("dpo", 200), max_steps=40, batch_size=8, learning_rate=3e-3)

    assert run.series("eval_accuracy")[-1] > 0.8
    assert "base_model.model.score.weight" in run.weights
    said = capsys.readouterr().err
    assert "the score head is new" in said and "MISSING" not in said


@pytest.mark.parametrize("method", ["qlora", "full"])
def test_the_reference_is_computed_once_for_each_pair(train, monkeypatch, method):
    from fa2_recipes.objectives.reference import Reference

    computed, compute = [], Reference.compute
    monkeypatch.setattr(
        Reference,
        "compute",
        lambda self, model, batches: (
            computed.extend(row.key for batch in batches for row in batch.rows) or compute(self, model, batches)
        ),
    )
    run = train(dpo, method=method, max_steps=12, learning_rate=1e-4)

    assert len(computed) == len(set(computed)) == 24
    assert run.series("eval_loss")[-1] < run.series("eval_loss")[0] == pytest.approx(0.693147, abs=1e-6)


@pytest.mark.parametrize("recipe", [sft, dpo])
def test_full_fine_tuning_matches_the_padded_path(train, recipe):
    fast, padded = (train(recipe, str(fast), method="full", fast=fast, learning_rate=1e-4) for fast in (True, False))

    assert fast.record["results"]["execution"]["path"] == "fused"
    for name in ("loss", "grad_norm", "eval_loss"):
        assert fast.series(name) == pytest.approx(padded.series(name), rel=1e-3)


def test_evaluation_before_training_has_autocast(flags_for, model_of):
    trainer = tiny.trainer_of(dpo, **flags_for(dpo, model=model_of("starcoder2"), method="full", precision="bf16"))
    dtypes = []
    trainer.model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(
        lambda _, inputs: dtypes.append(inputs[0].dtype)
    )

    assert Trainer.evaluate(trainer)["eval_loss"] == pytest.approx(0.693147, abs=1e-6)
    assert set(dtypes) == {trainer.forward.dtype}

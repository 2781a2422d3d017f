"""Whole runs on rows with images, with the vision tower frozen and with an adapter on it."""

import functools
import math

import image_rows
import jobs
import multimodal
import pytest
import tiny
import tiny_vision
import torch
from peft import PeftModel

from fa2_recipes import cli, dpo, grpo, kto, merge, plan, sft
from fa2_recipes.data.images.picture import Picture
from fa2_recipes.errors import InputError
from fa2_recipes.execution import memory
from fa2_recipes.execution.tower_pass import TowerPass
from fa2_recipes.trained.saved import SavedModel
from fa2_recipes.trained.variants import BASE, TUNED, Variants

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
GRPO = dict(reward="exact_match", num_generations=2, max_completion_length=3, beta=0.1)


@pytest.fixture(scope="module")
def vision_of(tmp_path_factory):
    return functools.cache(lambda family: tiny_vision.save_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="module")
def images_of(tmp_path_factory):
    """8 rows with 8 images."""
    folder = tmp_path_factory.mktemp("images")
    return functools.cache(lambda task: tiny_vision.save_rows(folder / f"{task}.jsonl", task, 8))


@pytest.fixture
def flags(vision_of, images_of, tmp_path):
    def make(task="sft", family="smolvlm", name="run", **changes):
        usual = dict(model=vision_of(family), data=images_of(task), output_dir=tmp_path / name, method="lora", lora_r=4)
        return usual | dict(precision="fp32", batch_size=4, max_steps=4, learning_rate=1e-2, eval_fraction=0) | changes

    return make


@pytest.fixture
def encoded(monkeypatch):
    """Gets an entry for each image that a tower encodes."""
    seen, encode = [], TowerPass.__call__
    monkeypatch.setattr(TowerPass, "__call__", lambda self, images: seen.extend(images) or encode(self, images))
    return seen


@pytest.mark.parametrize(
    ("recipe", "task", "more"),
    [
        (sft, "sft", {}),
        (dpo, "dpo", {"method": "qlora"}),
        slow(kto, "kto", {}),
        slow(grpo, "grpo", GRPO | {"batch_size": 8}),
        slow(dpo, "dpo", {"method": "full", "learning_rate": 1e-4, "lora_r": None}),
        slow(dpo, "dpo", {"fast": False}),
    ],
)
def test_two_epochs_decode_and_encode_each_image_once(flags, encoded, monkeypatch, recipe, task, more):
    reads, inputs = [], Picture.inputs
    monkeypatch.setattr(Picture, "inputs", lambda self: reads.append(self.digest) or inputs(self))
    run = tiny.run(recipe, **flags(task, **more))

    assert len(encoded) == len(reads) == len(set(reads)) == 8
    assert run.record["results"]["execution"]["path"] == ("fused" if more.get("fast", True) else "padded")
    assert all(map(math.isfinite, run.series("loss")))
    if recipe is dpo:
        assert run.series("loss")[0] == pytest.approx(math.log(2))
    if more.get("method") == "full":
        assert tiny.distance(*(_vision_tensors(one) for one in (run.folder, flags()["model"]))) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "task", "family"), [(dpo, "dpo", "gemma3"), (kto, "kto", "qwen2_5_vl")])
def test_a_step_equals_the_stock_modules_on_padded_rows(flags, recipe, task, family):
    trainer = tiny.trainer_of(recipe, **flags(task, family))
    tiny.wake(trainer.model)
    assert trainer.forward.route.path == "fused"
    tiny.assert_same_step(tiny.step_of(trainer, 4), tiny.stock_step_of(trainer, 4))


def _vision_tensors(folder):
    return {key: value for key, value in multimodal.tower_tensors(folder).items() if "text_model" not in key}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl", "llava"])
def test_a_trained_tower_is_saved_opened_and_merged(flags, vision_of, family):
    run = tiny.run(sft, **flags(family=family, train_vision=True, max_steps=2))
    base, one = vision_of(family), image_rows.example(vision_of(family), [(40, 24, 0)])
    moved = {key.split(".")[3] for key, value in run.weights.items() if "lora_B" in key and value.any()}
    assert len(moved) == (2 if family == "qwen2_5_vl" else 3)
    assert {value.dtype for value in run.weights.values()} == {torch.float32}

    with torch.no_grad():
        wanted = {BASE: image_rows.stock_log_probs(stock := tiny_vision.load(base), one)}
        wanted[TUNED] = image_rows.stock_log_probs(PeftModel.from_pretrained(stock, run.folder), one)
    variants = Variants(SavedModel(merge.Config(run=str(run.folder), output_dir="unused")), torch.float32)
    for name in (TUNED, BASE, TUNED):
        with variants.use(name) as forward:
            torch.testing.assert_close(forward.log_probs(image_rows.rows_of([one]))[0][0], wanted[name])

    merge.main(merge.Config(run=str(run.folder), output_dir=f"{run.folder}-merged", dtype="fp32"))
    assert multimodal.tensors(f"{run.folder}-merged").keys() == multimodal.tensors(base).keys()
    with torch.no_grad():
        found = image_rows.stock_log_probs(tiny_vision.load(f"{run.folder}-merged"), one)
    torch.testing.assert_close(found, wanted[TUNED], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_dpo_with_a_trained_tower_keeps_the_rule_and_resumes(flags, tmp_path):
    settings = flags("dpo", "qwen2_5_vl", train_vision=True, method="qlora", precision="bf16", save_steps=2)
    whole = tiny.run(dpo, **settings)
    assert whole.audit["frozen weights"].startswith("bf16 (") and whole.audit["trainable weights"].startswith("fp32 (")
    assert whole.series("loss")[0] == pytest.approx(math.log(2))

    jobs.rewound(whole.folder, tmp_path / "again", 2)
    assert tiny.distance(tiny.run(dpo, **settings | {"output_dir": tmp_path / "again"}).weights, whole.weights) == 0
    later = tiny.run(
        sft,
        **flags(family="qwen2_5_vl", name="later", adapter=whole.folder, train_vision=True, lora_r=None, max_steps=1),
    )
    assert all(not torch.equal(value, later.weights[key]) for key, value in whole.weights.items() if "visual" in key)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"method": "full", "lora_r": None}, "--train_vision cannot take effect"),
        ({"family": "llava_next"}, "family that is described"),
        ({"family": "gemma3", "lora_dropout": 0.1}, "bare matrix"),
        ({"data": None}, "no row has an image"),
    ],
)
def test_train_vision_is_refused_where_it_cannot_take_effect(flags, rows_of, changes, cause):
    settings = flags(train_vision=True, **changes)
    with pytest.raises(InputError, match=cause):
        tiny.run(sft, **settings | {"data": settings["data"] or rows_of("sft")})


def test_train_vision_is_refused_under_a_strategy_that_shards(flags):
    with pytest.raises(InputError, match="cannot train under --strategy fsdp"):
        plan.main(cli.parse(plan.Config, tiny.argv(**flags(train_vision=True, strategy="fsdp"))))


def test_the_plan_counts_the_tower_only_for_rows_with_images(flags, rows_of, monkeypatch):
    seen, least = [], memory.least
    monkeypatch.setattr(memory, "least", lambda footprint, *rest: seen.append(footprint) or least(footprint, *rest))
    for changes in ({"data": rows_of("sft")}, {}, {"train_vision": True}):
        plan.main(cli.parse(plan.Config, tiny.argv(**flags(precision="bf16", **changes))))
    text, frozen, trained = seen

    tower = 2 * sum(value.numel() for value in _vision_tensors(flags()["model"]).values())
    assert frozen.weights - text.weights == trained.tower.weights == tower
    assert 0 == text.tower.per_token < frozen.tower.per_token < trained.tower.per_token


@pytest.mark.slow
def test_zero_3_trains_beside_a_frozen_tower(flags, tmp_path):
    jobs.needs_deepspeed("zero3")
    short = dict(batch_size=2, max_steps=3)
    jobs.launch(tmp_path, [dict(recipe=sft.__name__, flags=flags(name="zero3", strategy="zero3", **short))], 2)
    wanted = tiny.run(sft, **flags(**short)).series("loss")
    assert tiny.Finished(tmp_path / "zero3").series("loss") == pytest.approx(wanted, rel=1e-3)


@pytest.mark.slow
def test_two_processes_make_the_update_of_one(flags, tmp_path):
    # With two rows a step, a process at times has no image.
    short = dict(batch_size=2, max_steps=4)
    cases = {
        "fsdp": dict(strategy="fsdp"),
        "ddp": dict(train_vision=True),
        "padded": dict(train_vision=True, fast=False),
    }
    started = [dict(recipe=sft.__name__, flags=flags(name=name, **short, **more)) for name, more in cases.items()]
    jobs.launch(tmp_path, started, 2)

    frozen, trained = (tiny.run(sft, **flags(name=str(on), train_vision=on, **short)) for on in (False, True))
    for name, alone in zip(cases, (frozen, trained, trained), strict=True):
        assert tiny.Finished(tmp_path / name).series("loss") == pytest.approx(alone.series("loss"), rel=1e-3)

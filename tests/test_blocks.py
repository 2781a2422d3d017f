"""For each described family and each setting, the fused blocks give the stock modules' loss and gradients in fp32."""

import multimodal
import pytest
import tiny
import torch

from fa2_recipes import dpo, reward, sft
from fa2_recipes.batching.splitting import MicroBatch
from fa2_recipes.batching.steps import fetch
from fa2_recipes.execution import exposing
from fa2_recipes.execution.footprint import Saving
from fa2_recipes.models import families

pytest.importorskip("triton")

FAMILIES = sorted(families.by_model_type().keys() - {"qwen2_5_vl_text", "qwen3_vl_text"} | {"gemma4_moe"})
SETTINGS = {
    "qlora": {},
    "rslora": dict(method="lora", use_rslora=True, lora_r=24),
    "dropout": dict(lora_dropout=0.3),
    "dora": dict(use_dora=True),
    "dora-dropout": dict(use_dora=True, lora_dropout=0.3, method="lora"),
    "embeddings": dict(lora_modules_to_save=["embed_tokens", "lm_head"]),
    "full": dict(method="full"),
}


def cases():
    """Every pairing. `make test` takes a few of each family's, which between them have every setting."""
    for at, family in enumerate(FAMILIES):
        for place, setting in enumerate(SETTINGS):
            for recipe in (sft, dpo):
                is_quick = (at + place) % len(SETTINGS) == (0 if recipe is sft else 3)
                marks = () if is_quick else pytest.mark.slow
                yield pytest.param(
                    family, setting, recipe, marks=marks, id=f"{family}-{setting}-{recipe.__name__[12:]}"
                )


def assert_as_stock(trainer, count=6):
    """Also with every layer recomputed, and under dropout with the same masks on both sides."""
    forward, rows = trainer.forward, fetch(trainer.train_dataset, range(count))
    assert forward.route.path == "fused", forward.route.reason
    assert min(len(row.sequences[0].ids) for row in rows) > 7, "the rows must pass the windows"
    # A reference is taken at the first step, so the model moves only after one.
    if trainer.objective.needs_reference:
        tiny.step_of(trainer, count)
    tiny.wake(trainer.model)
    if trainer.recipe.method == "full":
        trainer.model.get_input_embeddings().weight.data.mul_(1.05)
    trainer.set_mode(trainer.model, training=True)
    tiny.without_stock_dropout(trainer)
    with exposing.same_dropout(forward.fused, MicroBatch(rows).packed, seed=5):
        kept = tiny.step_of(trainer, count)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(type(forward.plan), "saving", lambda plan, _: Saving(plan.footprint.layers, True))
            forward.fused.cache(0)
            recomputed = tiny.step_of(trainer, count)
        wanted = tiny.stock_step_of(trainer, count)
    tiny.assert_same_step(kept, wanted)
    tiny.assert_same_step(recomputed, wanted)


@pytest.mark.parametrize(("family", "setting", "recipe"), list(cases()))
def test_each_family_and_setting(flags_for, model_of, family, setting, recipe):
    # The balancing loss of experts depends on which tokens are computed together.
    more = ["router_aux_loss_coef=0", *(["disable_dropout=false"] if recipe is dpo else [])]
    trainer = tiny.trainer_of(
        recipe, **flags_for(recipe, model=model_of(family), trainer_args=more, **SETTINGS[setting])
    )

    stock = "the delta net in 1 of 2 layers, for the order of its projections' outputs"
    assert trainer.forward.route.reason.endswith(stock if family == "qwen3_next" else "they cover every part")
    assert_as_stock(trainer)


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "gemma4_unified", "mistral3", "qwen3_vl"])
def test_the_text_model_of_a_multimodal_checkpoint(flags_for, tmp_path, family):
    model = multimodal.save_model(tmp_path / "model", family)
    assert_as_stock(tiny.trainer_of(dpo, **flags_for(dpo, model=model)))


@pytest.mark.parametrize(
    ("family", "setting"), [("llama", "qlora"), ("gemma4_text", "dora"), ("granite", "full"), ("qwen3_moe", "rslora")]
)
def test_a_reward_model(flags_for, model_of, family, setting):
    assert_as_stock(tiny.trainer_of(reward, **flags_for(reward, model=model_of(family), **SETTINGS[setting])))


@pytest.mark.parametrize(
    "changes",
    [
        dict(method="lora"),
        dict(method="full"),
        dict(lora_target_modules=["v_proj", "up_proj"], lora_r=5, lora_alpha=7),
        dict(lora_target_modules=["q_proj", "v_proj", "down_proj"], lora_dropout=0.2, use_dora=True),
        dict(lora_target_modules=["k_proj", "gate_proj"], lora_dropout=0.2),
        dict(lora_target_modules=["gate_proj", "up_proj", "o_proj"]),
        dict(lora_target_modules=["all-linear", "embed_tokens"]),
        dict(
            lora_target_modules=["q_proj"], method="lora", lora_modules_to_save=["input_layernorm", "norm", "up_proj"]
        ),
        dict(special_tokens=["<tool>"]),
        dict(lora_r=5),
        dict(lora_r=40),
        dict(attention="eager"),
    ],
    ids=str,
)
def test_biases_and_adapters_of_other_shapes(flags_for, model_of, changes):
    model = model_of("llama", attention_bias=True, mlp_bias=True, num_hidden_layers=3)
    assert_as_stock(tiny.trainer_of(sft, **flags_for(sft, model=model, **changes)))


@pytest.mark.parametrize(
    ("family", "changes", "stock"),
    [
        ("llama", dict(hidden_act="relu2"), "the MLP in 2 of 2 layers, for the activation relu2"),
        ("qwen3", dict(attention_dropout=1e-9), "attention in 2 of 2 layers, for its dropout"),
        ("gemma4_text", dict(attention_dropout=1e-9), "attention in 4 of 4 layers, for its dropout"),
        ("gemma4_text", dict(hidden_activation="relu"), "the per-layer input in 4 of 4 layers, for the activation"),
        ("phi3", dict(resid_pdrop=1e-9), "they cover every part"),
    ],
)
def test_a_part_that_is_not_covered_stays_stock_and_is_named(flags_for, model_of, capsys, family, changes, stock):
    trainer = tiny.trainer_of(sft, **flags_for(sft, model=model_of(family, **changes)))

    assert stock in " ".join(capsys.readouterr().err.split())
    assert_as_stock(trainer)


def test_dropout_drops_its_share_anew_in_each_pass_and_none_in_evaluation(flags_for):
    trainer = tiny.trainer_of(sft, **flags_for(sft, lora_dropout=0.3))
    tiny.wake(trainer.model)
    state = torch.get_rng_state()
    first, second = tiny.step_of(trainer)[0], tiny.step_of(trainer)[0]
    torch.set_rng_state(state)

    assert tiny.step_of(trainer)[0] == first != second
    assert trainer.evaluate()["eval_loss"] == trainer.evaluate()["eval_loss"]
    masks = [projection.masks(7) for projection, _ in trainer.forward.fused.projections()]
    kept = torch.stack([one.factors(at, torch.empty(200, 128)) > 0 for one in masks for at in range(one.adapters)])
    assert kept.float().mean((1, 2)).tolist() == pytest.approx([0.7] * 14, abs=0.015)
    for series in (kept.flatten(1), kept.transpose(0, 1).flatten(1), kept.transpose(0, 2).flatten(1)):
        assert torch.corrcoef(series.float()).fill_diagonal_(0).abs().max() < 0.12

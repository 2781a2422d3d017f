"""Each family of model trains, on the path that suits it, and as it would on stock TRL."""

import dataclasses
import math

import pytest
import tiny
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from fa2_recipes import dpo, sft

# test_blocks.py has the gradients of every described family.
PATHS = {
    **dict.fromkeys(("llama", "gemma4_text", "qwen3_moe"), "fused"),
    **dict.fromkeys(("gpt2", "starcoder2", "qwen2_moe"), "packed"),
    "lfm2": "padded",
}


@pytest.mark.parametrize("recipe", [sft, dpo])
@pytest.mark.parametrize("family", PATHS)
def test_the_fast_path_trains_as_the_padded_one(train, model_of, family, recipe):
    # The balancing loss of experts depends on which tokens are computed together.
    # Under its usual epsilon, Adam makes a whole step of a gradient that is only rounding.
    flags = dict(model=model_of(family), trainer_args=["router_aux_loss_coef=0", "adam_epsilon=1e-4"])
    fast, padded = train(recipe, "fast", **flags), train(recipe, "padded", fast=False, **flags)

    assert fast.record["results"]["execution"]["path"] == PATHS[family]
    for name in ("loss", "grad_norm", "eval_loss"):
        assert fast.series(name) == pytest.approx(padded.series(name), rel=2e-4)
    assert tiny.distance(fast.weights, padded.weights) < 1e-3
    assert fast.series("eval_loss")[-1] < fast.series("eval_loss")[0]


@pytest.mark.parametrize("family", PATHS)
def test_bf16_passes_the_audit_and_the_adapter_loads_in_plain_peft(train, model_of, family):
    run = train(dpo, model=model_of(family), precision="bf16")

    assert run.record["results"]["execution"]["path"] == PATHS[family]
    audit = {row["check"]: row["found"] for row in run.record["audit"]}
    assert audit["policy pass"] == audit["evaluation pass"] == "autocast bf16, attention in bf16"
    assert {weight.dtype for weight in run.weights.values()} == {torch.float32}
    balancing = 0.001 * run.series("aux_loss")[0] if family.endswith("moe") else 0
    assert run.series("loss")[0] == pytest.approx(math.log(2) + balancing, abs=1e-6)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_of(family)), run.folder)
    trained = [weight for name, weight in model.named_parameters() if "lora_B" in name]
    assert trained and all(weight.any() for weight in trained)


@pytest.mark.parametrize(
    ("family", "reason"), [("mamba", "layers"), ("phimoe", "a sliding window that it does not hand")]
)
def test_models_with_layers_that_take_no_adapter_train_on_stock_trl(train, model_of, family, reason):
    run = train(sft, model=model_of(family), method="lora" if family == "mamba" else "qlora")

    execution = run.record["results"]["execution"]
    assert execution["path"] == "padded" and reason in execution["reason"]
    assert run.series("eval_loss")[-1] < run.series("eval_loss")[0]


@pytest.mark.parametrize(("family", "changes"), [("llama", dict(attention_dropout=0.1)), ("opt", dict(dropout=0.1))])
def test_dpo_turns_off_dropout_that_is_no_module(train, model_of, family, changes):
    run = train(dpo, model=model_of(family, **changes))
    assert run.series("loss")[0] == pytest.approx(math.log(2), abs=1e-6)


def test_experts_that_stay_in_full_width_are_named(train, model_of, capsys):
    train(sft, model=model_of("qwen3_moe", moe_intermediate_size=160, num_experts=8), max_steps=1)
    assert "stay in full width: their width is no multiple of 64" in " ".join(capsys.readouterr().err.split())


def test_rows_that_rescale_the_rotary_embedding_change_no_other_row(flags_for, tmp_path):
    rope = dict(rope_type="longrope", rope_theta=1e4, short_factor=[1.0] * 24, long_factor=[2.0] * 24)
    model = tiny.save_model(tmp_path / "model", "phi3", rope_parameters=rope, original_max_position_embeddings=40)
    trainer = tiny.trainer_of(sft, **flags_for(sft, model=model))
    tiny.wake(trainer.model)
    together = tiny.step_of(trainer, 16)
    assert {row.length > 42 for row in trainer.outcome.rows} == {False, True}
    trainer.forward.use(dataclasses.replace(trainer.forward.plan, capacity=1))
    tiny.assert_same_step(together, tiny.step_of(trainer, 16))


def test_all_linear_can_stand_beside_other_targets(train):
    usual, more = (
        train(sft, max_steps=1),
        train(sft, "more", max_steps=1, lora_target_modules=["all-linear", "embed_tokens"]),
    )
    assert {name.rpartition(".")[2] for name in more.weights.keys() ^ usual.weights.keys()} == {
        "lora_embedding_A",
        "lora_embedding_B",
    }

"""Each family of model trains, on the path that suits it, and as it would on stock TRL."""

import math

import pytest
import tiny
from peft import PeftModel
from transformers import AutoModelForCausalLM

from fa2_recipes import dpo, sft

PATHS = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), "fused"),
    **dict.fromkeys(("gemma2", "gemma3_text", "phi3", "gpt2", "qwen3_moe"), "packed"),
    "lfm2": "padded",
}


@pytest.mark.parametrize("recipe", [sft, dpo])
@pytest.mark.parametrize("family", PATHS)
def test_the_fast_path_trains_as_the_padded_one(train, model_of, family, recipe):
    # The balancing loss of experts depends on which tokens are computed together.
    flags = dict(model=model_of(family), trainer_args=["router_aux_loss_coef=0"])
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
    assert all(row["ok"] for row in run.record["audit"])
    balancing = 0.001 * run.series("aux_loss")[0] if family == "qwen3_moe" else 0
    assert run.series("loss")[0] == pytest.approx(math.log(2) + balancing, abs=1e-6)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_of(family)), run.folder)
    trained = [weight for name, weight in model.named_parameters() if "lora_B" in name]
    assert trained and all(weight.any() for weight in trained)

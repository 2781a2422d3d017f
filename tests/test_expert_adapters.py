"""`all-linear` adapts the experts and no router in every family, and the result is a plain PEFT adapter."""

import multimodal
import pytest
import tiny
import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from transformers import AutoModelForCausalLM

from fa2_recipes import cli, dpo, models, sft
from fa2_recipes.errors import InputError
from fa2_recipes.models import experts, loading, weights

FAMILIES = ["qwen3_moe", "qwen3_5_moe_text", "gpt_oss", "gemma4_moe", "mixtral", "glm4_moe", "qwen2_moe"]
IDS = torch.arange(3, 43)[None]


@pytest.fixture
def config_of(flags_for):
    return lambda model, **flags: cli.parse(sft.Config, tiny.argv(**flags_for(sft, model=model, **flags)))


def adapters_of(model):
    """The rank and the scale of each adapted layer."""
    layers = ((name, layer) for name, layer in model.named_modules() if isinstance(layer, LoraLayer))
    return {name: (layer.r["default"], layer.scaling["default"]) for name, layer in layers}


def assert_loads_in_plain_peft(model, base, folder):
    tiny.wake(model)
    model.save_pretrained(folder)
    plain = PeftModel.from_pretrained(base, folder)
    assert adapters_of(plain) == adapters_of(model)
    assert tiny.distance(plain(input_ids=IDS).logits, model.eval()(input_ids=IDS).logits) < 1e-5


@pytest.mark.parametrize("family", [*FAMILIES, *(f"whole {name}" for name in multimodal.WITH_EXPERTS)])
def test_all_linear_takes_the_experts_and_no_router(config_of, model_of, tmp_path, family):
    if family.startswith("whole"):
        folder = multimodal.save_model(tmp_path / "base", family.split()[1])
    else:
        # With so many layers, PEFT shortens the names of the targets.
        folder = model_of(family, **{"num_hidden_layers": 4} if family == "glm4_moe" else {})
    model = models.load(config_of(folder, method="lora"), torch.float32)

    stacks = [stack for _, stack in experts.all_stacks(model)]
    assert len(stacks) == sum(weight.dim() == 3 and ".experts." in name for name, weight in model.named_parameters())
    assert {(stack.adapter.r["default"], stack.adapter.scaling["default"]) for stack in stacks} == {(8, 2)}
    assert not {"gate", "router", "shared_expert_gate"} & {
        part for name in adapters_of(model) for part in name.split(".")
    }
    assert {value for name, value in adapters_of(model).items() if ".experts" not in name} == {(16, 2)}
    load = multimodal.load if family.startswith("whole") else AutoModelForCausalLM.from_pretrained
    assert_loads_in_plain_peft(model, load(folder), tmp_path / "adapter")


@pytest.mark.parametrize(
    ("flags", "rank", "scale"),
    [
        (dict(lora_r=1), 1, 32),
        (dict(lora_r=7, lora_alpha=10), 3, 10 / 7),
        (dict(lora_expert_r=5), 5, 2),
        (dict(use_rslora=True, lora_expert_r=2), 2, 8),
        (dict(lora_target_modules=["q_proj", "experts"]), 8, 2),
        (dict(lora_target_modules="experts"), 8, 2),
    ],
)
def test_the_rank_of_experts_keeps_the_scale(config_of, model_of, flags, rank, scale):
    model = loading.trainable_skeleton(config_of(model_of("gpt_oss"), **flags))
    for _, stack in experts.all_stacks(model):
        assert (stack.adapter.r["default"], stack.adapter.scaling["default"]) == (rank, pytest.approx(scale))


@pytest.mark.parametrize("flags", [dict(lora_dropout=0.1), dict(use_dora=True), dict(lora_expert_r=0)], ids=str)
@pytest.mark.parametrize("family", ["gpt_oss", "glm4_moe"])
def test_experts_stay_without_an_adapter_where_peft_has_none(config_of, model_of, tmp_path, capsys, family, flags):
    folder = model_of(family, **{"num_hidden_layers": 4} if family == "glm4_moe" else {})
    model = models.load(config_of(folder, method="lora", **flags), torch.float32)

    assert [name for name in adapters_of(model) if ".experts" in name] == []
    said = "they have no adapter" if "lora_expert_r" in flags else f"because PEFT cannot apply --{next(iter(flags))}"
    assert said in " ".join(capsys.readouterr().err.split())
    assert_loads_in_plain_peft(model, AutoModelForCausalLM.from_pretrained(folder), tmp_path / "adapter")


@pytest.mark.parametrize("flags", [dict(lora_dropout=0.1), dict(lora_expert_r=0)], ids=str)
def test_the_names_of_a_shared_expert_do_not_bring_the_others_back(config_of, model_of, flags):
    config = config_of(model_of("glm4_moe"), lora_target_modules=["gate_proj", "up_proj", "down_proj"], **flags)
    adapted = adapters_of(loading.trainable_skeleton(config))
    assert {name.split(".")[-2] for name in adapted} == {"mlp", "shared_experts"} and len(adapted) == 6


@pytest.mark.parametrize(
    ("family", "flags", "words"),
    [
        ("llama", dict(lora_expert_r=2), "has no stacks of experts"),
        ("llama", dict(lora_target_modules="experts"), "matches no such module"),
        ("qwen3_moe", dict(lora_target_modules=["q_proj", "gate_proj", "up_proj"]), "Write `experts` in place"),
        ("gpt_oss", dict(lora_target_modules="experts", lora_modules_to_save="experts"), "trains them whole"),
        ("gpt_oss", dict(lora_expert_r=-1), "Give 0 or more"),
        ("gpt_oss", dict(lora_expert_r=2, method="full"), "trains no adapter"),
        ("gpt_oss", dict(lora_expert_r=2, lora_target_modules="q_proj"), "Add `experts`"),
        ("gpt_oss", dict(lora_expert_r=0, lora_target_modules="experts"), "Drop one"),
        ("gpt_oss", dict(lora_expert_r=2, lora_dropout=0.1), "cannot apply --lora_dropout to experts"),
        ("qwen3_moe", dict(lora_target_modules="experts", use_dora=True), "cannot apply --use_dora to experts"),
    ],
)
def test_what_cannot_take_effect_is_refused_before_the_weights_load(
    config_of, model_of, monkeypatch, family, flags, words
):
    monkeypatch.delattr(weights, "read")
    with pytest.raises(InputError, match=words):
        models.load(config_of(model_of(family), **flags), torch.float32)


@pytest.mark.parametrize(
    ("family", "whole"), [("llama", "up_proj"), ("qwen3_5_moe_text", "shared_expert"), ("gpt_oss", "layers")]
)
def test_what_is_4_bit_cannot_train_whole(config_of, model_of, family, whole):
    with pytest.raises(InputError, match=r"whole, so that cannot be 4-bit.\s+Fix: Take --method lora"):
        models.load(config_of(model_of(family), lora_modules_to_save=whole), torch.float32)


@pytest.mark.parametrize(
    ("family", "whole"),
    [("qwen3_moe", "experts"), ("qwen3_moe", "mlp"), ("qwen3_5_moe_text", "experts"), ("gemma4_moe", "mlp")],
)
def test_modules_that_train_whole_do_not_change_what_all_linear_means(config_of, model_of, tmp_path, family, whole):
    model = models.load(config_of(model_of(family), method="lora", lora_modules_to_save=whole), torch.float32)

    adapted = {part for name in adapters_of(model) for part in name.split(".")}
    # Gemma 4's experts lie beside its `mlp`.
    assert adapted & {whole, "experts", "gate", "router", "shared_expert_gate"} == (
        {"experts"} if family == "gemma4_moe" else set()
    )
    assert_loads_in_plain_peft(model, AutoModelForCausalLM.from_pretrained(model_of(family)), tmp_path / "adapter")


def test_routers_train_when_they_are_named(train, model_of):
    base, name = model_of("qwen3_moe"), "model.layers.1.mlp.gate.weight"
    run = train(sft, model=base, lora_modules_to_save="gate", router_aux_loss_coef=0, max_steps=1)
    assert 0 < tiny.distance(run.weights[f"base_model.model.{name}"], multimodal.tensors(base)[name]) < 0.1


@pytest.mark.parametrize("fast", [True, False])
def test_dpo_goes_on_from_an_adapter_with_shared_and_routed_experts(train, model_of, fast):
    first = train(sft, "first", model=model_of("glm4_moe"), max_steps=1)
    run = train(dpo, model=None, adapter=first.folder, fast=fast, max_steps=1, trainer_args=["router_aux_loss_coef=0"])

    assert run.series("loss")[0] == pytest.approx(0.693147, abs=1e-5)
    assert {name: value.shape for name, value in run.weights.items()} == {n: v.shape for n, v in first.weights.items()}

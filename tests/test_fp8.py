"""`--frozen_products fp8`. A CPU computes the same products, so only the check of the device is lifted there."""

import json
import math
from pathlib import Path

import multimodal
import pytest
import tiny
import torch
from test_accuracy import scores_of
from test_blocks import SETTINGS
from test_memory import rows_of_length
from transformers import AutoConfig, AutoModelForCausalLM

from fa2_recipes import cli, dpo, grpo, kto, merge, models, reward, sft
from fa2_recipes.config.recipes import SFT
from fa2_recipes.errors import GuardError, InputError
from fa2_recipes.execution import memory, route
from fa2_recipes.fused import fused_model as fused_model
from fa2_recipes.fused.fp8_projection import Fp8Projection
from fa2_recipes.models import eight_bit
from fa2_recipes.models.loading import trainable_skeleton
from fa2_recipes.ops import fp8
from fa2_recipes.system import hardware

SLOW = pytest.mark.slow
FP8 = dict(frozen_products="fp8")
WHERE = [pytest.param("fp32", id="cpu"), pytest.param("bf16", id="gpu", marks=pytest.mark.gpu)]


@pytest.fixture
def emulated(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(hardware, "require_fp8", lambda _: None)


def woken(recipe, flags):
    trainer = tiny.trainer_of(recipe, **flags)
    tiny.wake(trainer.model)
    return trainer


@pytest.mark.parametrize(
    ("recipe", "family", "changes"),
    [
        (dpo, "qwen2", {}),
        (sft, "gemma3_text", dict(lora_r=5)),
        (sft, "gemma4_text", dict(lora_r=24, lora_target_modules=["q_proj", "down_proj"])),
        pytest.param(sft, "phi3", SETTINGS["rslora"], marks=SLOW),
        pytest.param(sft, "granite", SETTINGS["embeddings"], marks=SLOW),
        pytest.param(reward, "olmo3", {}, marks=SLOW),
        pytest.param(sft, "qwen3_5_text", {}, marks=SLOW),
        pytest.param(kto, "gemma2", {}, marks=SLOW),
    ],
)
def test_only_rounding_sets_it_apart_from_the_stock_modules(
    emulated, flags_for, model_of, monkeypatch, recipe, family, changes
):
    def product(_, rows, weight, scales, out=None):
        return torch.mul(rows.values * rows.scales[:, None] @ weight.float(), scales, out=out)

    # The delta net's merged projection then has a multiple of 16 outputs.
    model = model_of(family, **dict(linear_num_value_heads=8) if family == "qwen3_5_text" else {})
    trainer = woken(recipe, flags_for(recipe, model=model, **changes | FP8 | dict(method="lora")))
    # The activations get their scales, but stay in fp32.
    monkeypatch.setattr(fp8.Rounded, "empty_like", lambda x: fp8.Rounded(x.new_empty(x.shape), x.new_empty(len(x))))
    monkeypatch.setattr(Fp8Projection, "_product", product)
    assert all(type(projection) is Fp8Projection for projection, _ in trainer.forward.fused.projections())
    tiny.assert_same_step(tiny.step_of(trainer), tiny.stock_step_of(trainer))


@pytest.mark.parametrize("precision", WHERE)
@pytest.mark.parametrize("changes", [dict(method="qlora"), dict(method="lora", lora_dropout=0.1)], ids=str)
def test_the_rounding_is_that_of_fp8(emulated, flags_for, changes, precision):
    steps = []
    for products in ({}, FP8):
        trainer = woken(sft, flags_for(sft, precision=precision, **changes | products))
        trainer.forward.fused.seed = 1
        trainer.forward.fused.cache(1)
        steps.append(tiny.step_of(trainer))
    (usual_loss, usual), (loss, gradients) = steps

    assert loss == pytest.approx(usual_loss, rel=1e-2) and {one.dtype for one in gradients.values()} == {torch.float32}
    assert 0.02 < tiny.distance(gradients, usual) < 0.15


@pytest.mark.parametrize("precision", WHERE)
@pytest.mark.parametrize("method", ["qlora", "lora"])
def test_dpo_starts_at_ln_2_and_the_run_says_what_fp8_does(emulated, train, capsys, method, precision):
    run = train(dpo, method=method, precision=precision, max_steps=2, **FP8)
    said, found = " ".join(capsys.readouterr().err.split()), run.record["results"]["execution"]["fp8"]

    assert run.series("loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert 0.98 < found["gradient_cosine"] < 0.9999 and f"cosine of {found['gradient_cosine']:.3f}" in said
    assert run.audit["products in FP8"].startswith("frozen layers only")
    assert "this run logs are noisy" in said


@pytest.mark.parametrize("method", ["qlora", "lora"])
def test_layers_that_take_turns_in_one_buffer_give_the_same_step(emulated, flags_for, method):
    if torch.cuda.is_available():
        pytest.skip("FP8 products take bf16 on a GPU")
    trainer, steps = woken(sft, flags_for(sft, method=method, **FP8)), []
    for cached in (2, 0):
        trainer.forward.fused.cache(cached)
        steps += [tiny.step_of(trainer) for _ in range(2)]
    for step in steps[1:]:
        tiny.assert_same_step(step, steps[0])


@pytest.mark.parametrize("precision", WHERE)
def test_the_pass_without_the_adapter_is_that_of_a_new_adapter(emulated, flags_for, precision):
    trainer = tiny.trainer_of(dpo, **flags_for(dpo, precision=precision, **FP8))
    wanted = scores_of(trainer, 6)["log_probs"]
    tiny.wake(trainer.model)
    with trainer.forward.fused.without_adapter():
        assert tiny.distance(scores_of(trainer, 6)["log_probs"], wanted) < (1e-5 if precision == "fp32" else 1e-2)


@SLOW
@pytest.mark.parametrize("recipe", [sft, kto, grpo, reward], ids=lambda recipe: recipe.__name__)
def test_a_longer_run_goes_on_to_the_same_weights(emulated, train, recipe):
    flags = FP8 | dict(method="lora", trainer_args=["lr_scheduler_type=constant"], save_steps=1)
    flags |= dict(num_generations=3, max_completion_length=6, data=None) if recipe is grpo else {}
    whole = train(recipe, "whole", max_steps=2, **flags)
    assert "products in FP8" in {row["check"] for row in whole.record["audit"]}
    train(recipe, "parts", max_steps=1, **flags)
    assert tiny.distance(train(recipe, "parts", max_steps=2, **flags).weights, whole.weights) == 0


def test_lora_keeps_the_base_in_8_bits_and_merges_into_the_16_bit_one(emulated, flags_for, train, model_of, tmp_path):
    flags = FP8 | dict(method="lora", lora_target_modules=["q_proj"], max_steps=1)
    model = models.load(cli.parse(sft.Config, tiny.argv(**flags_for(sft, **flags))), torch.float32)
    base = AutoModelForCausalLM.from_pretrained(model_of("llama"))
    held, dense = (one.get_decoder().layers[1].mlp.up_proj for one in (model, base))
    assert isinstance(held, eight_bit.EightBitLinear) and held.weight.nbytes == dense.weight.numel()
    assert 0.01 < tiny.distance(held.dense().cpu(), dense.weight) < 0.04

    merge.main(cli.parse(merge.Config, tiny.argv(run=train(sft, **flags).folder, output_dir=tmp_path / "merged")))
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged").get_decoder().layers[1].mlp.up_proj
    assert torch.equal(merged.weight, dense.weight.to(merged.weight.dtype))


@SLOW
def test_the_text_model_of_a_wrapper_is_kept_in_8_bits(emulated, flags_for, tmp_path):
    flags = flags_for(sft, model=multimodal.save_model(tmp_path / "base", "gemma3"), method="lora", **FP8)
    trainer = tiny.trainer_of(sft, **flags)
    assert sum(isinstance(module, eight_bit.EightBitLinear) for module in trainer.model.modules()) == 2 * 7
    assert math.isfinite(tiny.step_of(trainer)[0])


def test_the_audit_stops_a_head_in_fp8(emulated, train, model_of, monkeypatch):
    def in_fp8(hidden, weight, *rest):
        (x, x_scales), (w, w_scales) = fp8.rounded(hidden.detach()), fp8.rounded(weight)
        torch._scaled_mm(x, w.T, x_scales[:, None], w_scales[None], out_dtype=torch.bfloat16)
        return usual(hidden, weight, *rest)

    usual = fused_model.score_tokens
    monkeypatch.setattr(fused_model, "score_tokens", in_fp8)
    with pytest.raises(GuardError, match="no frozen layer of the decoder"):
        train(sft, model=model_of("llama", vocab_size=400), **FP8)


def test_only_the_down_projections_take_full_accumulation(emulated, flags_for, monkeypatch):
    def noted(rows, weight, *scales, use_fast_accum, **options):
        shapes[use_fast_accum].add(frozenset(weight.shape))
        return usual(rows, weight, *scales, use_fast_accum=use_fast_accum, **options)

    trainer = woken(sft, flags_for(sft, precision="bf16" if torch.cuda.is_available() else "fp32", **FP8))
    usual, shapes, config = torch._scaled_mm, {True: set(), False: set()}, trainer.model.config
    monkeypatch.setattr(torch, "_scaled_mm", noted)
    tiny.step_of(trainer)
    assert shapes[False] == {frozenset((config.hidden_size, config.intermediate_size))}
    assert shapes[True] and not shapes[True] & shapes[False]


def test_wrong_products_are_refused_at_the_start(emulated, train, monkeypatch):
    usual = Fp8Projection._product
    monkeypatch.setattr(Fp8Projection, "_product", lambda *arguments: usual(*arguments).flip(1))
    with pytest.raises(InputError, match="cosine of only"):
        train(sft, **FP8)


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("llama", dict(method="full"), "no frozen weights"),
        ("llama", dict(fast=False), "only the fused blocks"),
        ("llama", dict(strategy="fsdp"), "whole weights on each GPU"),
        ("llama", dict(use_dora=True), "DoRA needs"),
        ("llama", dict(method="lora", lora_target_modules=["q_proj"], lora_modules_to_save=["mlp"]), "train whole"),
        ("qwen3_moe", {}, "has experts"),
        ("starcoder2", {}, "no description"),
        ("qwen3_5_text", {}, "multiples of 16"),
    ],
)
def test_what_cannot_take_fp8_is_refused_before_the_weights_load(train, model_of, monkeypatch, family, changes, words):
    monkeypatch.setattr(models, "load", None)
    with pytest.raises(InputError, match=words):
        train(sft, model=model_of(family), max_memory="1GiB", **FP8 | changes)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_device_without_fp8_is_refused(train):
    with pytest.raises(InputError, match=r"compute capability 8\.9 or later, and this is the \w+ CPU"):
        train(sft, **FP8)


def needs_of_the_8b_shape(folder, rows, **flags):
    shape = dict(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)
    AutoConfig.for_model("llama", **shape).save_pretrained(folder)
    config = sft.Config(model=str(folder), method="lora", **flags)
    model = trainable_skeleton(config)
    way = route.choose(model, route.ForwardSettings.of(config, SFT))
    return memory.needs(model, config, SFT, way, torch.bfloat16, [rows], 1)


def test_lora_of_the_8b_shape_is_planned_in_16_gib(tmp_path):
    usual, rounded = (needs_of_the_8b_shape(tmp_path, rows_of_length(2048, 2), **flags) for flags in ({}, FP8))

    assert usual[0].weights - rounded[0].weights == 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    assert memory.least(*rounded) < 12 * 2**30


# In 16 GiB, the earlier commit took micro-batches of 2,048 tokens.
@pytest.mark.parametrize(("results", "commit"), [("h100", ""), ("earlier-commits", "@4f496a4")])
def test_the_plan_knows_that_small_micro_batches_are_slow(tmp_path, results, commit):
    cells = json.loads((Path(__file__).parents[1] / f"benchmarks/results/{results}.json").read_text())
    roomy, tight = (cells[f"llama-3-8b:sft:ours-lora-fp8{budget}{commit}"] for budget in ("", "-16gib"))
    footprint, workload = needs_of_the_8b_shape(tmp_path, rows_of_length(192, 64), batch_size=64, **FP8)

    def cost(cell):
        settings = (cell["execution"][key] for key in ("memory_budget", "micro_batch_tokens", "cached_layers"))
        return memory.Plan(footprint, *settings).cost(workload)

    assert cost(tight) / cost(roomy) == pytest.approx(roomy["tokens_per_second"] / tight["tokens_per_second"], rel=0.1)
    assert memory.choose(footprint, workload, 16 * 2**30).capacity >= 4096

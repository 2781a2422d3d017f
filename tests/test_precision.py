"""The four steps, in the recipes and in a script of one's own, and the audit that proves them."""

import importlib.util
import math
import re
from pathlib import Path

import pytest
import tiny
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForTokenClassification,
    BitsAndBytesConfig,
    Trainer,
    TrainingArguments,
)

from fa2_recipes import dpo, precision, reward, sft
from fa2_recipes.errors import GuardError, InputError
from fa2_recipes.system import hardware

PAIRS = [{"prompt": f"the {word}", "chosen": " red cat", "rejected": " blue dog"} for word in tiny.WORDS]


def load_4bit(folder, auto=AutoModelForCausalLM, skip=None, **options):
    """With bitsandbytes' defaults, which compute in fp32."""
    four_bits = BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=skip)
    return auto.from_pretrained(folder, quantization_config=four_bits, use_kernels=False, **options)


@pytest.fixture(scope="module")
def prequantized(tmp_path_factory, model_of):
    """An fp16 checkpoint in 4 bits that asks for fp32 compute, so that each step has something to do."""
    folder = tmp_path_factory.mktemp("prequantized")
    load_4bit(model_of("llama"), dtype=torch.float16).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def edited(recipe, folder, pattern, replacement):
    source, count = re.subn(pattern, replacement, Path(recipe.__file__).read_text())
    assert count == 1
    path = folder / f"{recipe.__name__.rpartition('.')[2]}_edited.py"
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(importlib.sys.modules, path.stem, module)
        spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("recipe", [sft, dpo, reward])
@pytest.mark.parametrize(
    ("line", "replacement", "message"),
    [
        (r"precision\.set_compute_dtype\(.*", "", r"q_proj\.base_layer is fp32, not bf16(?s:.*)step 1"),
        (r"precision\.cast_frozen\(.*", "", r"embed_tokens\.weight is fp16, not bf16(?s:.*)step 2"),
        (r"settings \|= precision.*", "", r"is bf16, not fp32(?s:.*)step 3"),
        (r"with precision\.fp32_trainable\(model\)", "if True", r"lora_A\.default\.weight is bf16(?s:.*)step 4"),
    ],
    ids=["1", "2", "3", "4"],
)
def test_without_any_one_step_the_audit_fails(flags_for, prequantized, tmp_path, recipe, line, replacement, message):
    flags = flags_for(recipe, model=prequantized, precision="bf16")
    with pytest.raises(GuardError, match=message):
        tiny.run(edited(recipe, tmp_path, line, replacement), **flags)
    assert not flags["output_dir"].exists()


@pytest.mark.parametrize("recipe", [sft, dpo, reward])
def test_with_all_four_it_passes(train, prequantized, recipe):
    audit = train(recipe, model=prequantized, precision="bf16").audit

    dtypes = dict.fromkeys(("4-bit compute dtype", "frozen weights"), "bf16")
    dtypes |= dict.fromkeys(("rotary frequencies", "trainable weights", "gradients", "optimizer state"), "fp32")
    assert {check: audit[check].partition(" (")[0] for check in dtypes} == dtypes
    for kind in ("policy", "evaluation", *["reference"] * (recipe is dpo)):
        assert audit[f"{kind} pass"] == "autocast bf16, attention in bf16"
    assert float(audit["values an update changed"].partition("%")[0]) > 90
    assert ("policy = reference at start" in audit) == (recipe is dpo)


@pytest.mark.parametrize("whole", [None, ["embed_tokens", "lm_head"]])
def test_dpo_from_an_adapter_at_a_tiny_rate_moves_nearly_every_value(train, model_of, whole):
    start = train(sft, "start", model=model_of("qwen2"), precision="bf16", lora_modules_to_save=whole)
    run = train(dpo, model=None, adapter=start.folder, precision="bf16", learning_rate=1e-6, max_steps=10)

    assert run.series("loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert torch.cat([(run.weights[name] != old).flatten() for name, old in start.weights.items()]).float().mean() > 0.9
    # Ten steps at this rate move a value by 1e-5 at most. Rounding it to bf16 on the way in would move it further.
    assert max((run.weights[name] - old).abs().max() for name, old in start.weights.items()) < 2e-5
    assert not (run.folder / "ref").exists()


def test_tied_embeddings_that_train_stay_tied(train, model_of):
    run = train(sft, model=model_of("qwen2"), lora_modules_to_save=["embed_tokens"], precision="bf16")
    base = AutoModelForCausalLM.from_pretrained(model_of("qwen2"))
    before = base.lm_head.weight.detach().clone()
    merged = PeftModel.from_pretrained(base, run.folder).merge_and_unload()

    assert torch.equal(merged.lm_head.weight, merged.model.embed_tokens.weight)
    assert tiny.distance(merged.lm_head.weight, before) > 0.01


def stock_dpo(model, tmp_path, audit, steps=True, **changes):
    """Somebody's own script, on TRL's own trainer."""
    settings = dict(max_steps=4, learning_rate=1e-6, per_device_train_batch_size=4, report_to="none", disable_tqdm=True)
    args = trl.DPOConfig(tmp_path / "own", **settings | changes, **precision.autocast_args(torch.bfloat16))
    options = dict(args=args, train_dataset=Dataset.from_list(PAIRS), processing_class=tiny.tokenizer())
    precision.set_compute_dtype(model, torch.bfloat16)
    precision.cast_frozen(model, torch.bfloat16)
    if not steps:
        return trl.DPOTrainer(model, **options, callbacks=[audit])
    with precision.fp32_trainable(model):
        return trl.DPOTrainer(model, **options, callbacks=[audit])


@pytest.fixture
def adapted(model_of):
    lora = LoraConfig(
        target_modules=["q_proj", "embed_tokens"],
        modules_to_save=["norm"],
        init_lora_weights=False,
        task_type="CAUSAL_LM",
    )
    model = get_peft_model(load_4bit(model_of("llama")), lora)
    for name, weight in model.named_parameters():
        if "lora_embedding" in name:
            weight.data.mul_(0.2)
    return model


def test_in_an_own_script_the_adapter_keeps_every_bit_and_equals_its_reference(adapted, tmp_path):
    before = {name: weight.detach().clone() for name, weight in adapted.named_parameters() if weight.requires_grad}
    trainer = stock_dpo(adapted, tmp_path, audit := precision.Audit())

    assert all(torch.equal(adapted.get_parameter(name), values) for name, values in before.items())
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert {"reference pass", "policy = reference at start"} <= {row["check"] for row in audit.results if row["ok"]}
    assert not adapted._forward_pre_hooks and not adapted._forward_hooks


def test_the_audit_shows_all_that_stock_trl_does_wrong(adapted, tmp_path):
    stock_dpo(adapted, tmp_path, audit := precision.Audit(strict=False), steps=False).train()

    assert {row["check"] for row in audit.results if not row["ok"]} == {
        *("trainable weights", "gradients", "optimizer state"),
        *("values an update changed", "policy = reference at start"),
    }


def test_the_audit_changes_nothing(model_of, tmp_path):
    def trained(callback):
        torch.manual_seed(0)
        model = get_peft_model(load_4bit(model_of("llama")), LoraConfig(lora_dropout=0.1, task_type="CAUSAL_LM"))
        stock_dpo(model, tmp_path, callback, learning_rate=1e-3).train()
        return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}

    from transformers import TrainerCallback

    assert tiny.distance(trained(precision.Audit()), trained(TrainerCallback())) == 0


def critic(model, tmp_path, dtype=torch.bfloat16, **changes):
    rows = Dataset.from_list([{"input_ids": [5 + i, 6, 7, 8], "labels": [0, 1, 0, 1]} for i in range(8)])
    settings = dict(max_steps=8, learning_rate=1e-2, per_device_train_batch_size=4, disable_tqdm=True, logging_steps=1)
    args = TrainingArguments(tmp_path / "critic", **settings | changes, **precision.autocast_args(dtype))
    with precision.fp32_trainable(model):
        return Trainer(model, args, train_dataset=rows, callbacks=[precision.Audit()])


@pytest.fixture
def critic_model(model_of):
    model = load_4bit(model_of("llama"), AutoModelForTokenClassification, ["score"], dtype=torch.bfloat16)
    model = get_peft_model(model, LoraConfig(task_type="TOKEN_CLS"))
    precision.set_compute_dtype(model, torch.bfloat16)
    precision.cast_frozen(model, torch.bfloat16)
    return model


def test_a_token_classification_critic_trains_and_saves_its_head_in_fp32(critic_model, tmp_path):
    trainer = critic(critic_model, tmp_path)
    trainer.train()
    trainer.save_model()

    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0] / 2
    assert (
        load_file(tmp_path / "critic/adapter_model.safetensors")["base_model.model.score.weight"].dtype == torch.float32
    )


def test_a_new_head_that_was_made_a_4_bit_layer_is_explained(model_of):
    with pytest.raises(InputError, match="llm_int8_skip_modules"):
        precision.set_compute_dtype(load_4bit(model_of("llama"), AutoModelForTokenClassification), torch.bfloat16)


def test_the_audit_catches_rounded_rotary_frequencies(critic_model, tmp_path):
    critic_model.base_model.model.model.rotary_emb.to(torch.bfloat16)
    with pytest.raises(GuardError, match=r"rotary_emb\.inv_freq is bf16"):
        critic(critic_model, tmp_path).train()


def test_the_audit_catches_gradients_that_are_all_zero(critic_model, tmp_path):
    critic_model.base_model.model.score.register_forward_hook(lambda module, inputs, output: output * 0)
    with pytest.raises(GuardError, match="Every gradient was zero"):
        critic(critic_model, tmp_path).train()


def test_the_audit_catches_fp32_at_an_attention_kernel(critic_model, tmp_path):
    attention = critic_model.base_model.model.model.layers[1].self_attn
    plain = attention.forward

    def without_autocast(*args, **kwargs):
        with torch.autocast(hardware.device().type, enabled=False):
            states = torch.ones(1, 1, 2, 8, device=hardware.device())
            torch.nn.functional.scaled_dot_product_attention(states, states, states)
        return plain(*args, **kwargs)

    attention.forward = without_autocast
    with pytest.raises(GuardError, match="The policy pass ran attention in bf16, fp32"):
        critic(critic_model, tmp_path).train()


def test_a_slow_warm_up_is_not_taken_for_lost_updates(train):
    run = train(sft, method="full", learning_rate=1e-8, max_steps=12, trainer_args=["warmup_steps=10"])
    # The audit has waited for a step that was large enough, and has judged that one.
    assert 10 <= float(run.audit["values an update changed"].partition("%")[0]) < 50
    with pytest.raises(GuardError, match="changed only"):
        train(sft, "lost", method="full", learning_rate=1e-13)
    lost = tiny.Finished(run.folder.with_name("lost")).record
    assert lost["status"] == "failed" and [row["ok"] for row in lost["audit"]].count(False) == 1


def test_cast_frozen_spares_what_must_stay_fp32_and_keeps_ties(model_of):
    base = AutoModelForCausalLM.from_pretrained(model_of("qwen2"))
    base._keep_in_fp32_modules_strict, base._keep_in_fp32_modules = ["input_layernorm"], ["post_attention_layernorm"]
    model = get_peft_model(base, LoraConfig())
    layer, frequencies = base.model.layers[0], base.model.rotary_emb.inv_freq.clone()

    for dtype, kept_in_fp16_only in ((torch.float16, torch.float32), (torch.bfloat16, torch.bfloat16)):
        precision.cast_frozen(model, dtype)
        assert layer.input_layernorm.weight.dtype == layer.self_attn.q_proj.lora_A.default.weight.dtype == torch.float32
        assert layer.post_attention_layernorm.weight.dtype == kept_in_fp16_only
        assert base.lm_head.weight is base.model.embed_tokens.weight and base.lm_head.weight.dtype == dtype
        assert torch.equal(base.model.rotary_emb.inv_freq, frequencies)


@pytest.mark.parametrize(
    ("device", "native", "chosen", "refused"),
    [
        ("cuda", True, torch.bfloat16, None),
        ("cuda", False, torch.float16, "bf16"),
        ("cpu", False, torch.float32, "fp16"),
    ],
)
def test_auto_follows_the_hardware(monkeypatch, device, native, chosen, refused):
    monkeypatch.setattr(hardware, "device", lambda: torch.device(device))
    monkeypatch.setattr(hardware, "has_native_bf16", lambda: native)
    monkeypatch.setattr(hardware, "name", lambda: "device")

    assert precision.choose() == chosen
    assert precision.autocast_args(chosen)["fp16"] == (chosen == torch.float16)
    with pytest.raises(InputError):
        precision.choose(refused or "pure_bf16")


@pytest.mark.parametrize("setting", ["bf16=false", "bf16_full_eval=true", 'model_init_kwargs={"dtype":"float16"}'])
def test_pure_half_precision_is_refused_with_the_reason(train, setting):
    with pytest.raises(InputError, match="round away"):
        train(sft, trainer_args=[setting])

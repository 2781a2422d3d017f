"""QLoRA holds the experts in NF4, and every command computes with exactly those weights."""

import json
import subprocess
import sys
from pathlib import Path

import multimodal
import pytest
import tiny
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from datasets import Dataset
from jobs import launch, needs_deepspeed, seen_by
from peft import PeftModel
from test_stored_forms import MXFP4, quantize
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from fa2_recipes import chat, cli, dpo, export, merge, models, precision, sft
from fa2_recipes import eval as evaluation
from fa2_recipes.config.recipes import SFT
from fa2_recipes.errors import GuardError, InputError
from fa2_recipes.execution import footprint, route
from fa2_recipes.execution.workload import Workload
from fa2_recipes.models import experts, loading
from fa2_recipes.terminal import console

FAMILIES = ["qwen3_moe", "gpt_oss", "gemma4_moe", "qwen3_5_moe"]
IDS = torch.arange(3, 43).view(2, 20)
ON_CPU = dict(device_map="cpu", use_kernels=False, attn_implementation="eager")
# Loads a model as a recipe does, and prints by how many bytes the process has grown at its peak.
PEAK = """
import re, sys, torch
from fa2_recipes import cli, models, sft

def resident(kind):
    return 1024 * int(re.search(kind + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

def load(folder):
    return models.load(cli.parse(sft.Config, ["--model", folder, "--data", "none"]), torch.bfloat16)

load(sys.argv[1])
# The peak starts again here, so that it leaves out the libraries' start.
open("/proc/self/clear_refs", "wb", buffering=0).write(b"5")
before, reserved = resident("VmRSS"), torch.cuda.memory_reserved()
load(sys.argv[2])
print(torch.cuda.max_memory_reserved() - reserved, resident("VmHWM") - before)
"""


def call(command, **flags):
    command.main(cli.parse(command.Config, tiny.argv(**flags)))


def whole(folder):
    is_multimodal = "text_config" in Path(folder, "config.json").read_text()
    return multimodal.load(folder) if is_multimodal else AutoModelForCausalLM.from_pretrained(folder, **ON_CPU)


def rounded(folder):
    """The dense model, with each matrix and stack of its text layers but the routers' taken through NF4 and back."""
    model = whole(folder)
    for name, weight in model.get_decoder().layers.named_parameters():
        is_spared = {"gate", "router", "shared_expert_gate", "conv1d"} & set(name.split(".")) or name.endswith("bias")
        if weight.dim() > 1 and not is_spared:
            packed = quantize_4bit(weight.data.flatten(0, -2), compress_statistics=True, quant_type="nf4")
            weight.data = dequantize_4bit(*packed).view(weight.shape)
    return model


def logits(model):
    with torch.no_grad():
        return model(input_ids=IDS.to(model.device)).logits.cpu()


@pytest.fixture
def base_of(model_of, tmp_path):
    return lambda family: (
        multimodal.save_model(tmp_path / "base", family) if family in multimodal.WITH_EXPERTS else model_of(family)
    )


@pytest.fixture
def config_of(flags_for):
    return lambda model, **flags: cli.parse(sft.Config, tiny.argv(**flags_for(sft, model=model, **flags)))


@pytest.mark.parametrize("family", [*FAMILIES, "mixtral", "glm4_moe"])
def test_the_loss_and_gradients_are_pefts_on_the_dequantized_weights(config_of, base_of, tmp_path, family):
    ours = models.load(config_of(base := base_of(family)), torch.float32)
    assert {(s.weight.dtype, s.quant_state.nested) for _, s in experts.all_stacks(ours)} == {(torch.uint8, True)}
    precision.set_compute_dtype(ours, torch.float32)
    tiny.wake(ours)
    ours.save_pretrained(tmp_path / "adapter")
    plain = PeftModel.from_pretrained(rounded(base), tmp_path / "adapter", is_trainable=True, torch_device="cpu")

    def step(model):
        loss = model(input_ids=IDS.to(model.device), labels=IDS.to(model.device)).loss
        loss.backward()
        return loss.item(), {name: grad.cpu() for name, grad in tiny.gradients_of(model).items()}

    tiny.assert_same_step(step(ours), step(plain))


@pytest.mark.parametrize("family", [FAMILIES[0], *(pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES[1:])])
def test_a_run_scores_chats_and_merges_as_it_trained(train, base_of, tmp_path, capsys, family):
    run = train(sft, model=(base := base_of(family)), learning_rate=3e-3, router_aux_loss_coef=0)
    assert "weights were quantized to NF4 as they loaded" in capsys.readouterr().err
    call(evaluation, run=run.folder, answers=0, json=True)
    found = json.loads(capsys.readouterr().out)["models"]
    for name, when in (("base", "eval_before"), ("tuned", "eval_after")):
        assert found[name]["loss"]["value"] == pytest.approx(run.record["results"][when]["eval_loss"], rel=1e-4)

    call(merge, run=run.folder, output_dir=tmp_path / "merged", dtype="fp32")
    plain = PeftModel.from_pretrained(rounded(base), run.folder, torch_device="cpu")
    assert tiny.distance(logits(whole(tmp_path / "merged")), logits(plain)) < 1e-5
    assert multimodal.tensors(tmp_path / "merged").keys() == multimodal.tensors(base).keys()

    capsys.readouterr()
    call(chat, run=run.folder, prompt="the cat", max_new_tokens=5)
    tokenizer = tiny.tokenizer()
    prompt = tokenizer.apply_chat_template([dict(role="user", content="the cat")], add_generation_prompt=True)
    ids = plain.generate(input_ids=torch.tensor([prompt["input_ids"]]), max_new_tokens=5, do_sample=False)
    answer = tokenizer.decode(ids[0, len(prompt["input_ids"]) :], skip_special_tokens=True)
    assert capsys.readouterr().out.split() == console.plain(answer).split()


def test_an_exported_adapter_is_measured_on_the_dense_experts(train, model_of, tmp_path, capsys):
    run = train(sft, model=model_of("qwen3_moe"), max_steps=1)
    call(export, run=run.folder, format="adapter", output_dir=tmp_path / "out", allow_failed_check=True)
    assert "serving it on the 16-bit base moved them by" in " ".join(capsys.readouterr().err.split())


def test_a_checkpoint_in_4_bits_gets_its_experts_quantized_too(config_of, model_of, tmp_path):
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    base = model_of("qwen3_moe")
    AutoModelForCausalLM.from_pretrained(base, quantization_config=nf4, **ON_CPU).save_pretrained(tmp_path / "4bit")
    tiny.tokenizer().save_pretrained(tmp_path / "4bit")
    model = models.load(config_of(tmp_path / "4bit"), torch.float32)
    precision.set_compute_dtype(model, torch.float32)
    assert tiny.distance(logits(model), logits(rounded(base))) < 1e-4


def test_experts_that_train_whole_stay_dense(train, model_of):
    run = train(sft, model=model_of("gpt_oss"), lora_modules_to_save="experts", max_steps=1, method="lora")
    assert run.weights["base_model.model.model.layers.0.mlp.experts.down_proj"].shape == (4, 192, 128)
    with pytest.raises(InputError, match="whole, so that cannot be 4-bit"):
        train(sft, "further", model=None, adapter=run.folder, method="qlora")
    run = train(sft, "qlora", model=model_of("gpt_oss"), lora_modules_to_save="experts", max_steps=1)
    assert run.weights["base_model.model.model.layers.0.mlp.experts.down_proj"].shape == (4, 192, 128)


def test_the_audit_sees_experts_that_missed_step_1(train, model_of, monkeypatch):
    def undo_step_1(model, dtype):
        for _, stack in experts.all_stacks(model):
            stack.quant_state.dtype = torch.float32

    monkeypatch.setattr(precision, "cast_frozen", undo_step_1)
    with pytest.raises(GuardError, match=r"4-bit compute dtype: \S+experts\S+_proj is fp32, not bf16"):
        train(sft, model=model_of("gpt_oss"), precision="bf16")


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma4_moe"])
def test_the_plan_counts_the_bytes_that_are_held(config_of, model_of, family):
    config = config_of(model_of(family, moe_intermediate_size=512))
    model, objective = models.load(config, torch.bfloat16), SFT
    precision.cast_frozen(model, torch.bfloat16)
    states = [weight.quant_state for weight in model.parameters() if hasattr(weight, "quant_state")]
    held = sum(weight.nbytes for weight in model.parameters()) + sum(state.absmax.nbytes for state in states)

    rows = Dataset.from_list([{"input_ids": [5, 6], "labels": [-100, 6], "length": 2}])
    workload = Workload([rows], objective, batch_size=1, processes=1, packed=True)
    for one in (model, loading.trainable_skeleton(config)):
        way = route.choose(one, route.ForwardSettings.of(config, objective))
        planned = footprint.measure(one, config, objective, way, torch.bfloat16, workload, 1)
        assert planned.weights == pytest.approx(held, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("_device", ["any", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_dense_model_is_never_whole_in_memory(model_of, tmp_path, _device):
    shape = dict(hidden_size=256, moe_intermediate_size=256, num_experts=16, num_hidden_layers=48)
    large = tiny.save_model(tmp_path / "large", "qwen3_moe", torch.bfloat16, **shape)
    ended = subprocess.run([sys.executable, "-c", PEAK, model_of("qwen3_moe"), large], capture_output=True, text=True)

    assert ended.returncode == 0, ended.stderr
    dense = (tmp_path / "large/model.safetensors").stat().st_size
    on_gpu, on_host = (int(peak) / dense for peak in ended.stdout.split()[-2:])
    assert on_gpu < 0.65 and on_host < 0.65, (on_gpu, on_host)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "zero2", "zero3"])
def test_sharded_runs_train_as_one_process_does(flags_for, model_of, tmp_path, strategy):
    needs_deepspeed(strategy)
    cases = {"qwen3_moe": sft, "gpt_oss": dpo}
    bases = {"qwen3_moe": model_of("qwen3_moe"), "gpt_oss": quantize(model_of("gpt_oss"), tmp_path / "mxfp4", MXFP4)}

    def flags(family, name, **more):
        settings = ["router_aux_loss_coef=0", "adam_epsilon=1e-4"]
        # ZeRO-3 holds no 4-bit weights.
        more["method"] = "lora" if strategy == "zero3" else "qlora"
        return flags_for(cases[family], f"{family}-{name}", model=bases[family], trainer_args=settings, **more)

    jobs = [dict(recipe=recipe.__name__, flags=flags(f, "many", strategy=strategy)) for f, recipe in cases.items()]
    launch(tmp_path, jobs, 2)
    for family, recipe in cases.items():
        one, many = tiny.run(recipe, **flags(family, "one")), tiny.Finished(tmp_path / f"{family}-many")
        assert many.series("loss") == pytest.approx(one.series("loss"), rel=2e-4)
        assert tiny.distance(many.weights, one.weights) < 1e-3
        assert seen_by(0, many.folder)["sharded"] == (strategy != "zero2")

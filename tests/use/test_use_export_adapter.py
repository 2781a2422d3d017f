"""`export --format adapter`. vLLM is not installed, so its way of reading an adapter is written out in `updates`."""

import json
import re
import shlex
import subprocess
import sys

import multimodal
import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from fa2_recipes import export
from fa2_recipes.errors import GuardError, InputError

BOTH_STACKS = ["experts.gate_up_proj", "experts.down_proj"]
PLAIN = dict(use_kernels=False, attn_implementation="eager")


def updates(folder):
    """What the adapter adds to each weight, read with one rank and one scale."""
    config, weights = (
        json.loads((folder / "adapter_config.json").read_text()),
        load_file(folder / "adapter_model.safetensors"),
    )
    scale = config["lora_alpha"] / (config["r"] ** 0.5 if config["use_rslora"] else config["r"])
    found = {}
    for key in (key for key in weights if ".lora_A." in key):
        a, b = weights[key], weights[key.replace("lora_A", "lora_B")]
        assert len(a) == config["r"]
        found[key.removeprefix("base_model.model.").replace("lora_A.", "")] = scale * b @ a
    return found


def foreign(folder, base, **settings):
    """Saves an adapter as PEFT makes it, and returns its model."""
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, **PLAIN), LoraConfig(**settings))
    tiny.wake(model)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", dict(target_modules="all-linear", use_rslora=True)),
        ("llama", dict(target_modules="all-linear", rank_pattern={"q_proj": 12}, alpha_pattern={"up_proj": 3})),
        ("qwen3_moe", dict(target_modules="all-linear")),
        ("qwen3_5_moe_text", dict(target_modules=["q_proj"], target_parameters=BOTH_STACKS)),
        ("mixtral", dict(target_modules=["q_proj"], target_parameters=BOTH_STACKS)),
    ],
    ids=["rslora", "patterns", "all of the experts", "no tower", "experts under other names"],
)
def test_the_keys_are_the_checkpoints_and_the_sum_is_pefts(command, model_of, tmp_path, family, settings):
    model = foreign(tmp_path / "theirs", model_of(family), **settings)
    command(export, run=tmp_path / "theirs", format="adapter", output_dir=tmp_path / "out")

    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    base, merged = multimodal.tensors(model_of(family)), multimodal.tensors(tmp_path / "merged")
    wanted = {key: merged[key] - value for key, value in base.items() if not torch.equal(merged[key], value)}
    assert tiny.distance(updates(tmp_path / "out"), wanted) < 1e-4


@pytest.mark.parametrize(("family", "stack"), [("qwen3_moe", BOTH_STACKS[1]), ("gpt_oss", BOTH_STACKS[0])])
def test_lora_on_a_part_of_each_expert_is_refused(command, model_of, tmp_path, family, stack):
    foreign(tmp_path / "theirs", model_of(family), target_modules=["q_proj"], target_parameters=[stack])
    with pytest.raises(InputError, match=r"only some projections of an expert.*\n.*merge"):
        command(export, run=tmp_path / "theirs", format="adapter", output_dir=tmp_path / "out")


@pytest.mark.parametrize("family", ["gpt_oss", "glm4_moe"])
def test_the_lower_rank_of_experts_is_filled_up(run_of, command, model_of, tmp_path, family):
    run = run_of("sft", family, method="lora", use_rslora=True)
    command(export, run=run, format="adapter", output_dir=tmp_path / "out")

    config = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (config["r"], config["rank_pattern"], config["alpha_pattern"]) == (16, {}, {})
    ours, served = (AutoModelForCausalLM.from_pretrained(model_of(family), **PLAIN) for _ in range(2))
    ours = PeftModel.from_pretrained(ours, run).merge_and_unload()
    if family == "gpt_oss":
        served = PeftModel.from_pretrained(served, tmp_path / "out").merge_and_unload()
        assert tiny.distance(served.state_dict(), ours.state_dict()) < 1e-6
    else:
        ours.save_pretrained(tmp_path / "merged")
        base, merged = multimodal.tensors(model_of(family)), multimodal.tensors(tmp_path / "merged")
        wanted = {key: merged[key] - value for key, value in base.items() if not torch.equal(merged[key], value)}
        assert tiny.distance(updates(tmp_path / "out"), wanted) < 1e-4


def test_an_adapter_of_a_wrappers_text_model_gets_the_wrappers_keys(command, tmp_path):
    base = multimodal.save_model(tmp_path / "base", "qwen3_5")
    theirs = foreign(tmp_path / "theirs", base, target_modules="all-linear")
    command(export, run=tmp_path / "theirs", format="adapter", output_dir=tmp_path / "out")

    assert updates(tmp_path / "out").keys() < multimodal.tensors(base).keys()
    ours, ids = PeftModel.from_pretrained(multimodal.load(base), tmp_path / "out"), torch.arange(3, 23)[None]
    assert tiny.distance(ours(input_ids=ids).logits, theirs(input_ids=ids).logits) < 1e-5


def test_qlora_that_is_another_model_on_the_16_bit_base_is_saved_only_if_asked(run_of, command, model_of, tmp_path):
    out = tmp_path / "it's, here"
    for flags in ({}, {"load_in_4bit": False}):
        with pytest.raises(GuardError, match=r"another model(.|\n)*fa2-recipes merge"):
            command(export, run=run_of("sft"), format="adapter", output_dir=out, **flags)
        assert not list(tmp_path.iterdir())
    printed = command(export, run=run_of("sft"), format="adapter", output_dir=out, allow_failed_check=True).err

    assert float(re.search(r"16-bit base moved them by ([\d.]+)%", printed)[1]) > 1
    assert int(re.search(r"answer to (\d+) of 10 fixed chats", printed)[1]) < 9
    assert re.search(r"answer to \d of 6 held-out prompts", printed) and "another model" in printed
    words = shlex.split(re.search(r"^serve +(.*)", printed, re.MULTILINE)[1])
    assert words[:6] == ["vllm", "serve", model_of("llama"), "--enable-lora", "--max-lora-rank", "16"]
    assert json.loads(words[words.index("--lora-modules") + 1]) == {"name": out.name, "path": str(out)}
    assert tiny.distance(tiny.Finished(out).weights, tiny.Finished(run_of("sft")).weights) == 0


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(("target", "is_needed"), [("embed_tokens", True), ("lm_head", True), ("o_proj", False)])
def test_the_command_turns_on_lora_for_the_embedding_and_the_head(command, model_of, tmp_path, target, is_needed):
    foreign(tmp_path / "theirs", model_of("llama"), target_modules=["q_proj", target])
    printed = command(export, run=tmp_path / "theirs", format="adapter", output_dir=tmp_path / "out").err
    assert ("--enable-lora-embedding-modules" in printed) == is_needed
    assert any(f"{target}.lora_" in key for key in load_file(tmp_path / "out/adapter_model.safetensors"))


def test_lora_needs_no_such_advice_and_stops_where_it_was_trained_to(run_of, command, model_of, tmp_path):
    run = run_of("sft", method="lora", model=model_of("llama", eos_token_id=0))
    printed = command(export, run=run, format="adapter", output_dir=tmp_path / "out").err
    assert "same base weights" in printed and "warning" not in printed
    assert f"--generation-config {tmp_path / 'out'}" in printed
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"] == [2, 0]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (dict(use_dora=True), "DoRA"),
        (dict(modules_to_save=["norm"]), "whole modules"),
        (dict(trainable_token_indices=[3]), "special tokens"),
        (dict(init_lora_weights="olora"), "its base's own weights"),
    ],
)
def test_what_vllm_would_drop_is_refused(command, model_of, tmp_path, settings, cause):
    foreign(tmp_path / "theirs", model_of("llama"), target_modules=["q_proj"], **settings)
    with pytest.raises(InputError, match=cause):
        command(export, run=tmp_path / "theirs", format="adapter", output_dir=tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["theirs"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--format", "gguf"], "Clone and build"),
        (["--format", "gguf", "--llama_cpp", "."], "holds no convert_hf_to_gguf.py"),
        (["--format", "adapter", "--quantize", "Q4_K_M"], "no effect"),
    ],
)
def test_wrong_flags_are_refused_before_torch_is_imported(run_of, tmp_path, flags, cause):
    command = [sys.executable, "-X", "importtime", "-m", "fa2_recipes.export", "--run", run_of("sft")]
    done = subprocess.run([*command, "--output_dir", tmp_path / "out", *flags], capture_output=True, text=True)
    assert done.returncode == 2 and cause in done.stderr and not re.search(r"\| +torch$", done.stderr, re.MULTILINE)

"""Checkpoints that transformers or bitsandbytes cannot read as they are: each loads right, or is refused."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import tiny
import torch
from bitsandbytes.functional import dequantize_blockwise, quantize_4bit
from bitsandbytes.nn import Linear4bit
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig

from fa2_recipes import cli, merge, reward, sft
from fa2_recipes.config.objective import SCORE, TOKENS
from fa2_recipes.errors import InputError
from fa2_recipes.models import experts, weights
from fa2_recipes.system import hardware

IDS = torch.arange(3, 40)[None]


def read(folder, **options):
    usual = dict(revision=None, trust_remote_code=False, dtype=torch.float32, device="cpu", head=TOKENS, quantize=True)
    return weights.read(str(folder), **usual | options)[0]


def by_definition(packed, state):
    """Each code times the scale of its block, with the blocks counted through the whole matrix."""
    scales = dequantize_blockwise(state.absmax, state.state2) + state.offset
    codes = state.code[torch.stack([packed >> 4, packed & 15], dim=-1).flatten().long()]
    return (codes * scales.repeat_interleave(state.blocksize)[: len(codes)]).view(state.shape)


def publish(source, folder, kind):
    """Writes a model as transformers 4 did in 4 bits, with a linear layer for each expert and router.

    Returns the same model with dense weights.
    """
    stored, dense = {}, load_file(f"{source}/model.safetensors")
    for key, weight in dense.items():
        stored[key] = weight
        if weight.dim() == 2 and ".layers." in key:
            stored[key], state = quantize_4bit(weight, blocksize=64, compress_statistics=True, quant_type=kind)
            stored |= {f"{key}.{part}": value.clone() for part, value in state.as_dict(packed=True).items()}
            dense[key] = by_definition(stored[key], state)
    for name, tensors in (("packed", stored), ("dense", dense)):
        save_file(tensors, shutil.copytree(source, folder / name) / "model.safetensors", metadata={"format": "pt"})
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=True)
    config = json.loads((folder / "packed/config.json").read_text()) | {"quantization_config": settings.to_dict()}
    (folder / "packed/config.json").write_text(json.dumps(config))
    return AutoModelForCausalLM.from_pretrained(folder / "dense")


@pytest.mark.parametrize(("family", "kind"), [("qwen3_moe", "nf4"), ("mixtral", "nf4"), ("qwen2_moe", "fp4")])
def test_experts_that_are_published_one_by_one_in_4_bits(model_of, tmp_path, family, kind):
    wanted = publish(model_of(family), tmp_path, kind)
    model = read(tmp_path / "packed")
    assert [stack.quant_state.quant_type for _, stack in experts.all_stacks(model)] == [kind] * 4
    assert isinstance(model.model.layers[0].self_attn.q_proj, Linear4bit)
    assert tiny.distance(model.train()(IDS).logits, wanted(IDS).logits) < 1e-5


def test_such_experts_train_and_merge(model_of, train, tmp_path):
    wanted = publish(model_of("qwen3_moe"), tmp_path, "nf4")
    run = train(sft, model=tmp_path / "packed", max_steps=1, lora_target_modules="q_proj")
    merge.main(cli.parse(merge.Config, tiny.argv(run=run.folder, output_dir=tmp_path / "merged", dtype="fp32")))
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    found, right = (model.model.layers[1].mlp.state_dict() for model in (merged, wanted))
    assert tiny.distance(found, right) < 1e-6


@pytest.mark.parametrize("width", [80, 96])
def test_a_cpu_gets_right_weights_where_blocks_run_over_the_end_of_a_row(model_of, tmp_path, monkeypatch, width):
    """bitsandbytes' kernel for AVX-512 misreads such a layer, so none may be left to it."""
    monkeypatch.setattr(hardware, "device", lambda: torch.device("cpu"))
    source = model_of("llama", intermediate_size=width)
    wanted = publish(source, tmp_path, "nf4")
    for model in (read(source), read(tmp_path / "packed")):
        assert {layer.in_features for layer in model.modules() if isinstance(layer, Linear4bit)} == {128}
        assert tiny.distance(model.train()(IDS).logits, wanted(IDS).logits) < 1e-5


@pytest.mark.parametrize("method", ["qlora", "full"])
def test_a_classifier_of_two_labels_is_no_reward_model(model_of, train, tmp_path, method):
    AutoModelForSequenceClassification.from_pretrained(model_of("llama"), num_labels=2).save_pretrained(tmp_path / "m")
    tiny.tokenizer().save_pretrained(tmp_path / "m")
    with pytest.raises(InputError, match="classifier of 2 labels"):
        train(reward, model=tmp_path / "m", method=method)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"score.weight": torch.ones(3, 128)}, r"score.weight of .* is \(3, 128\)"),
        ({"score.weight": torch.ones(1, 128), "score.bias": torch.ones(1)}, "has score.bias"),
        ({"model.norm.weight": torch.ones(64)}, r"model.norm.weight of .* is \(64,\)"),
    ],
)
def test_weights_that_do_not_fit_are_named(model_of, tmp_path, tensors, cause):
    file = shutil.copytree(model_of("llama"), tmp_path / "m") / "model.safetensors"
    save_file(load_file(file) | tensors, file, metadata={"format": "pt"})
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "m", head=SCORE, quantize=False)


def test_weights_that_the_user_may_not_read(model_of):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(model_of("llama"), folder, dirs_exist_ok=True)
        Path(folder).chmod(0o755)
        Path(folder, "model.safetensors").chmod(0)
        user = os.geteuid()
        # root may read any file.
        os.seteuid(user or 65534)
        try:
            with pytest.raises(InputError, match=r"Cannot read .*model\.safetensors: Permission denied"):
                read(folder)
        finally:
            os.seteuid(user)

"""Checkpoints in MXFP4 and FP8 train and merge as their dequantized twins do. transformers makes those twins."""

import functools
import json
import re
import runpy
import shutil
from pathlib import Path

import multimodal
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

from fa2_recipes import cli, merge, models, sft
from fa2_recipes import eval as evaluation
from fa2_recipes.errors import InputError
from fa2_recipes.models.stored_forms import fp8_blocks

MXFP4 = dict(
    quant_method="mxfp4",
    modules_to_not_convert=["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"],
)
FP8 = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[64, 64])
CASES = {"gpt_oss": "MXFP4", "qwen3_moe": "FP8", "qwen3": "FP8"}


def in_mxfp4(key, stack):
    """Random bytes, which hold all 16 values."""
    if not key.endswith("_proj"):
        return {key: stack}
    shape = (len(stack), stack.size(2), stack.size(1) // 32)
    blocks, scales = torch.randint(256, (*shape, 16)), torch.randint(119, 123, shape)
    return {f"{key}_blocks": blocks.byte(), f"{key}_scales": scales.byte()}


def in_fp8(key, matrix):
    if not key.endswith(("_proj.weight", "mtp.fc.weight")) or "visual" in key:
        return {key: matrix}
    blocks = matrix.float().unflatten(1, (-1, 64)).unflatten(0, (-1, 64))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    return {key: (blocks / scales).view(matrix.shape).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales[:, 0, :, 0]}


def quantize(source, folder, settings):
    """Two shards, with each weight's scales in the other one."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model.safetensors"))
    torch.manual_seed(0)
    convert = in_mxfp4 if settings is MXFP4 else in_fp8
    stored = [part for item in sorted(multimodal.tensors(source).items()) for part in convert(*item).items()]
    shards = {f"model-0000{at + 1}-of-00002.safetensors": dict(stored[at::2]) for at in range(2)}
    for name, tensors in shards.items():
        save_file({key: value.contiguous() for key, value in tensors.items()}, folder / name, {"format": "pt"})
    index = dict(metadata={}, weight_map={key: name for name, tensors in shards.items() for key in tensors})
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    edit(folder / "config.json", quantization_config=settings)
    edit(folder / "generation_config.json", eos_token_id=[2, 7], _from_model_config=False)
    return folder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def call(command, **flags):
    command.main(cli.parse(command.Config, tiny.argv(**flags)))


@pytest.fixture(scope="module")
def twins_of(model_of, tmp_path_factory):
    @functools.cache
    def twins(family):
        folder, is_fp8 = tmp_path_factory.mktemp(family), CASES[family] == "FP8"
        stored = quantize(model_of(family), folder / "stored", FP8 if is_fp8 else MXFP4)
        how = FineGrainedFP8Config(dequantize=True) if is_fp8 else Mxfp4Config(dequantize=True)
        model = AutoModelForCausalLM.from_pretrained(
            stored, quantization_config=how, dtype=torch.float32, device_map="cpu", use_kernels=False
        )
        model.float().save_pretrained(folder / "dense", save_original_format=False)
        tiny.tokenizer().save_pretrained(folder / "dense")
        return stored, folder / "dense"

    return twins


@pytest.mark.parametrize("method", ["qlora", "lora", "full"])
@pytest.mark.parametrize("family", CASES)
def test_each_method_loads_the_weights_of_the_dense_twin(flags_for, twins_of, capsys, family, method):
    configs = (cli.parse(sft.Config, tiny.argv(**flags_for(sft, model=at, method=method))) for at in twins_of(family))
    ours, wanted = (models.load(config, torch.float32) for config in configs)

    torch.testing.assert_close(ours.state_dict(), wanted.state_dict(), rtol=0, atol=0)
    assert ours.generation_config.eos_token_id == [2, 7]
    assert " ".join(capsys.readouterr().err.split()).count(f"stored in {CASES[family]}, and is dequantized") == 1


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("gpt_oss", "qlora"),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in (("gpt_oss", "full"), ("qwen3_moe", "lora"))),
    ],
)
def test_a_run_scores_and_merges_into_a_dense_model(train, twins_of, model_of, tmp_path, capsys, family, method):
    stored, dense = twins_of(family)
    run, twin = (train(sft, at.name, model=at, method=method, max_steps=2) for at in (stored, dense))
    for one in (run, twin):
        call(merge, run=one.folder, output_dir=f"{one.folder}-merged")

    merged = multimodal.tensors(f"{run.folder}-merged")
    assert merged.keys() == multimodal.tensors(model_of(family)).keys()
    assert tiny.distance(merged, multimodal.tensors(f"{twin.folder}-merged")) < 1e-4
    for config in (Path(f"{run.folder}-merged/config.json"), *run.folder.glob("config.json")):
        assert "quant" not in config.read_text()
    if method != "full":
        assert json.loads((run.folder / "adapter_config.json").read_text())["base_model_name_or_path"] == str(stored)


@pytest.mark.parametrize("family", ["gpt_oss", pytest.param("qwen3_moe", marks=pytest.mark.slow)])
def test_the_cards_code_loads_the_adapter(train, twins_of, monkeypatch, family):
    stored, _ = twins_of(family)
    monkeypatch.chdir(train(sft, model=stored, max_steps=1).folder)
    code = re.search(r"```python\n(.*)```", Path("README.md").read_text(), re.DOTALL)[1]
    Path("load.py").write_text(code.replace('"BASE"', json.dumps(str(stored))))

    model = runpy.run_path("load.py")["model"]
    assert any(".experts." in name and "lora_B" in name and b.any() for name, b in model.named_parameters())
    assert model(input_ids=torch.tensor([[5, 6, 7]], device=model.device)).logits.isfinite().all()


def test_a_wrappers_unloaded_weights_are_dequantized_too(train, tmp_path):
    dense = multimodal.save_model(tmp_path / "dense", "qwen3_5")
    run = train(sft, model=quantize(dense, tmp_path / "stored", FP8), method="lora", max_steps=1)
    call(merge, run=run.folder, output_dir=tmp_path / "merged")

    merged, wanted = multimodal.tensors(tmp_path / "merged"), multimodal.tensors(dense)
    assert merged.keys() == wanted.keys() and merged["mtp.fc.weight"].dtype == torch.bfloat16
    assert 0 < tiny.distance(merged["mtp.fc.weight"], wanted["mtp.fc.weight"]) < 0.04


def test_an_adapter_from_elsewhere_is_not_taken_for_qlora(twins_of, rows_of, tmp_path, capsys):
    stored, dense = twins_of("qwen3")
    get_peft_model(AutoModelForCausalLM.from_pretrained(dense), LoraConfig()).save_pretrained(tmp_path)
    losses = []
    for base in (stored, dense):
        call(evaluation, run=tmp_path, model=base, allow_changed_base=True, data=rows_of("sft"), answers=0, json=True)
        losses.append(json.loads(capsys.readouterr().out)["models"]["tuned"]["loss"]["value"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)


def test_fp8_blocks_may_be_cut_short_or_span_the_matrix():
    values, scales = torch.full((2, 3, 5), 2.0).to(torch.float8_e4m3fn), torch.arange(8.0).view(2, 2, 2)
    dense = fp8_blocks.dequantize(values, scales, dict(weight_block_size=[2, 4]), torch.float32)
    assert dense[1].tolist() == [[8, 8, 8, 8, 10], [8, 8, 8, 8, 10], [12, 12, 12, 12, 14]]
    assert fp8_blocks.dequantize(values[0], torch.tensor(3.0), dict(weight_block_size=None), torch.float32).eq(6).all()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (FP8 | dict(weight_block_size=[128, 128]), "scales do not fit blocks of 128 by 128"),
        (MXFP4, "its scales are missing"),
        (dict(quant_method="gptq"), "quantized with gptq"),
    ],
)
def test_another_layout_is_refused(train, twins_of, tmp_path, settings, words):
    edit(shutil.copytree(twins_of("qwen3")[0], tmp_path / "odd") / "config.json", quantization_config=settings)
    with pytest.raises(InputError, match=words):
        train(sft, model=tmp_path / "odd")

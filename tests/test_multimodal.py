"""A multimodal checkpoint's text model trains, and the rest of it comes out as it went in."""

import functools
import json
from pathlib import Path

import multimodal
import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig

from fa2_recipes import dpo, merge, models, reward, sft
from fa2_recipes.errors import InputError

IDS = torch.arange(3, 43).view(2, 20)
SHORT = dict(max_steps=2, eval_fraction=0, learning_rate=3e-3)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="session")
def wrapper_of(tmp_path_factory):
    return functools.cache(
        lambda family: multimodal.save_model(tmp_path_factory.mktemp(family), family, torch.bfloat16)
    )


def merged(run, **flags):
    merge.main(merge.Config(run=str(run), output_dir=f"{run}-merged", **flags))
    return Path(f"{run}-merged")


def logits(model):
    with torch.no_grad():
        return model(input_ids=IDS).logits


def assert_whole(folder, base):
    ours, theirs = multimodal.tower_tensors(folder), multimodal.tower_tensors(base)
    assert theirs and ours.keys() == theirs.keys()
    assert all(ours[key].dtype == value.dtype and torch.equal(ours[key], value) for key, value in theirs.items())
    for name in multimodal.PROCESSOR_FILES:
        assert (folder / name).read_bytes() == Path(base, name).read_bytes()


def class_of(folder):
    return json.loads(Path(folder, "config.json").read_text())["architectures"]


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize("family", multimodal.FAMILIES)
def test_the_adapter_fits_the_whole_checkpoint_and_merges_into_it(train, wrapper_of, family):
    base = wrapper_of(family)
    run = train(sft, model=base, method="lora", **SHORT)
    out = merged(run.folder)

    assert run.record["results"]["execution"]["path"] == "fused"
    adapted = PeftModel.from_pretrained(multimodal.load(base, dtype=torch.float32), run.folder)
    assert all(".language_model." in name for name, _ in adapted.named_parameters() if "lora_" in name)
    assert tiny.distance(logits(multimodal.load(out)), logits(adapted)) < 1e-5
    assert tiny.distance(logits(multimodal.load(base, dtype=torch.float32)), logits(adapted)) > 1e-2
    assert_whole(out, base)
    assert class_of(out) == class_of(base) and multimodal.tensors(out).keys() == multimodal.tensors(base).keys()


@pytest.mark.parametrize("family", ["gemma4", *map(slow, sorted(multimodal.FAMILIES.keys() - {"gemma4"}))])
def test_a_full_run_saves_the_whole_checkpoint(train, wrapper_of, family):
    base = wrapper_of(family)
    run = train(dpo, model=base, method="full", fast=False, **SHORT)

    for folder in (run.folder, merged(run.folder, dtype="bf16")):
        assert_whole(folder, base)
        assert (
            class_of(folder) == class_of(base) and multimodal.tensors(folder).keys() == multimodal.tensors(base).keys()
        )
        assert tiny.distance(logits(multimodal.load(folder)), logits(multimodal.load(base))) > 1e-2


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("mistral3", "lora"),
        slow("gemma4", "full"),
        *(slow(family, "qlora") for family in multimodal.FAMILIES),
    ],
)
def test_a_reward_model_loads_in_plain_transformers(train, wrapper_of, family, method):
    run = train(reward, model=wrapper_of(family), method=method, **SHORT)
    out = merged(run.folder)

    options = dict(trust_remote_code=True, use_kernels=False, attn_implementation="eager", output_loading_info=True)
    theirs, report = AutoModelForSequenceClassification.from_pretrained(out, **options)
    start = dict(model=str(run.folder)) if method == "full" else dict(adapter=str(run.folder))
    ours = models.load(reward.Config(method=method, data=("unused",), **start), torch.float32, reward=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert tiny.distance(logits(theirs), logits(ours.train())) < 1e-4
    assert_whole(out, wrapper_of(family))


@pytest.mark.parametrize("family", multimodal.FAMILIES)
def test_the_towers_take_no_memory_and_the_model_generates(wrapper_of, family):
    config = sft.Config(model=wrapper_of(family), method="full", data=("unused",), fast=False)
    model = models.load(config, torch.float32)

    assert all(name.startswith(("model.language_model.", "lm_head.")) for name in model.state_dict())
    assert model.get_decoder().config._attn_implementation == "sdpa"
    stock = multimodal.load(wrapper_of(family), dtype=torch.float32)
    assert torch.equal(*(one.generate(IDS, max_new_tokens=3, do_sample=False) for one in (model, stock)))


@pytest.mark.filterwarnings("error:Found missing adapter keys")
def test_names_that_a_tower_has_too_select_only_the_text_model(train, wrapper_of):
    flags = dict(lora_target_modules=["q_proj"], lora_modules_to_save=["input_layernorm", "embed_tokens", "lm_head"])
    run = train(sft, model=wrapper_of("gemma4"), method="lora", **flags | SHORT)

    adapted = PeftModel.from_pretrained(multimodal.load(wrapper_of("gemma4"), dtype=torch.float32), run.folder)
    assert not [name for name, _ in adapted.named_parameters() if "tower" in name and ".default" in name]
    assert tiny.distance(logits(multimodal.load(merged(run.folder))), logits(adapted)) < 1e-5


@pytest.mark.parametrize(
    ("recipe", "listed"),
    [
        (sft, ["lm_head", "vision_tower", "multi_modal_projector", "language_model.model.layers.1.mlp"]),
        slow(reward, ["lm_head", "model.vision_tower", "model.multi_modal_projector"]),
    ],
)
def test_a_stored_4_bit_wrapper_keeps_its_unquantized_layers(train, wrapper_of, tmp_path, recipe, listed):
    skipped = ["lm_head", "model.vision_tower", "model.multi_modal_projector", "model.language_model.layers.1.mlp"]
    base = multimodal.save_in_4_bits(tmp_path / "base", wrapper_of("gemma3"), skipped[: len(listed)])
    config = json.loads(Path(base, "config.json").read_text())
    config["quantization_config"]["llm_int8_skip_modules"] = listed
    Path(base, "config.json").write_text(json.dumps(config))

    out = merged(train(recipe, model=base, **SHORT).folder)
    assert_whole(out, base)
    assert "quantization_config" not in (out / "config.json").read_text()


def test_a_tower_that_is_stored_in_4_bits_is_dequantized_by_merge(train, wrapper_of, tmp_path):
    base = multimodal.save_in_4_bits(tmp_path / "base", wrapper_of("mistral3"))
    ours = multimodal.tower_tensors(merged(train(sft, model=base, **SHORT).folder))
    assert 0.01 < tiny.distance(ours, multimodal.tower_tensors(wrapper_of("mistral3"))) < 0.1


@pytest.mark.parametrize(("recipe", "listed"), [(reward, ["lm_head", "model.layers.1.mlp"]), (sft, ["model.layers.1"])])
def test_a_stored_list_of_unquantized_layers_need_not_name_the_head(train, model_of, tmp_path, recipe, listed):
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=listed)
    stored = AutoModelForCausalLM.from_pretrained(model_of("llama"), quantization_config=nf4, device_map="cpu")
    stored.save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")

    run = train(recipe, model=tmp_path / "base")
    assert run.series("eval_loss")[-1] < run.series("eval_loss")[0]
    assert (merged(run.folder) / "model.safetensors").exists()


def test_an_adapter_of_the_text_model_alone_is_renamed(wrapper_of, tmp_path):
    text = AutoModelForCausalLM.from_pretrained(wrapper_of("qwen3_5"), dtype=torch.float32, use_kernels=False)
    lora = LoraConfig(target_modules="all-linear", alpha_pattern={"model.layers.1.mlp.up_proj": 64})
    tiny.wake(theirs := get_peft_model(text, lora))
    theirs.save_pretrained(tmp_path)

    ours = models.load(sft.Config(adapter=str(tmp_path), method="lora", data=("unused",)), torch.float32)
    assert not any("language_model" in key for key in load_file(tmp_path / "adapter_model.safetensors"))
    assert tiny.distance(logits(ours), logits(theirs)) < 1e-5


def test_an_adapter_on_a_tower_is_loaded_only_if_it_was_trained_there(wrapper_of, tmp_path):
    theirs = get_peft_model(multimodal.load(wrapper_of("gemma3")), LoraConfig(target_modules=["q_proj"]))
    config = sft.Config(adapter=str(tmp_path), method="lora", data=("unused",))
    theirs.save_pretrained(tmp_path)
    assert sum("lora_B" in name for name, _ in models.load(config, torch.float32).named_parameters()) == 2

    tiny.wake(theirs)
    theirs.save_pretrained(tmp_path)
    assert sum("lora_B" in name for name, _ in models.load(config, torch.float32).named_parameters()) == 3


def test_an_adapter_that_has_trained_the_audio_tower_is_refused(wrapper_of, tmp_path):
    lora = LoraConfig(target_modules=["embed_audio.embedding_projection", "language_model.layers.0.mlp.up_proj"])
    theirs = get_peft_model(multimodal.load(wrapper_of("gemma4")), lora)
    tiny.wake(theirs)
    theirs.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"also trained model\.embed_audio"):
        models.load(sft.Config(adapter=str(tmp_path), method="lora", data=("unused",)), torch.float32)

"""Adapters that PEFT and other tools wrote: every tensor is used or refused, and none is made up."""

import json
import shutil

import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from fa2_recipes import cli, export, merge, reward, sft
from fa2_recipes.config.opening import OpenFlags
from fa2_recipes.errors import InputError
from fa2_recipes.trained.saved import SavedModel
from fa2_recipes.trained.variants import BASE, START, TUNED, Variants

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IDS = torch.arange(3, 40)[None]
WITH_NEW = torch.cat([IDS, torch.tensor([[tiny.VOCABULARY]])], 1)
FILE = "adapter_model.safetensors"
LAYER = "base_model.model.model.layers.0"


def foreign(folder, base, *, rows=None, labels=None, tokens=(), saving=None, **settings):
    """Saves an adapter as PEFT does, with its embeddings resized to `rows`. Returns the trained model."""
    torch.manual_seed(0)
    if labels:
        model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=labels)
    else:
        model = AutoModelForCausalLM.from_pretrained(base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(**{"target_modules": ["q_proj", "up_proj"]} | settings))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.03 * torch.randn_like(weight)
    model.save_pretrained(folder, **saving or {})
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(list(tokens))
    tokenizer.save_pretrained(folder)
    return model.eval()


def rewrite(folder, tensors):
    """Adds tensors to the adapter's file, and removes those that are None."""
    found = {key: value.clone() for key, value in (load_file(folder / FILE) | tensors).items() if value is not None}
    save_file(found, folder / FILE)


def logits(folder, ids=IDS, variant=TUNED):
    variants = Variants(SavedModel(OpenFlags(run=str(folder))), torch.float32)
    variants.find_start()
    with variants.loaded(variant) as model:
        return model(ids).logits


def run(module, **flags):
    module.main(cli.parse(module.Config, tiny.argv(**flags)))
    return flags["output_dir"]


def merged(folder, kind=AutoModelForCausalLM):
    return kind.from_pretrained(run(merge, run=folder, output_dir=folder.parent / "merged", dtype="fp32"))


def same(found, wanted):
    return found.shape == wanted.shape and tiny.distance(found, wanted) < 1e-4


@pytest.fixture
def theirs(tmp_path):
    return tmp_path / "theirs"


@pytest.fixture
def go_on(train, theirs):
    """One step from the adapter, too small to change it."""
    usual = dict(model=None, adapter=theirs, method="lora", max_steps=1, learning_rate=1e-9)
    return lambda recipe=sft, **flags: train(recipe, **usual | flags)


@pytest.fixture
def refused(go_on, theirs, tmp_path):
    def check(cause, recipe=sft):
        for attempt in (lambda: go_on(recipe), lambda: run(merge, run=theirs, output_dir=tmp_path / "merged")):
            with pytest.raises(InputError, match=cause):
                attempt()

    return check


GROWN = dict(rows=tiny.VOCABULARY + 1, tokens=["<new>"])
TABLES = {
    "frozen": ("llama", {}),
    "tied": ("qwen2", {}),
    "with LoRA on them": ("qwen2", dict(target_modules=["q_proj", "embed_tokens"])),
    "one trained whole": ("llama", dict(modules_to_save=["lm_head"])),
    "single rows": ("qwen2", dict(trainable_token_indices=[tiny.VOCABULARY])),
}


@pytest.mark.parametrize("case", TABLES)
def test_stored_embedding_tables_are_trained_with_and_saved(model_of, theirs, go_on, tmp_path, case):
    family, settings = TABLES[case]
    wanted = foreign(theirs, model_of(family), **GROWN, **settings)(WITH_NEW).logits
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "the <new> cat", "completion": "red <new>"}\n')
    ours = go_on(data=rows, eval_fraction=0).folder
    shutil.rmtree(theirs)
    assert same(logits(ours, WITH_NEW), wanted)
    assert same(merged(ours)(WITH_NEW).logits, wanted)
    base = AutoModelForCausalLM.from_pretrained(model_of(family))
    base.resize_token_embeddings(GROWN["rows"], mean_resizing=False)
    assert same(PeftModel.from_pretrained(base, ours)(WITH_NEW).logits, wanted)


def test_special_tokens_come_after_the_adapters_own(model_of, theirs, go_on):
    model = foreign(theirs, model_of("llama"), **GROWN)
    ours = go_on(special_tokens="<more>").folder
    for variant in (TUNED, START):
        found = logits(ours, WITH_NEW, variant)
        assert found.size(2) == tiny.VOCABULARY + 2 and same(found[..., :-1], model(WITH_NEW).logits)
        assert same(found[..., -1], found[..., :-1].mean(2))


def test_a_run_of_an_earlier_release_finds_the_tables_that_it_did_not_save(model_of, theirs, go_on):
    wanted = foreign(theirs, model_of("llama"), **GROWN)(WITH_NEW).logits
    ours = go_on().folder
    rewrite(ours, {key: None for key in load_file(ours / FILE) if "lora_" not in key})
    assert same(logits(ours, WITH_NEW), wanted)
    shutil.rmtree(theirs)
    with pytest.raises(InputError, match="321 tokens, and its embeddings have 320 rows"):
        logits(ours)


def test_a_padded_vocabulary_that_was_shrunk(model_of, theirs, go_on):
    wanted = foreign(theirs, model_of("llama", vocab_size=384), rows=tiny.VOCABULARY)(IDS).logits
    assert same(merged(theirs)(IDS).logits, wanted)
    assert same(logits(go_on().folder), wanted)


def test_any_frozen_weight_in_the_file_replaces_the_bases(model_of, theirs, go_on, tmp_path):
    model = foreign(theirs, model_of("llama"))
    norm = model.base_model.model.model.norm.weight.data.mul_(torch.linspace(0.5, 2, 128))
    rewrite(theirs, {"base_model.model.model.norm.weight": norm})
    assert same(logits(go_on(save_steps=1).folder / "checkpoint-1"), model(IDS).logits)
    assert same(logits(theirs, variant=BASE), AutoModelForCausalLM.from_pretrained(model_of("llama"))(IDS).logits)
    with pytest.raises(InputError, match="its base's own weights"):
        run(export, run=theirs, format="adapter", output_dir=tmp_path / "out")
    rewrite(theirs, {f"{LAYER}.mlp.down_proj.weight": torch.ones(128, 192)})
    with pytest.raises(InputError, match=r"down_proj\.weight, so that weight cannot be quantized"):
        go_on(name="again", method="qlora")


def test_vllm_gets_an_adapter_only_if_its_tables_are_the_bases(model_of, theirs, tmp_path):
    foreign(theirs, model_of("qwen2"), saving=dict(save_embedding_layers=True))
    written = load_file(run(export, run=theirs, format="adapter", output_dir=tmp_path / "out") / FILE)
    assert written.keys() == {key for key in load_file(theirs / FILE) if "lora_" in key}
    foreign(theirs, model_of("qwen2"), **GROWN)
    with pytest.raises(InputError, match="resized"):
        run(export, run=theirs, format="adapter", output_dir=tmp_path / "other")


@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        ({}, {"v_head.summary.weight": torch.ones(1, 128)}, "only one of the two has v_head"),
        (dict(modules_to_save=["norm"]), {"base_model.model.model.norm.weight": None}, "only one of the two has"),
        ({}, {f"{LAYER}.mlp.up_proj.lora_A.weight": torch.full((8, 128), torch.nan)}, "not finite"),
        (GROWN, {"base_model.model.lm_head.weight": None}, "no rows of lm_head"),
        (GROWN | dict(saving=dict(save_embedding_layers=False)), {}, "321 tokens"),
        (dict(rows=300), {}, "embeddings have 300 rows"),
        (dict(init_lora_weights="pissa_niter_4"), {}, "started with pissa_niter_4"),
    ],
    ids=["unknown", "missing", "nan", "half of the rows", "no rows", "cut into the tokens", "random start"],
)
def test_what_cannot_be_used_or_is_missing_is_refused(model_of, theirs, refused, settings, tensors, cause):
    foreign(theirs, model_of("llama"), **settings)
    rewrite(theirs, tensors)
    refused(cause)


def test_tables_that_differ_on_a_tied_base_are_refused(model_of, theirs, refused):
    foreign(theirs, model_of("qwen2"), saving=dict(save_embedding_layers=True))
    rewrite(theirs, {"base_model.model.lm_head.weight": torch.ones(tiny.VOCABULARY, 128)})
    refused("one weight in its base")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("value_head.safetensors", "value head"), ("pytorch_model.bin", "value head"), ("extra.pt", "would go unused")],
)
def test_weights_in_other_files_are_refused(model_of, theirs, refused, name, cause):
    foreign(theirs, model_of("llama"))
    (save_file if name.endswith("safetensors") else torch.save)({"v_head.summary.weight": torch.ones(1)}, theirs / name)
    refused(cause)


@pytest.mark.parametrize("task_type", [None, "CAUSAL_LM"])
def test_a_score_head_makes_a_reward_model_whatever_the_task_type(model_of, theirs, go_on, task_type):
    wanted = foreign(theirs, model_of("llama"), labels=1, modules_to_save=["score"])(IDS).logits
    settings = json.loads((theirs / "adapter_config.json").read_text()) | {"task_type": task_type}
    (theirs / "adapter_config.json").write_text(json.dumps(settings))
    assert same(merged(theirs, AutoModelForSequenceClassification)(IDS).logits, wanted)
    assert same(logits(go_on(reward).folder), wanted)
    with pytest.raises(InputError, match="a reward model's adapter"):
        go_on(name="again")


def test_a_reward_adapter_needs_its_own_head_of_one_score(model_of, theirs, refused):
    foreign(theirs, model_of("llama"), labels=2, task_type="SEQ_CLS")
    refused("classifier of 2 labels", reward)
    rewrite(theirs, {"base_model.model.score.weight": None})
    refused("lacks the trained head", reward)


def test_a_reward_model_starts_from_a_language_models_adapter_with_a_new_head(model_of, theirs, go_on):
    foreign(theirs, model_of("llama"), **GROWN, trainable_token_indices={"embed_tokens": [320], "lm_head": [320]})
    still, moved = go_on(reward).folder, go_on(reward, name="moved", learning_rate=1e-2, warmup_steps=0).folder
    assert same(logits(moved, WITH_NEW, START), logits(still, WITH_NEW))
    assert not same(logits(moved, WITH_NEW), logits(still, WITH_NEW))


def test_pissa_is_started_again_on_the_16_bit_base(model_of, theirs, go_on):
    wanted = foreign(theirs, model_of("llama"), init_lora_weights="pissa")(IDS).logits
    assert same(merged(go_on(method=None).folder)(IDS).logits, wanted)
    with pytest.raises(InputError, match="needs the base's 16-bit weights"):
        go_on(name="again", method="qlora")
    with pytest.raises(InputError, match="needs the base's 16-bit weights"):
        run(merge, run=theirs, output_dir=theirs.parent / "out", load_in_4bit=True)


def test_lora_on_single_experts_as_transformers_4_had_them(model_of, theirs):
    foreign(theirs, base := model_of("qwen3_moe"), target_modules=["q_proj"])
    sizes, dense = (
        {"gate_proj": (64, 128), "up_proj": (64, 128), "down_proj": (128, 64)},
        load_file(f"{base}/model.safetensors"),
    )
    tensors = {key: None for key in load_file(theirs / FILE)}
    for key in (key for key in dense if ".experts." in key):
        out, width = sizes[key.split(".")[-2]]
        a, b, name = 0.1 * torch.randn(8, width), 0.1 * torch.randn(out, 8), key.removesuffix(".weight")
        tensors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
        dense[key] = dense[key] + b @ a
    rewrite(theirs, tensors)
    settings = json.loads((theirs / "adapter_config.json").read_text()) | {"target_modules": list(sizes)}
    (theirs / "adapter_config.json").write_text(json.dumps(settings))
    save_file(dense, shutil.copytree(base, theirs.parent / "sum") / "model.safetensors", metadata={"format": "pt"})
    assert same(logits(theirs), AutoModelForCausalLM.from_pretrained(theirs.parent / "sum")(IDS).logits)


def test_training_takes_another_base_only_when_told_to(model_of, theirs, go_on, tmp_path):
    base = shutil.copytree(model_of("llama"), tmp_path / "first/model")
    foreign(theirs, base)
    other = tiny.save_model(tmp_path / "second/model", initializer_range=0.04)
    shutil.copy(base / "config.json", other)
    with pytest.raises(InputError, match="--allow_changed_base"):
        go_on(model=other)
    shutil.rmtree(base)
    with pytest.raises(InputError, match="--allow_changed_base"):
        go_on(model=other)
    assert go_on(model=other, allow_changed_base=True).record["base_model"] == other

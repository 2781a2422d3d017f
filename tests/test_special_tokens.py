"""The model's side of --special_tokens: their rows train, no other row does, and all readers see the same model."""

import json
import math
from pathlib import Path

import multimodal
import pytest
import tiny
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from fa2_recipes import dpo, merge, reward, sft
from fa2_recipes.errors import InputError

TOKENS = ["<tool>", "<|im_end|>"]
IDS = torch.tensor([[1, 7, tiny.VOCABULARY, 9, 2, 11, tiny.VOCABULARY, 2]])
PLAIN = dict(use_kernels=False, attn_implementation="eager", dtype=torch.float32)


@pytest.fixture
def tokens_run(train, rows_of, tmp_path):
    """Trains on rows whose answers hold `<tool>`."""

    def run(recipe, name="run", **flags):
        rows = Path(rows_of("sft" if recipe is sft else "dpo")).read_text()
        (tmp_path / "rows.jsonl").write_text(rows.replace('"red ', '"<tool>red '))
        usual = dict(data=tmp_path / "rows.jsonl", special_tokens=TOKENS, method="lora", max_steps=2, eval_fraction=0)
        return train(recipe, name, **usual | flags)

    return run


def merged(run):
    merge.main(merge.Config(run=str(run.folder), output_dir=f"{run.folder}-merged"))
    return f"{run.folder}-merged"


def logits(model):
    with torch.no_grad():
        return model(input_ids=IDS).logits


def changed_rows(ours, theirs):
    mean = theirs.mean(0).expand(len(ours) - len(theirs), -1)
    return ((ours - torch.cat([theirs, mean])).abs().amax(1) > 1e-6).nonzero().flatten().tolist()


@pytest.mark.parametrize("family", ["llama", "qwen2", pytest.param("gemma4", marks=pytest.mark.slow)])
def test_only_their_rows_train_and_they_survive_merge(tokens_run, model_of, tmp_path, family):
    base = multimodal.save_model(tmp_path / "base", family) if family == "gemma4" else model_of(family)
    run = tokens_run(sft, model=base)
    before, after = (AutoModelForCausalLM.from_pretrained(folder, **PLAIN) for folder in (base, merged(run)))

    assert {weight.dtype for weight in run.weights.values()} == {torch.float32}
    for part in ("get_input_embeddings", "get_output_embeddings"):
        assert changed_rows(*(getattr(model, part)().weight for model in (after, before))) == [2, tiny.VOCABULARY]
    assert (after.lm_head.weight is after.get_input_embeddings().weight) == (family != "llama")
    assert AutoTokenizer.from_pretrained(f"{run.folder}-merged").encode("<tool>") == [tiny.VOCABULARY]
    before.resize_token_embeddings(tiny.VOCABULARY + 1, mean_resizing=False)
    assert tiny.distance(logits(after), logits(PeftModel.from_pretrained(before, run.folder))) < 1e-5


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_the_gradient_of_the_rows_is_that_of_whole_logits(flags_for, model_of, family, fast):
    flags = flags_for(sft, model=model_of(family), special_tokens=TOKENS, method="lora", fast=fast)
    trainer = tiny.trainer_of(sft, **flags)
    for name, weight in trainer.model.named_parameters():
        if "trainable_tokens" in name:
            weight.data += 0.05
    loss, gradients = tiny.step_of(trainer)

    trainer.model.zero_grad()
    batch = trainer.data_collator([trainer.train_dataset[index] for index in range(6)])
    plain = trainer.model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], labels=batch["labels"])
    plain.loss.backward()
    wanted = {name: value for name, value in tiny.gradients_of(trainer.model).items() if "trainable_tokens" in name}
    assert len(wanted) == (2 if family == "llama" else 1) and loss == pytest.approx(plain.loss.item(), rel=1e-5)
    assert all(tiny.distance(gradients[name], value) < 1e-4 for name, value in wanted.items())


def test_dpo_goes_on_from_the_rows_and_adds_another(tokens_run, model_of):
    first = tokens_run(sft, "first", model=model_of("qwen2"), method="qlora", precision="bf16")
    flags = dict(model=None, adapter=first.folder, method="qlora", precision="bf16", learning_rate=1e-5)
    second = tokens_run(dpo, special_tokens=["<more>"], **flags)

    (key,) = (key for key in second.weights if "trainable_tokens" in key)
    assert second.series("loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert (
        second.weights[key].shape == (3, 128) and 0 < tiny.distance(second.weights[key][:2], first.weights[key]) < 1e-3
    )
    assert json.loads(Path(merged(second), "config.json").read_text())["vocab_size"] == tiny.VOCABULARY + 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "flags"),
    [(sft, dict(method="full")), (sft, dict(lora_modules_to_save=["embed_tokens", "lm_head"])), (reward, {})],
)
def test_they_go_with_whole_tables_and_with_a_score_head(tokens_run, model_of, recipe, flags):
    stored = multimodal.tensors(merged(tokens_run(recipe, **flags)))["model.embed_tokens.weight"]
    rows = changed_rows(stored, multimodal.tensors(model_of("llama"))["model.embed_tokens.weight"])
    assert tiny.VOCABULARY in rows and (len(rows) > 2) == (recipe is sft)


def test_lora_on_the_same_layer_is_refused(tokens_run):
    with pytest.raises(InputError, match="beside LoRA on that layer"):
        tokens_run(sft, lora_target_modules=["embed_tokens"])


def test_they_train_and_generate_in_bf16_on_the_stock_layers(tokens_run):
    run = tokens_run(sft, precision="bf16", fast=False, eval_fraction=0.1, metric="exact_match", max_new_tokens=2)
    assert run.record["status"] == "finished" and len(run.series("eval_exact_match")) == 3

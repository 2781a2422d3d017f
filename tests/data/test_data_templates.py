import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from data_helpers import END, TEMPLATES, answers, assistant, jsonl, make_model, make_tokenizer, system, user
from safetensors.torch import save_file

from fa2_recipes import data
from fa2_recipes.config import DataConfig

ROWS = [{"messages": [system("S"), user("Q"), assistant("One"), user("Q"), assistant("Two")]}]


def text(prepared):
    return prepared.tokenizer.decode(prepared.kept[0]["input_ids"])


def test_a_base_model_gets_a_plain_template_that_is_saved_with_the_adapter(prepare, tmp_path):
    base = make_model(tmp_path / "base", "gemma", template=False)
    prepared = prepare(ROWS, model=base)
    assert text(prepared) == "<bos>System:\nS\nUser:\nQ\nAssistant:\nOne<eos>\nUser:\nQ\nAssistant:\nTwo<eos>"
    assert answers(prepared) == [["One<eos>", "Two<eos>"]]
    assert prepared.tokenizer.pad_token == "<eos>"
    assert prepared.stop_token_ids == [prepared.tokenizer.eos_token_id]

    other = prepare(ROWS, model=base, chat_template=str(TEMPLATES / "gemma3.jinja"))
    Path("run").mkdir()
    Path("run/adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
    assert prepare(ROWS, model=None, adapter="run").fingerprint == prepared.fingerprint
    other.tokenizer.save_pretrained("run")
    assert prepare(ROWS, model=None, adapter="run").fingerprint == other.fingerprint != prepared.fingerprint
    assert data.load_tokenizer(DataConfig(adapter="run")).chat_template == other.tokenizer.chat_template


def test_the_template_of_another_model_or_none(prepare, tmp_path, chatml_folder):
    base = make_model(tmp_path / "base", template=False)
    assert text(prepare(ROWS, model=base, chat_template=chatml_folder)) == text(prepare(ROWS))
    joined = prepare([{"prompt": "Hello the", "completion": "re"}], chat_template="none")
    assert (text(joined), answers(joined)) == (f"Hello there{END}", [["re"]])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{% for m in messages %}", "the chat template fails"),
        ("hello", "not a chat template"),
        (None, "does not exist"),
    ],
)
def test_a_bad_template_is_refused(refusal, source, expected):
    if source:
        Path("t.jinja").write_text(source)
    assert expected in refusal(ROWS, chat_template="t.jinja")


def test_a_row_that_the_template_refuses_is_broken(refusal, tmp_path):
    message = refusal(ROWS, model=make_model(tmp_path / "model", "gemma"))
    assert "line 1: the chat template fails: System role not supported" in message


def test_a_template_that_drops_turns_and_never_ends_one(prepare):
    Path("t.jinja").write_text(
        "{% for m in messages if m.role != 'system' %}## {{ m.role }}: {{ m.content }}\n\n{% endfor %}"
        "{% if add_generation_prompt %}## assistant:{% endif %}"
    )
    prepared = prepare(ROWS, chat_template="t.jinja")
    assert [span.strip() for span in answers(prepared)[0]] == ["One", "Two"]
    drops, never_ends = prepared.summary["warnings"]
    assert "drops or changes system turns: rows.jsonl line 1" in drops
    assert "never ends a turn" in never_ends


def test_an_end_of_turn_that_is_no_token(prepare):
    prepared = prepare(ROWS, chat_template=str(TEMPLATES / "gemma3.jinja"))
    assert answers(prepared) == [["One<end_of_turn>", "Two<end_of_turn>"]]
    assert "<end_of_turn>, which is no token of this model" in prepared.summary["warnings"][0]


@dataclass(kw_only=True)
class Training(DataConfig):
    method: str = "qlora"
    lora_modules_to_save: tuple[str, ...] = ()


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("row", ["learnt", "zero", "twin"])
def test_an_end_token_that_the_base_never_learnt(tmp_path, row, sharded):
    model = make_model(tmp_path / "model", "qwen2_5_training")
    tokenizer = make_tokenizer("qwen2_5_training")
    end, start = tokenizer.convert_tokens_to_ids([END, "<|im_start|>"])
    head = torch.randn(len(tokenizer), 32, generator=torch.Generator().manual_seed(0))
    head[end] = {"learnt": head[end], "zero": 0, "twin": head[start] * 1.001}[row]
    name = "model-2.safetensors" if sharded else "model.safetensors"
    save_file({"model.embed_tokens.weight": head.flip(0), "lm_head.weight": head.bfloat16()}, f"{model}/{name}")
    if sharded:
        Path(model, "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"lm_head.weight": name}}))
    Path("rows.jsonl").write_text(jsonl(ROWS))

    def warnings(**flags):
        return " ".join(data.prepare(Training(model=model, data=("rows.jsonl",), **flags), "sft").summary["warnings"])

    assert ("--lora_modules_to_save embed_tokens lm_head" in warnings()) == (row != "learnt")
    assert warnings(method="full") == warnings(lora_modules_to_save=("embed_tokens", "lm_head")) == ""


def test_a_tokenizer_that_does_not_fit_the_model(refusal, tmp_path, chatml_folder):
    assert "the model has 256 embeddings" in refusal(ROWS, model=make_model(tmp_path / "small", vocab_size=256))
    Path("bare").mkdir()
    shutil.copy(Path(chatml_folder) / "config.json", "bare")
    assert "tokenizer" in refusal(ROWS, model="bare")

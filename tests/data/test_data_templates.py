import json
import shutil
from pathlib import Path

import pytest
from data_helpers import END, TEMPLATES, answers, assistant, make_model, system, user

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
    assert prepared.kept[0]["labels"][-1] in prepared.stop_token_ids
    drops = " ".join(prepared.summary["warnings"])
    assert "drops or changes system turns: rows.jsonl line 1" in drops
    assert "ends no turn with a token" in prepared.summary["template"]


def test_an_end_of_turn_that_is_no_token(prepare):
    prepared = prepare(ROWS, chat_template=str(TEMPLATES / "gemma3.jinja"))
    assert answers(prepared) == [["One<end_of_turn>", "Two<end_of_turn>"]]
    assert prepared.kept[0]["labels"][-1] == prepared.stop_token_ids[0] == len(prepared.tokenizer) - 1


def test_a_tokenizer_that_does_not_fit_the_model(refusal, tmp_path, chatml_folder):
    assert "the model has 256 embeddings" in refusal(ROWS, model=make_model(tmp_path / "small", vocab_size=256))
    Path("bare").mkdir()
    shutil.copy(Path(chatml_folder) / "config.json", "bare")
    assert "tokenizer" in refusal(ROWS, model="bare")

"""A model learns to stop, whatever its base knows of the token that ends a turn."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, pipeline

from fa2_recipes import merge, sft
from fa2_recipes.evaluation import open_run
from fa2_recipes.models import end_rows
from fa2_recipes.stored import records

END = 2


def rows_in(folder, answer="red"):
    rows = [{"prompt": " ".join(tiny.WORDS[at : at + 3]), "completion": answer} for at in range(8)]
    (folder / "rows.json").write_text(json.dumps(rows))
    return dict(data=folder / "rows.json", method="lora", eval_fraction=0, batch_size=4)


def base_with(folder, row):
    """A base in which the end of a turn is like the unused token before it, or was never filled in."""
    base = tiny.save_model(folder / "base")
    weights = load_file(f"{base}/model.safetensors")
    head = weights["lm_head.weight"]
    head[END] = {"twin": head[END - 1] * 1.001, "zero": 0, "learnt": head[END]}[row]
    save_file(weights, f"{base}/model.safetensors", metadata={"format": "pt"})
    return base


def trained_rows(run):
    indices = json.loads((run.folder / "adapter_config.json").read_text())["trainable_token_indices"]
    return (indices or {}).get("lm_head", [])


def served(run, question):
    merge.main(merge.Config(run=str(run.folder), output_dir=f"{run.folder}-merged"))
    generate = pipeline("text-generation", f"{run.folder}-merged", model_kwargs={"use_kernels": False})
    chat = generate([{"role": "user", "content": question}], max_new_tokens=8, do_sample=False)[0]["generated_text"]
    return chat[-1]["content"]


def test_lora_learns_to_write_an_end_token_that_has_a_twin(train, tmp_path):
    run = train(sft, model=base_with(tmp_path, "twin"), max_steps=20, learning_rate=1e-2, **rows_in(tmp_path))
    opened = open_run(str(run.folder))
    # With its twin beside it, the token would get half of the probability at most.
    assert torch.tensor(opened.score("red blue green", "red")).exp() > 0.6 and trained_rows(run) == [END]


@pytest.mark.parametrize(("row", "wanted"), [("zero", [END]), ("learnt", [])])
def test_only_an_unlearnt_row_trains(train, tmp_path, row, wanted):
    assert trained_rows(train(sft, model=base_with(tmp_path, row), max_steps=1, **rows_in(tmp_path))) == wanted


def test_an_earlier_run_goes_on_without_the_row(train, tmp_path, monkeypatch):
    flags = dict(model=base_with(tmp_path, "zero"), save_steps=1, **rows_in(tmp_path))
    with monkeypatch.context() as earlier:
        earlier.setattr(end_rows, "to_train", lambda *_: [])
        run = train(sft, max_steps=1, **flags)
    record = {key: value for key, value in run.record.items() if key not in ("end_token_ids", "kept_flags")}
    records.write_run(run.folder, record | {"format_version": 2})
    run = train(sft, max_steps=2, **flags)
    assert run.record["status"] == "finished" and trained_rows(run) == []


@pytest.mark.slow
def test_a_checkpoint_of_all_weights_opens_with_the_added_end(train, tmp_path):
    (tmp_path / "t.jinja").write_text(tiny.CHATML.replace("<|im_end|>", "<done>"))
    flags = rows_in(tmp_path) | dict(method="full", chat_template=tmp_path / "t.jinja")
    run = train(sft, max_steps=2, save_steps=1, **flags)
    finished, checkpoint = (open_run(str(folder)) for folder in (run.folder, run.folder / "checkpoint-2"))
    assert checkpoint.score("the cat", "red") == pytest.approx(finished.score("the cat", "red"), abs=1e-5)


@pytest.mark.parametrize("end", ["<done>", ""])
def test_a_template_that_ends_in_no_token_gets_one(train, tmp_path, end):
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ m.role }} {{ m.content }}{{ 'END' if m.role != 'user' else ' ' }}{% endfor %}"
        "{{ 'assistant' if add_generation_prompt }}\n".replace("END", end)
    )
    flags = dict(chat_template=tmp_path / "t.jinja", max_steps=20, learning_rate=1e-2)
    run = train(sft, **flags, **rows_in(tmp_path))
    assert served(run, "red blue green") == " red" and trained_rows(run) == [tiny.VOCABULARY] * bool(end)


def test_named_tokens_are_in_a_served_answer(train, tmp_path):
    tokens = ["<mood>", "<|im_start|>", "<|im_end|>"]
    flags = rows_in(tmp_path, "<mood>red<|im_start|>") | dict(method="full", special_tokens=tokens)
    run = train(sft, max_steps=40, learning_rate=3e-3, **flags)
    assert served(run, "red blue green") == "<mood>red<|im_start|>"

    # Earlier releases saved them as special.
    for name in ("tokenizer.json", "tokenizer_config.json"):
        file = run.folder / name
        file.write_text(file.read_text().replace('"special": false', '"special": true'))
    assert AutoTokenizer.from_pretrained(run.folder).decode([tiny.VOCABULARY], skip_special_tokens=True) == ""
    Path(f"{run.folder}-merged").rename(tmp_path / "first")
    assert served(run, "red blue green") == "<mood>red<|im_start|>"

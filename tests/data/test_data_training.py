"""Rows that the data layer divides or repeats reach the loss whole."""

from pathlib import Path

import pytest
import tiny
import torch
from data_helpers import TEMPLATES, assistant, jsonl, user
from transformers import AutoModelForCausalLM

from fa2_recipes import records, sft
from fa2_recipes.errors import InputError


@pytest.mark.parametrize("fast", [True, False])
def test_turns_windows_and_weights_give_the_loss_of_their_rows(prepare, model_of, fast):
    turns = [[user(f"bird {word}"), assistant("red", reasoning_content=word)] for word in ("one", "two", "three")]
    Path("chats.jsonl").write_text(jsonl([{"messages": [*turns[0], *turns[1]]}, {"messages": turns[2]}]))
    Path("raw.jsonl").write_text(jsonl([{"text": "0123456789" * 20}]))
    flags = dict(model=model_of("llama"), data=["chats.jsonl", "raw.jsonl"], data_weights=[3, 1], train_on="turns")
    flags |= dict(chat_template=str(TEMPLATES / "qwen3.jinja"), max_length=128, eval_fraction=0)
    rows = prepare(**flags).train
    assert list(rows["source"]) == [0] * 6 + [1] * 2

    model = AutoModelForCausalLM.from_pretrained(flags["model"])
    sizes = [sum(label >= 0 for label in labels) for labels in rows["labels"]]
    losses = [model(torch.tensor([row["input_ids"]]), labels=torch.tensor([row["labels"]])).loss for row in rows]
    expected = sum(loss.item() * size for loss, size in zip(losses, sizes, strict=True)) / sum(sizes)

    more = dict(method="lora", precision="fp32", batch_size=8, max_steps=1, fast=fast, output_dir="run")
    assert tiny.run(sft, **flags, **more).series("loss") == pytest.approx([expected], rel=1e-4)


def test_a_run_of_format_1_with_corrected_rows_is_explained_and_kept(train):
    chats = [[user(f"bird {n}"), assistant("blue", loss=False), user("again"), assistant("red")] for n in range(10)]
    # Format 1 took no notice of the key, so it made the tokens of the same rows without it.
    Path("rows.jsonl").write_text(jsonl([{"messages": chat} for chat in chats]).replace(', "loss": false', ""))
    run = train(sft, data="rows.jsonl", method="lora", max_steps=1, save_steps=1)
    record = run.record | {"status": "running"}
    del record["data"]["corrections"]
    records.write_run(run.folder, record)
    files = {path: path.read_bytes() for path in run.folder.rglob("*") if path.is_file()}

    Path("rows.jsonl").write_text(jsonl([{"messages": chat} for chat in chats]))
    with pytest.raises(InputError, match=r"corrects the rendering of answers that must not be trained \(10 rows\)"):
        train(sft, data="rows.jsonl", method="lora", max_steps=1, save_steps=1)
    assert all(path.read_bytes() == content for path, content in files.items())

"""Rows that the data layer divides or repeats reach the loss whole."""

from pathlib import Path

import pytest
import tiny
import torch
from data_helpers import TEMPLATES, assistant, jsonl, user
from transformers import AutoModelForCausalLM

from fa2_recipes import sft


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

"""Rows with images get the tokens and the tensors that the model's own processor gives."""

import base64
import io
import json
import os
from pathlib import Path

import datasets
import numpy as np
import pytest
import tiny_vision
import torch
from PIL import Image
from tiny_vision import draw
from transformers.utils import is_torchvision_available

from fa2_recipes.batching.steps import fetch, prompt_of

FAMILIES = [
    pytest.param(
        name, marks=pytest.mark.skipif(name == "mistral3" and not is_torchvision_available(), reason="torchvision")
    )
    for name in tiny_vision.LAYOUTS
]
IMAGE = {"type": "image"}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    made = {}

    def model(family="qwen2_5_vl"):
        if family not in made:
            made[family] = tiny_vision.save_model(tmp_path_factory.mktemp(family), family)
        return made[family]

    return model


@pytest.fixture
def rows_of(prepare, models):
    def run(*arguments, family="qwen2_5_vl", **flags):
        kept = prepare(*arguments, model=models(family), **flags).kept
        return fetch(kept, range(len(kept)))

    return run


def text(said):
    return {"type": "text", "text": said}


def turn(role, *parts):
    return {"role": role, "content": [text(part) if isinstance(part, str) else part for part in parts]}


def saved(name, *size, seed=0):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    draw(*size, seed=seed).save(name)
    return name


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_and_tensors_are_those_of_the_models_own_processor(rows_of, models, family):
    names = [saved(f"{at}.png", *size, seed=at) for at, size in enumerate([(40, 24), (17, 90), (300, 200)])]
    chat = [turn("user", IMAGE, "red or", IMAGE, "blue"), turn("assistant", "red"), turn("user", "and", IMAGE)]
    (row,) = rows_of([{"messages": [*chat, turn("assistant", "blue")], "images": names}], family=family)
    (sequence,), processor = row.sequences, tiny_vision.processor(models(family))
    images = [Image.open(name) for name in names]
    stock = tiny_vision.stock_inputs(processor, chat, images, add_generation_prompt=True)["input_ids"][0].tolist()
    assert sequence.ids[: len(stock)].tolist() == stock and sequence.mask[len(stock) :].all()
    token = tiny_vision.AutoConfig.from_pretrained(models(family)).image_token_id
    inside = np.zeros(len(sequence.ids), bool)
    for media, image in zip(sequence.media, images, strict=True):
        inside[media.start : media.stop] = True
        alone = tiny_vision.stock_inputs(processor, [turn("user", IMAGE, "red")], [image])
        assert (sequence.ids[media.start : media.stop] == token).sum() == (alone["input_ids"] == token).sum()
        tensors = media.content.inputs()
        assert "pixel_values" in tensors and all(torch.equal(alone[name], one) for name, one in tensors.items())
        assert media.content.grid == (tuple(alone["image_grid_thw"][0].tolist()) if "qwen" in family else None)
    assert inside[sequence.ids == token].all() and not sequence.mask[inside].any()


@pytest.mark.parametrize("task", ["sft", "dpo", "kto", "grpo"])
def test_every_recipe_has_the_images_in_its_rows_and_questions(prepare, models, task):
    prepared = prepare(name=tiny_vision.save_rows("rows.jsonl", task, 4), task=task, model=models("smolvlm"))
    rows = fetch(prepared.kept, range(4))
    assert [{len(one.media) for one in row.sequences} for row in rows] == [{1}, {1}, {2}, {0}]
    assert rows[0].key != rows[1].key
    by_place = {prepared.where(record): row.sequences[0] for record, row in zip(prepared.kept, rows, strict=True)}
    for question in prepared.questions(prepared.kept):
        prompt, whole = prompt_of(question), by_place[question.where]
        assert prompt.media == whole.media and prompt.ids.tolist() == whole.prompt.tolist()
        assert question.messages[0]["content"].count("<image>") == len(prompt.media)

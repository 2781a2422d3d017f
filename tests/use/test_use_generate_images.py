"""`generate` on rows with images."""

from pathlib import Path

import datasets
import pytest
import tiny_vision
import torch
from generate_helpers import jsonl, rows_in
from PIL import Image
from transformers import AutoModelForImageTextToText

from fa2_recipes import data, generate
from fa2_recipes.config import DataConfig
from fa2_recipes.errors import InputError

CHOICES = ["red", "blue cat"]


@pytest.fixture(scope="module", params=["smolvlm", pytest.param("qwen2_5_vl", marks=pytest.mark.slow)])
def model(request, tmp_path_factory):
    return tiny_vision.save_model(tmp_path_factory.mktemp("vision"), request.param)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").mkdir()
    return Path(tiny_vision.save_rows(tmp_path / "in/rows.jsonl", "grpo", count=4))


def stock(model, source):
    """The model in plain transformers, its tokenizer, and its inputs for each row."""
    processor = tiny_vision.processor(model)
    images = [[Image.open(source.parent / name) for name in row["images"]] for row in rows_in(source)]
    rows = zip(rows_in(source), images, strict=True)
    inputs = [tiny_vision.stock_inputs(processor, row["prompt"], own, add_generation_prompt=True) for row, own in rows]
    return AutoModelForImageTextToText.from_pretrained(model), processor.tokenizer, inputs


def test_the_answers_are_those_of_transformers_and_a_lost_image_is_a_reason(command, model, source, tmp_path):
    plain, tokenizer, inputs = stock(model, source)
    wanted = [tokenizer.decode(plain.generate(**one, max_new_tokens=4, do_sample=False)[0, -4:]) for one in inputs]
    jsonl(source, [*rows_in(source), {"prompt": "a cat", "images": ["gone.png"]}])
    command(generate, model=model, data=source, output=tmp_path / "out.jsonl", max_new_tokens=4)
    *found, lost = rows_in(tmp_path / "out.jsonl")
    assert [row["generated_answer"] for row in found] == wanted and "'gone.png' is not a file" in lost["error"]


def test_the_probabilities_of_choices_are_those_of_transformers(command, model, source, tmp_path):
    command(generate, model=model, data=source, output=tmp_path / "out.jsonl", choices=CHOICES)
    plain, _, inputs = stock(model, source)
    stop = data.stop_token_ids(data.load_tokenizer(DataConfig(model=model)))[0]
    processor, found = tiny_vision.processor(model), rows_in(tmp_path / "out.jsonl")
    for row, asked in zip(found, inputs, strict=True):
        totals, start = [], asked["input_ids"].size(1)
        for choice in CHOICES:
            chat = [*row["prompt"], {"role": "assistant", "content": choice}]
            whole = tiny_vision.stock_inputs(
                processor, chat, [Image.open(source.parent / one) for one in row["images"]]
            )
            ids = whole["input_ids"][0]
            end = start + ids[start:].tolist().index(stop) + 1
            with torch.no_grad():
                totals.append(plain(**whole).logits[0].log_softmax(1)[range(start - 1, end - 1), ids[start:end]].sum())
        wanted = torch.stack(totals).log_softmax(0).tolist()
        assert torch.tensor([row[f"probability_{one}"] for one in CHOICES]).log().tolist() == pytest.approx(
            wanted, abs=1e-3
        )
    assert found[0]["probability_blue cat"] != found[1]["probability_blue cat"]


@pytest.mark.parametrize("name", ["in/best.jsonl", "elsewhere/best.parquet", "elsewhere/best.csv"])
def test_sft_reads_the_kept_rows_with_the_same_images(command, model, source, tmp_path, name):
    command(generate, model=model, data=source, output=tmp_path / name, choices=CHOICES, keep="best")

    def prompts(path, task):
        rows = data.prepare(DataConfig(model=model, data=str(path), eval_fraction=0), task)
        return [one.key for one in rows.questions(rows.train)]

    assert prompts(tmp_path / name, "sft") == prompts(source, "grpo")
    assert ("base64" in str(rows_in(tmp_path / name))) == name.startswith("elsewhere")


def test_saved_answers_are_not_taken_for_another_image(command, model, source, tmp_path):
    flags = {"model": model, "data": source, "output": tmp_path / "out.jsonl", "max_new_tokens": 1}
    with pytest.raises(InputError, match="No prompt is kept"):
        command(generate, **flags, keep="best")
    tiny_vision.draw(seed=99).save(source.parent / "rows-1-0.png")
    with pytest.raises(InputError, match="line 2 has changed since it was answered"):
        command(generate, **flags)


def test_no_row_is_answered_without_the_image_that_it_seems_to_have(command, model, tmp_path):
    table, paths = tmp_path / "rows.parquet", tmp_path / "rows.jsonl"
    datasets.Dataset.from_list([{"prompt": "a cat", "screenshot": tiny_vision.draw()}]).to_parquet(table)
    jsonl(paths, [{"prompt": "a cat", "screenshot": "elsewhere/1.png"}])
    for rows in (table, paths):
        with pytest.raises(InputError, match="--columns image=screenshot"):
            command(generate, model=model, data=rows, output=tmp_path / "out.jsonl")

"""The size of the images that a model was trained on follows it into later runs, uploads and merged models."""

import json
import shutil

import pytest
import tiny
import tiny_vision

from fa2_recipes import data, distill, merge, reward, sft
from fa2_recipes.config import DataConfig
from fa2_recipes.data.images import picture
from fa2_recipes.evaluation import open_run
from fa2_recipes.export import published

# Each is below the limit of the family's processor.
BOUNDS = {"smolvlm": 256, "qwen2_5_vl": 1024, "gemma4": 70 * 64}
FLAGS = dict(precision="fp32", batch_size=2, max_steps=1, eval_fraction=0, fast=False)
IMAGE = tiny_vision.draw(60, 44)


def image_tokens(**flags):
    rows = data.prepare(DataConfig(data=[{"image": IMAGE, "question": "cat", "answer": "red"}], **flags), "sft").kept
    return picture.loads(rows[0][picture.COLUMN])[0].length


def tokens_in_chat(run):
    return open_run(run)._variants.sequence([{"role": "user", "content": "cat"}], images=IMAGE).media[0].length


def edited(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def trained_on_images(folder, family):
    """The run's folder, and the tokens that it gave `IMAGE`."""
    base, rows = tiny_vision.save_model(folder / "base", family), tiny_vision.save_rows(folder / "rows.jsonl", count=2)
    if family == "gemma4":
        edited(folder / "base/processor_config.json", '"max_soft_tokens": 70', '"max_soft_tokens": 140')
    flags = dict(model=base, max_pixels=BOUNDS[family])
    tokens = image_tokens(**flags)
    assert tokens < image_tokens(model=base)
    return tiny.run(sft, **FLAGS, **flags, method="lora", data=rows, output_dir=folder / "first").folder, tokens


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return trained_on_images(tmp_path_factory.mktemp("first"), "smolvlm")


def test_a_run_on_text_hands_the_size_on(first, rows_of, command, tmp_path):
    second = tiny.run(sft, **FLAGS, adapter=first[0], data=rows_of("sft"), output_dir=tmp_path / "second").folder
    printed = command(merge, run=second, output_dir=tmp_path / "merged").err
    assert "the tokens and pixels that training did" in printed
    assert tokens_in_chat(second) == image_tokens(adapter=str(second)) == first[1]
    assert image_tokens(model=str(tmp_path / "merged")) == first[1]
    assert json.loads((second / "preprocessor_config.json").read_text())["do_image_splitting"] is False


@pytest.mark.slow
def test_a_teacher_gets_the_size_that_its_student_has_inherited(first, tmp_path):
    flags = dict(teacher=first[0].parent / "base", data=first[0].parent / "rows.jsonl")
    second = tiny.run(distill, **FLAGS, **flags, adapter=first[0], output_dir=tmp_path / "second")
    assert second.record["data"]["images"]["max_pixels"] == BOUNDS["smolvlm"]


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "flags"), [(reward, {}), (sft, {"chat_template": "none"})], ids=["reward", "none"])
def test_a_run_that_cannot_read_images_any_more_is_merged(first, rows_of, command, tmp_path, recipe, flags):
    rows = rows_of("dpo" if recipe is reward else "sft")
    second = tiny.run(recipe, **FLAGS, **flags, adapter=first[0], data=rows, output_dir=tmp_path / "second").folder
    assert "with an image" not in command(merge, run=second, output_dir=tmp_path / "merged").err


@pytest.mark.parametrize(
    "family", ["smolvlm", *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen2_5_vl", "gemma4"))]
)
def test_an_uploaded_adapter_keeps_the_size(first, command, tmp_path, family):
    run, tokens = first if family == "smolvlm" else trained_on_images(tmp_path, family)
    published.set_out(published.files(run, None), uploaded := tmp_path / "uploaded")
    # An upload does not name a base that is a folder.
    shutil.copy(run / "adapter_config.json", uploaded / "adapter_config.json")
    command(merge, run=uploaded, output_dir=tmp_path / "merged")
    assert tokens_in_chat(uploaded) == image_tokens(adapter=str(uploaded)) == tokens
    assert image_tokens(model=str(tmp_path / "merged")) == tokens


@pytest.mark.parametrize(("limit", "bound"), [(16384 * 64 * 4, 1536**2), (10**6, None)])
def test_qwens_default_gives_way_to_a_limit_that_someone_chose(tmp_path, limit, bound):
    base = tiny_vision.save_model(tmp_path, "qwen2_5_vl")
    edited(tmp_path / "preprocessor_config.json", '"max_pixels": 4096', f'"max_pixels": {limit}')
    config = DataConfig(model=base, data=[{"image": IMAGE, "question": "cat", "answer": "red"}])
    assert data.prepare(config, "sft").summary["images"]["max_pixels"] == bound

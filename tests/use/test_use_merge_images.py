"""What leaves a run with images: the merged model, the adapter, the card and the report."""

import base64
import copy
import functools
import io
import json
import re
import runpy
import shlex
import shutil

import multimodal
import pytest
import tiny
import tiny_vision
from PIL import ExifTags, Image
from safetensors.torch import load_file, save_file
from transformers.utils import is_torchvision_available

from fa2_recipes import eval as evaluate
from fa2_recipes import export, grpo, merge, reporting, sft
from fa2_recipes.data.images.picture import Picture
from fa2_recipes.data.images.processing import ImageProcessing
from fa2_recipes.errors import GuardError, InputError
from fa2_recipes.evaluation import open_run
from fa2_recipes.export import merging, published
from fa2_recipes.reporting import scores, thumbnails

# Each is below what the family's processor does by itself.
BOUNDS = {"smolvlm": 256, "qwen2_5_vl": 1024, "qwen3_vl": 1024, "qwen3_5": 1024, "mistral3": 1024}
QUESTION = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "the cat sings"}]}]


@pytest.fixture(scope="module")
def image_run(tmp_path_factory):
    @functools.cache
    def trained(family="smolvlm", **changes):
        if family == "mistral3" and not is_torchvision_available():
            pytest.skip("needs torchvision")
        folder = tmp_path_factory.mktemp(family)
        flags = dict(
            model=tiny_vision.save_model(folder / "base", family), data=tiny_vision.save_rows(folder / "r.jsonl")
        )
        # At the higher rate the tiny Mistral learns to answer nothing.
        rate = 2e-3 if family == "mistral3" else 1e-2
        flags |= dict(method="lora", precision="fp32", batch_size=4, max_steps=2, learning_rate=rate)
        flags |= dict(max_pixels=BOUNDS.get(family), eval_fraction=0.3, output_dir=folder / "run")
        return tiny.run(sft, **flags | changes).folder

    return trained


def plain_answer(folder, image):
    processor, model = tiny_vision.processor(folder), tiny_vision.load(folder)
    inputs = tiny_vision.stock_inputs(processor, QUESTION, [image], add_generation_prompt=True)
    ids = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].size(1) :]
    return processor.tokenizer.decode(ids).removesuffix(processor.tokenizer.eos_token)


def own_answer(run, image):
    return open_run(run).generate("the cat sings", images=image, max_new_tokens=6)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("smolvlm", {}),
        ("qwen2_5_vl", {"train_vision": True}),
        ("gemma3", {"train_vision": True, "method": "qlora"}),
        *(
            pytest.param(family, {"train_vision": True} if family != tiny_vision.OTHER else {}, marks=pytest.mark.slow)
            for family in tiny_vision.LAYOUTS
            if family not in ("qwen2_5_vl", "gemma3")
        ),
    ],
    ids=str,
)
def test_the_merged_model_answers_the_same_in_plain_transformers(image_run, command, tmp_path, family, changes):
    run, image = image_run(family, **changes), tiny_vision.draw(60, 44)
    printed = command(merge, run=run, output_dir=tmp_path / "merged").err
    assert "the tokens and pixels that training did" in printed and "warning" not in printed
    assert multimodal.tensors(tmp_path / "merged").keys() == multimodal.tensors(run.parent / "base").keys()
    answer = plain_answer(tmp_path / "merged", image)
    assert answer.strip() == own_answer(run, image).strip()
    assert answer != plain_answer(run.parent / "base", image)


@pytest.mark.slow
@pytest.mark.skipif(not is_torchvision_available(), reason="its processor needs torchvision")
def test_gemma_4_without_a_tower_takes_a_bound_on_pixels(image_run, command, tmp_path, monkeypatch):
    layout = copy.deepcopy(tiny_vision.LAYOUTS["gemma4"])
    vision = dict(patch_size=4, pooling_kernel_size=2, mm_embed_dim=64, mm_posemb_size=160, output_proj_dims=64)
    layout.config |= dict(model_type="gemma4_unified", vision_config=vision)
    # As in the published model, the window holds a whole image.
    layout.config["text_config"] |= dict(sliding_window=72)
    layout.image_processor |= dict(max_soft_tokens=140)
    layout.image_processor, layout.processor = json.loads(
        json.dumps([layout.image_processor, layout.processor]).replace("Gemma4", "Gemma4Unified")
    )
    monkeypatch.setitem(tiny_vision.LAYOUTS, "gemma4_unified", layout)
    run, image = image_run("gemma4_unified", max_pixels=70 * 64, train_vision=True), tiny_vision.draw(60, 44)
    command(merge, run=run, output_dir=tmp_path / "merged")
    assert tiny_vision.processor(tmp_path / "merged").image_processor.max_soft_tokens == 70
    answer = plain_answer(tmp_path / "merged", image)
    assert answer.strip() == own_answer(run, image).strip() and answer != plain_answer(run.parent / "base", image)


def test_a_run_of_all_weights_keeps_its_bound_on_pixels(image_run):
    run, image = image_run(method="full", learning_rate=1e-3), tiny_vision.draw(60, 44)
    tiles = [
        tiny_vision.processor(one).image_processor([image])["pixel_values"][0] for one in (run, run.parent / "base")
    ]
    assert [len(one) for one in tiles] == [1, 5]


def test_a_merged_processor_that_resizes_otherwise_is_not_saved(image_run, command, tmp_path, monkeypatch):
    run = image_run()
    monkeypatch.setattr(ImageProcessing, "save", lambda *_: None)
    with pytest.raises(GuardError, match="processor gives a chat with an image other tokens"):
        command(merge, run=run, output_dir=tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


def test_a_merged_model_with_another_tower_is_not_saved(image_run, command, tmp_path, monkeypatch):
    write = merging.write

    def with_another_projector(variants, folder, dtype):
        write(variants, folder, dtype)
        stored = load_file(folder / "model.safetensors")
        stored = {key: -value if "connector" in key else value.clone() for key, value in stored.items()}
        save_file(stored, folder / "model.safetensors", {"format": "pt"})

    monkeypatch.setattr(merging, "write", with_another_projector)
    with pytest.raises(GuardError, match="not the run's model"):
        command(merge, run=image_run(), output_dir=tmp_path / "merged")


def test_vllm_is_told_the_runs_bound_on_pixels(image_run, command, tmp_path):
    printed = command(export, run=image_run("qwen2_5_vl"), format="adapter", output_dir=tmp_path / "out").err
    words = shlex.split(printed[printed.index("vllm serve") :])
    settings = json.loads(words[words.index("--mm-processor-kwargs") + 1])
    assert settings == {"min_pixels": 256, "max_pixels": 1024}


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [("qwen2_5_vl", {"train_vision": True}, "vision tower"), ("smolvlm", {}, "--max_pixels")],
    ids=["tower", "tiles"],
)
def test_an_adapter_that_vllm_would_serve_otherwise_is_refused(image_run, command, tmp_path, family, changes, cause):
    with pytest.raises(InputError, match=cause):
        command(export, run=image_run(family, **changes), format="adapter", output_dir=tmp_path / "out")


def test_the_cards_example_answers_as_the_run_does(image_run, tmp_path, monkeypatch, capsys):
    run, image = shutil.copytree(image_run(), tmp_path / "run"), tiny_vision.draw(60, 44)
    card = (run / "README.md").read_text()
    assert "pipeline_tag: image-text-to-text" in card and "| Images |" in card
    code = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1].replace("Your question", "the cat sings")
    (tmp_path / "card.py").write_text(code.replace("BASE", str(image_run().parent / "base")).replace("=64", "=6"))
    image.save(run / "image.png")
    wanted = own_answer(run, image)
    monkeypatch.chdir(run)
    capsys.readouterr()
    found = runpy.run_path(str(tmp_path / "card.py"))
    assert found["inputs"]["pixel_values"].size(1) == 1
    assert found["tokenizer"].decode(found["output"][0, -6:]).strip() == wanted.strip()


def shown_in(run):
    found = re.findall(r'<img [^>]*src="data:image/jpeg;base64,([^"]*)"', (run / "report.html").read_text())
    return [Image.open(io.BytesIO(base64.b64decode(one))) for one in found]


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """A CSV file whose answer is the colour of the row's image. Each image has a width of its own."""
    folder, lines = tmp_path_factory.mktemp("colours"), ["image,question,answer"]
    for number, colour in enumerate(4 * ["red", "blue"]):
        Image.new("RGB", (20 + number, 20), colour).save(folder / f"{number}.png")
        lines.append(f"{number}.png,the cat,{colour}")
    (folder / "rows.csv").write_text("\n".join(lines) + "\n")
    return folder / "rows.csv"


def test_the_report_shows_each_samples_own_image_and_no_upload_has_one(image_run, colours, command, tmp_path):
    run = image_run(data=colours, eval_fraction=0.5, metric="exact_match", max_new_tokens=2, learning_rate=1e-6)
    run = shutil.copytree(run, tmp_path / "run")

    def widths_by_line():
        page = (run / "report.html").read_text()
        cells = re.findall(r'base64,([^"]*)"></div>\s*[^<]*rows\.csv line (\d+)', page)
        return {int(line): Image.open(io.BytesIO(base64.b64decode(one))).width for one, line in cells}

    held_out = widths_by_line()
    assert len(held_out) == 4 and all(width == 20 + line - 2 for line, width in held_out.items())
    assert len(shown_in(run)) > len(held_out)
    (run / scores.SCORES).unlink()
    printed = command(evaluate, run=run, metric="exact_match", max_new_tokens=2, json=True).out
    assert widths_by_line() == held_out and "thumbnails" not in printed
    uploaded = published.files(run, None)
    assert "preprocessor_config.json" in uploaded
    contents = [one if isinstance(one, bytes) else one.read_bytes() for one in uploaded.values()]
    assert not any(mark in content for content in contents for mark in (b"base64", b"/9j/4AA", b"\x89PNG", b"0.png"))


def test_the_report_of_grpo_shows_the_image_of_each_group(colours, tmp_path):
    flags = dict(model=tiny_vision.save_model(tmp_path / "base"), data=colours, reward="exact_match", precision="fp32")
    flags |= dict(max_steps=1, batch_size=4, num_generations=2, max_completion_length=2, eval_fraction=0)
    run = tiny.run(grpo, **flags, output_dir=tmp_path / "run").folder
    line = int(json.loads((run / "sampled_answers.jsonl").read_text())["where"].split()[-1])
    assert [image.width for image in shown_in(run)] == [20 + line - 2]

    group = json.loads((run / "sampled_answers.jsonl").read_text()) | {"thumbnails": ['x" onerror="alert(1)']}
    (run / "sampled_answers.jsonl").write_text(json.dumps(group) + "\n")
    reporting.write_report(run)
    assert "onerror" not in (run / "report.html").read_text()


def test_a_thumbnail_is_small_upright_and_without_the_photos_notes(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist] = 6, "A. Private"
    tiny_vision.draw(800, 400).save(file := io.BytesIO(), "JPEG", exif=exif, comment="Private too")
    (made,) = thumbnails.of([Picture(file.getvalue(), "photo", "", 400, 800, "", 0, 0, None)])["thumbnails"]
    content = base64.b64decode(made)
    assert Image.open(io.BytesIO(content)).size == (96, 192) and b"Private" not in content

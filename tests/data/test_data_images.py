"""Rows with images get the tokens and the tensors that the model's own processor gives."""

import base64
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import numpy as np
import pytest
import tiny_vision
import torch
import trl
from PIL import Image
from tiny_vision import draw
from transformers.utils import is_torchvision_available

from fa2_recipes import cli, data, preview, reward
from fa2_recipes.batching.steps import fetch, prompt_of
from fa2_recipes.config import DataConfig, recipes
from fa2_recipes.data import cache_folder, questions
from fa2_recipes.data.images.gallery import Gallery
from fa2_recipes.data.images.processing import LOADED, ImageProcessing
from fa2_recipes.data.layouts.columns import Columns
from fa2_recipes.data.rows import BadRow, Record
from fa2_recipes.data.shapes.shape import NOTHING
from fa2_recipes.data.tokens.template import Template
from fa2_recipes.errors import InputError
from fa2_recipes.lookup import hub

MARKS = {name: [pytest.mark.slow] for name in ("qwen3_vl", "qwen3_5", "gemma4_e2b", "mistral3")}
MARKS["mistral3"].append(pytest.mark.skipif(not is_torchvision_available(), reason="its processor needs torchvision"))
FAMILIES = [pytest.param(name, marks=MARKS.get(name, ())) for name in tiny_vision.LAYOUTS]
IMAGE = {"type": "image"}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    made = {}

    def model(family="qwen2_5_vl"):
        if family not in made:
            made[family] = tiny_vision.save_model(tmp_path_factory.mktemp(family), family)
            if family == "gemma4":  # So that --max_pixels can lower it.
                path = Path(made[family], "processor_config.json")
                path.write_text(path.read_text().replace('"max_soft_tokens": 70', '"max_soft_tokens": 140'))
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
    token = hub.model_config(DataConfig(model=models(family))).image_token_id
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


def png(seed=0, size=(40, 24)):
    draw(*size, seed=seed).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def url(seed=0):
    return "data:image/png;base64," + base64.b64encode(png(seed)).decode()


def asked(*parts, **columns):
    return {"messages": [turn("user", *parts), turn("assistant", "red")], **columns}


def seen(row):
    """The ids of a row and the pixels of its images."""
    sequence = row.sequences[0]
    return sequence.ids.tolist(), [(one.start, one.content.open().tobytes()) for one in sequence.media]


PLAIN = {"question": "blue", "answer": "red"}
BASE64 = base64.b64encode(png()).decode()


def test_every_spelling_gives_the_same_row(rows_of):
    saved("a.png", 40, 24)
    spoken = [{"from": "human", "value": "<image>\nblue"}, {"from": "gpt", "value": "red"}]
    rows = [
        asked(IMAGE, "blue", images=["a.png"]),
        PLAIN | {"image": "a.png"},
        PLAIN | {"Image Path": f"file://{Path('a.png').resolve()}"},
        PLAIN | {"image": url()},
        PLAIN | {"image": "gone.png", "decoded_image": {"bytes": BASE64, "path": None}},
        PLAIN | {"question": "<image 1>blue", "image_1": "a.png", "image_2": None},
        {"conversations": spoken, "image": "a.png"},
        {"messages": [{"role": "user", "content": "blue", "images": [BASE64]}, turn("assistant", "red")]},
        asked({"type": "image", "image": "a.png"}, "blue"),
        asked({"type": "image", "index": 0, "text": None}, "blue", images=["a.png"]),
        asked({"type": "image_url", "image_url": {"url": url(), "detail": "high"}}, "blue"),
        asked({"type": "input_image", "image_url": url()}, "blue"),
        asked({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}, "blue"),
        asked({"image": {"format": "png", "source": {"bytes": BASE64}}}, "blue"),
        asked({"inlineData": {"mimeType": "image/png", "data": BASE64}}, "blue"),
    ]
    first, *others = map(seen, rows_of(rows))
    assert others == [first] * (len(rows) - 1) and first[1][0][1] == draw().tobytes()

    table = datasets.Dataset.from_list([PLAIN | {"image": png()}]).cast_column("image", datasets.Image())
    table.to_parquet("rows.parquet")
    table.save_to_disk("saved")
    saved("folder/train/a.png", 40, 24)
    Path("folder/train/metadata.csv").write_text("file_name,question,answer\na.png,blue,red\n")
    Path("folder/train/a.txt").write_text("0 0.5 0.5 1 1")
    for source in (table, "rows.parquet", "saved", "folder", [asked({"type": "image", "image": draw()}, "blue")]):
        assert list(map(seen, rows_of(data=source))) == [first]
    table.rename_column("image", "scan").to_parquet("named.parquet")
    assert list(map(seen, rows_of(data="named.parquet", columns=("image=scan",)))) == [first]


def test_an_image_alone_may_be_the_question(rows_of, refusal, models):
    saved("folder/a.png", 40, 24)
    Path("folder/metadata.jsonl").write_text(json.dumps({"file_name": "a.png", "text": "red"}))
    assert seen(*rows_of(data="folder")) == seen(*rows_of([asked(IMAGE, image="folder/a.png")]))
    assert "prompt=" in refusal([{"image": "folder/a.png", "ask": "blue", "answer": "red"}], model=models())


def test_images_in_a_tools_turn_count(rows_of, models):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "look", "arguments": {}}}]}
    shown = {"type": "image", "image": saved("a.png", 40, 24)}
    results = [turn("tool", "here", shown), turn("user", {"type": "tool_result", "content": [text("here"), shown]})]
    template = str(Path(trl.__file__).parent / "chat_templates" / "qwen3_vl.jinja")
    rows = [{"messages": [turn("user", "blue"), call, result, turn("assistant", "red")]} for result in results]
    one, other = map(seen, rows_of(rows, chat_template=template))
    assert one == other and one[1][0][1] == draw().tobytes()


def test_numbered_marks_and_columns_name_their_images(rows_of):
    columns = {f"image_{at}": saved(f"{at}.png", 40, 24, seed=at) for at in (2, 1)}
    (row,) = rows_of([PLAIN | {"question": "<image 2> or <image 1>"} | columns])
    assert [one.content.name for one in row.sequences[0].media] == ["2.png", "1.png"]


def test_typed_marks_and_image_tokens_stay_text(prepare, models):
    prepared = prepare([asked(IMAGE, "<image> <|image_pad|>", image=saved("a.png", 40, 24))], model=models())
    (sequence,) = fetch(prepared.kept, [0])[0].sequences
    (media,) = sequence.media
    assert prepared.tokenizer.decode(sequence.ids[media.stop :]).startswith("<image> <|image_pad|>")
    assert prepared.tokenizer.convert_tokens_to_ids("<|image_pad|>") not in sequence.ids[media.stop :]
    (question,) = prepared.questions(prepared.kept)
    assert questions.rendered_again(question, Template(prepared.tokenizer)) == question


def test_images_come_out_as_a_person_sees_them(rows_of):
    wide = Image.new("RGB", (32, 16), "blue")
    wide.paste("red", (0, 0, 16, 16))
    exif = Image.Exif()
    exif[0x0112] = 6
    palette = Image.new("P", (16, 16))
    palette.putpalette([0, 0, 0])
    files = {
        "turned.jpg": (wide, {"exif": exif}, (255, 0, 0)),
        "turned.png": (wide, {"exif": exif}, (255, 0, 0)),
        "clear.png": (Image.new("RGBA", (16, 16), (0, 0, 0, 0)), {}, (255, 255, 255)),
        "half.png": (Image.new("LA", (16, 16), (0, 128)), {}, (127, 127, 127)),
        "palette.gif": (palette, {"transparency": 0}, (255, 255, 255)),
        "ink.jpg": (Image.new("CMYK", (16, 16), (255, 0, 0, 0)), {}, (0, 255, 255)),
        "deep.png": (Image.new("I;16", (16, 16), 64 * 257), {}, (64, 64, 64)),
        "deep.tif": (Image.new("I;16B", (16, 16), 64 * 257), {}, (64, 64, 64)),
        "bits.png": (Image.new("1", (16, 16), 1), {}, (255, 255, 255)),
    }
    for name, (image, options, _) in files.items():
        image.save(name, **options)
    for row, (name, (*_, colour)) in zip(
        rows_of([PLAIN | {"image": name} for name in files]), files.items(), strict=True
    ):
        content = row.sequences[0].media[0].content
        image = content.open()
        assert image.size == (content.width, content.height) == ((16, 32) if "turned" in name else (16, 16))
        assert image.mode == "RGB" and np.allclose(image.getpixel((12, 4)), colour, atol=4), name


def test_a_fault_names_its_row_or_is_skipped(prepare, refusal, models):
    saved("secret.png", 40, 24)
    good = PLAIN | {"image": Path(saved("data/a.png", 40, 24)).name}
    Path("data/link.png").symlink_to("../secret.png")
    Path("data/text.png").write_text("no image")
    Path("data/cut.jpg").write_bytes(Path(saved("whole.jpg", 400, 400)).read_bytes()[:-2000])
    Path("data/cut.png").write_bytes(png(size=(200, 200))[:300])
    Image.new("1", (9000, 9000)).save("data/huge.png")
    draw().save("data/pages.tif", save_all=True, append_images=[draw(seed=1)])
    saved("data/thin.png", 1000, 2)
    os.mkfifo("data/pipe.png")
    names = {
        **dict.fromkeys(("gone.png", "pipe.png"), "is not a file in"),
        **dict.fromkeys(("../secret.png", str(Path("secret.png").resolve()), "link.png"), "lies outside"),
        **dict.fromkeys(("text.png", "cut.jpg", "cut.png", "data:image/png;base64,AAAA"), "is damaged"),
        "https://images.invalid/a": "nothing is fetched",
        "huge.png": "limit of 80,000,000 pixels",
        "pages.tif": "several frames or pages",
        "thin.png": "refuses an image of 1,000 x 2",
        "clip.mp4": "a video or a sound",
    }
    faults = [(PLAIN | {"image": name}, cause) for name, cause in names.items()] + [
        (good | {"question": "<image> or <image>"}, "2 <image> marks and 1 image"),
        (PLAIN | {"question": "<image>", "images": ["a.png", "a.png"]}, "1 <image> mark and 2 images"),
        (PLAIN | {"question": "<image>\nblue"}, "has no image"),
        (PLAIN | {"question": "is <image> blue", "images": []}, "has no image"),
        (asked(IMAGE, "blue"), "1 image part and 0 images"),
        (asked({"type": "video", "video": "a.mp4"}), "of type 'video'"),
        (PLAIN | {"image": {"src": "a.png"}}, "holds no path"),
        (good | {"audio": "a.wav"}, "a video or a sound"),
        ({"messages": [turn("user", "blue"), turn("assistant", IMAGE)], "image": "a.png"}, "an answer holds an image"),
    ]
    flags = {"name": "data/rows.jsonl", "model": models()}
    for row, cause in (faults[0], faults[-1]):
        assert re.match(f"data/rows.jsonl line 2: .*{cause}", refusal([good, row], **flags))
    prepared = prepare([good, *(row for row, _ in faults)], skip_bad_rows=True, allow_most_dropped=True, **flags)
    assert list(prepared.kept["line"]) == [1] and prepared.summary["dropped"]["broken"]["count"] == len(faults)
    shape = prepared.text._shape
    columns, source = Columns(shape.wanted, (), reads_images=True), prepared.sources[0]
    for row, cause in faults:
        with pytest.raises(BadRow, match=cause):
            list(questions._of_row(Record(1, row), "", Gallery(source), columns, shape))
    assert len(prepare([PLAIN | {"image": "secret.png"}], image_root=".", **flags).kept) == 1


def test_a_changed_image_is_changed_data(prepare, models):
    rows = [PLAIN | {"image": saved("one/a.png", 40, 24)[4:]}]
    first = prepare(rows, "one/rows.jsonl", model=models())
    shutil.copytree("one", "two")
    moved = prepare(name="two/rows.jsonl", model=models())
    (media,) = fetch(moved.kept, [0])[0].sequences[0].media
    assert moved.fingerprint == first.fingerprint and media.content.content == str(Path("two/a.png").resolve())
    saved("two/a.png", 40, 24, seed=1)
    with pytest.raises(InputError, match="has changed since"):
        media.content.inputs()
    assert prepare(name="two/rows.jsonl", model=models()).fingerprint != first.fingerprint

    image = draw()
    before = prepare(data=[PLAIN | {"image": image}], model=models()).fingerprint
    image.putpixel((0, 0), (1, 2, 3))
    assert prepare(data=[PLAIN | {"image": image}], model=models()).fingerprint != before


def test_the_images_of_a_running_job_stay_in_a_full_cache(rows_of, monkeypatch):
    (row,) = rows_of([PLAIN | {"image": url()}])
    monkeypatch.setattr(cache_folder, "MOST_BYTES", 0)
    for seed in (1, 2):
        rows_of([PLAIN | {"image": url(seed)}])
    assert row.sequences[0].media[0].content.open().tobytes() == draw().tobytes()


def test_rows_that_share_an_image_stay_on_one_side(prepare, models):
    names = [saved(f"{at}.png", 16, 16, seed=at) for at in range(24)]
    rows = [PLAIN | {"question": word, "image": name} for name in names for word in ("blue", "green")]
    rows += [PLAIN | {"images": [names[at + 1], names[at]]} for at in range(12) if at % 3 < 2]

    def shown(rows):
        return {one.content.name for row in fetch(rows, range(len(rows))) for one in row.sequences[0].media}

    for seed in range(3):
        prepared = prepare(rows, model=models(), eval_fraction=0.4, seed=seed)
        assert len(prepared.eval) >= 20 and not shown(prepared.train) & shown(prepared.eval)
    prepared = prepare(data=rows[:3], eval_data=rows[3:6], model=models())
    assert shown(prepared.eval) == {"2.png"} and prepared.summary["overlap"] == 1


@pytest.mark.parametrize("train_on", ["answers", "turns", "all"])
def test_an_image_is_never_cut_or_trained(rows_of, train_on):
    chat = [turn("user", IMAGE, "blue"), turn("assistant", "red")] * 2
    rows = [{"messages": chat, "images": [saved("a.png", 40, 24)] * 2}]
    (whole,) = rows_of(rows, train_on=train_on)[0].sequences
    first, second = whole.media
    assert not whole.mask[~whole.is_text].any() and whole.mask[first.stop] == (train_on == "all")
    for limit in (second.start + 1, second.stop - 1):
        (cut,) = rows_of(rows, train_on=train_on, max_length=limit)[0].sequences
        assert cut.media == (first,) and first.stop < len(cut.ids) <= second.start


def test_a_long_text_before_an_image_is_dropped_and_not_broken(prepare, models):
    rows = [PLAIN, asked("blue " * 2000, IMAGE, image=url())]
    assert list(prepare(rows, model=models(), max_length=40).summary["dropped"]) == [NOTHING]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_images(prepare, models):
    noise = np.random.default_rng(0)

    def peak(count):
        files = (io.BytesIO() for _ in range(count))
        rows = [
            Image.fromarray(noise.integers(0, 255, (128, 128, 3), np.uint8)).save(one, "BMP") or one for one in files
        ]
        datasets.Dataset.from_list([PLAIN | {"image": one.getvalue()} for one in rows]).to_parquet("rows.parquet")
        tracemalloc.start()
        prepare(name="rows.parquet", model=models())
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(1)
    assert peak(400) - peak(140) < 0.25 * 260 * 128 * 128 * 3


def test_orpo_scores_no_token_of_an_image(rows_of):
    (row,) = rows_of([{"prompt": "blue", "chosen": "red", "rejected": "green", "image": url()}], task="dpo")
    chosen = recipes.ORPO.prepare(row).sequences[0]
    assert (~chosen.mask).sum() == chosen.media[0].length and not chosen.mask[chosen.media[0].start]


@pytest.mark.parametrize(
    "family", [*FAMILIES[:1], *(one for one in FAMILIES if one.values[0] in ("gemma4", "mistral3", "smolvlm"))]
)
def test_max_pixels_bounds_the_tokens_also_for_other_programs(rows_of, refusal, models, family, tmp_path):
    rows = [PLAIN | {"image": saved(f"{width}.png", width, 200)} for width in (150, 300)]
    least = int(re.search(r"at least (\d+)", refusal(rows, model=models(family), max_pixels=1))[1])
    free, bound = (
        [row.sequences[0].media[0] for row in rows_of(rows, family=family, **flags)]
        for flags in ({}, {"max_pixels": least})
    )
    shutil.copytree(models(family), tmp_path / "served")
    LOADED[bound[0].content.processor].save(tmp_path / "served")
    for before, after in zip(free, bound, strict=True):
        assert after.length < before.length and after.digest != before.digest
        chat, processor = [turn("user", IMAGE, "blue")], tiny_vision.processor(tmp_path / "served")
        served = tiny_vision.stock_inputs(processor, chat, [after.content.open()])
        assert torch.equal(served["pixel_values"], after.content.inputs()["pixel_values"])


@pytest.mark.parametrize("family", [one for one in FAMILIES if one.values[0] != tiny_vision.OTHER])
def test_tokens_are_counted_without_resizing(models, family):
    config = DataConfig(model=models(family))
    processing = ImageProcessing(config, hub.model_config(config))
    sizes = [(1, 3), (3, 3), (16, 16), (17, 33), (250, 9), (64, 65), (500, 700)]
    wanted = [processing.inputs(draw(*size))[0] for size in sizes]
    with ThreadPoolExecutor(4) as threads:
        assert [one[0] for one in threads.map(processing.inputs, (draw(*size) for size in sizes))] == wanted
    processing.inputs = None
    assert [processing.written(*size) for size in sizes] == wanted


def test_what_cannot_take_images_is_refused(refusal, models):
    rows = [PLAIN | {"image": saved("a.png", 40, 24)}]
    assert "only text is trained" in refusal(rows)
    assert "cannot write one" in refusal(rows, model=models(), chat_template="none")
    assert "cannot bound LlavaNextProcessor" in refusal(rows, model=models(tiny_vision.OTHER), max_pixels=10**6)
    assert "the rows hold none" in refusal([PLAIN], model=models(), max_pixels=10**6)
    system = {"messages": [turn("system", "blue", IMAGE), *asked("blue")["messages"]], "image": "a.png"}
    template = str(Path(trl.__file__).parent / "chat_templates" / "gemma3.jinja")
    assert "writes 0 of the places" in refusal([system], model=models("gemma3"), chat_template=template)
    pairs = [{"prompt": "blue", "chosen": "red", "rejected": "green", "image": "a.png"}]
    with pytest.raises(InputError, match="a reward model reads only text"):
        data.prepare(reward.Config(model=models(), data=pairs), "dpo")


@pytest.mark.skipif(is_torchvision_available(), reason="torchvision is installed")
def test_only_mistrals_images_need_torchvision(prepare, refusal, models):
    assert "pip install torchvision" in refusal([PLAIN | {"image": url()}], model=models("mistral3"))
    assert len(prepare([PLAIN], model=models("mistral3")).kept) == 1


def test_the_processors_template_takes_over_only_for_images(prepare, models):
    shutil.copytree(models(), "model")
    Path("model/chat_template.json").write_text(json.dumps({"chat_template": tiny_vision.QWEN_TEMPLATE}))
    shutil.copy(Path(trl.__file__).parent / "chat_templates" / "qwen2_5.jinja", "model/chat_template.jinja")
    assert "<tools>" in prepare([PLAIN], model="model").tokenizer.chat_template
    prepared = prepare([PLAIN, PLAIN | {"image": url()}], model="model")
    assert prepared.tokenizer.chat_template == tiny_vision.QWEN_TEMPLATE


def test_preview_shows_each_images_size_and_tokens(rows_of, models, capsys):
    (row,) = rows_of([PLAIN | {"image": saved("a.png", 40, 24)}])
    (media,), flags = row.sequences[0].media, ["--model", models(), "--data", "rows.jsonl"]
    cli.run(preview.main, preview.Config, flags)
    assert f"user\n[image a.png: 40 x 24 pixels, {media.length} tokens]blue" in capsys.readouterr().out
    cli.run(preview.main, preview.Config, [*flags, "--json"])
    about = {"name": "a.png", "width": 40, "height": 24, "start": media.start, "tokens": media.length}
    assert json.loads(capsys.readouterr().out)["images"] == [about]


@pytest.mark.slow
def test_only_images_need_pillow(models):
    Path("text.jsonl").write_text(json.dumps(PLAIN))
    Path("images.jsonl").write_text(json.dumps(PLAIN | {"image": url()}))
    program = (
        "import sys; sys.modules['PIL'] = sys.modules['torchvision'] = None; from fa2_recipes import cli, preview\n"
        "for name in ('text', 'images'):\n"
        "    cli.run(preview.main, preview.Config, ['--model', sys.argv[1], '--data', name + '.jsonl'])"
    )
    done = subprocess.run([sys.executable, "-c", program, models()], capture_output=True, text=True, check=False)
    assert done.returncode == 2 and "[[red" in done.stdout and "pip install pillow" in done.stderr

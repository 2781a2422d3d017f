"""No row is trained without its image, or with another size of it, unless the user says so."""

import json
import struct
from pathlib import Path

import datasets
import pytest
import tiny
import tiny_vision
from PIL import Image
from tiny_vision import draw

from fa2_recipes import sft
from fa2_recipes.batching.steps import fetch

PLAIN = {"question": "blue", "answer": "red"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_vision.save_model(tmp_path_factory.mktemp("model"), "qwen2_5_vl")


@pytest.fixture(autouse=True)
def files(own_folder_and_cache):
    Path("data").mkdir()
    for name in ("a.png", "b.jfif", "7"):
        draw().save(f"data/{name}", "PNG")


@pytest.fixture
def shown(prepare, model):
    """The names of each row's images."""

    def run(*arguments, **flags):
        kept = prepare(*arguments, model=model, **flags).kept
        return [[one.content.name for one in row.sequences[0].media] for row in fetch(kept, range(len(kept)))]

    return run


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"image_name": "a.png"}, {"image_name": "gone.png"}], "line 2: the image 'gone.png' in 'image_name' is not"),
        ([{"image_url": "https://images.invalid/1"}], "nothing is fetched"),
        ([{"image_id": "8"}, {"image_id": "7"}], "line 1: 'image_id' names no file"),
        ([{"image": "a"}], "the image 'a' in 'image' is not a file"),
        ([{"photo": 17}], "the image '17' in 'photo' is not a file"),
        ([{"file_name": "far/1.jpg"}, {"file_name": "far/2.jpg"}], "--columns image=file_name, and the folder"),
        ([{"question": "Picture 1: <img>a.png</img>\nblue"}], "names an image as <img>a.png</img>"),
        ([{"screenshot": "a.png"}], "--columns image=screenshot"),
        ([{"pages": ["a.png", "b.jfif"]}], "--columns image=pages"),
        ([{"scan": "data:image/png;base64,AAAA"}], "--columns image=scan"),
    ],
)
def test_an_image_that_would_be_passed_over_stops_the_run(refusal, shown, model, rows, cause):
    rows = [PLAIN | row for row in rows]
    assert cause in refusal(rows, "data/rows.jsonl", model=model)
    assert shown(rows, "data/rows.jsonl", columns=("image=none",)) == [[]] * len(rows)


def test_what_only_looks_like_an_image_is_no_obstacle(shown):
    rows = [{"image_name": "python:3.11"}, {"attached": "gone.png"}, {"image": "a.png", "mask": None, "old": "b.jfif"}]
    assert shown([PLAIN | row for row in rows], "data/rows.jsonl") == [[], [], ["a.png"]]


def test_a_folder_with_a_text_file_for_each_image_is_not_read_as_text(refusal, shown, model):
    Path("data/a.txt").write_text("red blue")
    assert "without a.png" in refusal(name="data", model=model)
    assert shown(name="data", columns=("image=none",)) == [[]]


def test_an_empty_list_in_a_csv_file_is_no_image(shown):
    Path("data/rows.csv").write_text("images,question,answer\n['a.png'],blue,red\n[],green,red\n")
    assert shown(name="data/rows.csv") == [["a.png"], []]


def test_a_chat_without_a_users_turn_gets_one_for_its_image(prepare, model):
    system, answer = {"role": "system", "content": "blue"}, {"role": "assistant", "content": "red"}
    chats = [system, answer], [system, {"role": "user", "content": "<image>"}, answer]
    rows = prepare([{"messages": chat, "image": "a.png"} for chat in chats], "data/rows.jsonl", model=model).kept
    assert rows[0]["input_ids"] == rows[1]["input_ids"] and rows[0]["pictures"] == rows[1]["pictures"]


@pytest.mark.parametrize("task", ["sft", "grpo"])
def test_a_tables_column_of_images_is_known_by_its_type(refusal, model, task):
    rows = datasets.Dataset.from_list([PLAIN | {"screenshot": Path("data/a.png").read_bytes()}])
    (rows := rows.cast_column("screenshot", datasets.Image())).to_parquet("rows.parquet")
    for source in (rows, "rows.parquet"):
        assert "--columns image=screenshot" in refusal(data=source, model=model, task=task)


@pytest.mark.parametrize("columns", [(), ("image=file_name",)])
def test_every_file_of_a_listing_is_an_image(shown, columns):
    names = ["7", "a.png", "b.jfif"]
    Path("data/metadata.csv").write_text("file_name,question,answer\n" + "".join(f"{one},blue,red\n" for one in names))
    assert shown(name="data", columns=columns) == [[name] for name in names]


@pytest.mark.parametrize("write", ["to_json", "to_parquet"])
def test_only_a_listing_of_images_hides_the_other_files(shown, write):
    Path("data/rows.jsonl").write_text(json.dumps(PLAIN))
    for name, wanted in (("main.py", [[], []]), ("a.png", [["a.png"]])):
        rows = datasets.Dataset.from_list([PLAIN | {"file_name": name}])
        getattr(rows, write)("data/metadata." + ("jsonl" if write == "to_json" else "parquet"))
        assert shown(name="data") == wanted


def test_a_message_may_have_its_image_beside_its_text(shown):
    chat = [{"role": "user", "content": "blue", "image": "a.png"}, {"role": "assistant", "content": "red"}]
    assert shown([{"messages": chat}], "data/rows.jsonl") == [["a.png"]]


def test_a_captions_mark_is_not_trained(prepare, model):
    rows = [{"image": "a.png", "text": text} for text in ("red", "<image>\nred", "<image> red")]
    first, *others = (
        row.sequences[0].ids.tolist() for row in fetch(prepare(rows, "data/rows.jsonl", model=model).kept, range(3))
    )
    assert others == [first] * 2


def test_a_photo_with_an_odd_exif_tag_is_turned(prepare, model):
    turned, resolution_as_text = (0x112, 3, 1, b"\6"), (0x11A, 2, 3, b"72")
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in (turned, resolution_as_text))
    Image.new("RGB", (40, 24)).save("a.jpg", exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4))
    (row,) = fetch(prepare([PLAIN | {"image": "a.jpg"}], model=model).kept, [0])
    assert row.sequences[0].media[0].content.open().size == (24, 40)


def test_max_pixels_is_handed_down_through_two_runs(prepare, model):
    rows = tiny_vision.save_rows("rows.jsonl", count=2)
    flags = dict(model=model, data=rows, precision="fp32", method="lora", batch_size=2, max_steps=1, eval_fraction=0)
    first = tiny.run(sft, **flags, output_dir="first", max_pixels=400)
    tiny.run(sft, **flags, output_dir="second", adapter="first")
    assert prepare(model=model, adapter="second").summary["images"] == first.record["data"]["images"]


def test_raw_text_stays_raw_beside_the_id_of_its_source(prepare, model):
    more = [{"video_id": "x1"}, {"image_url": "https://images.invalid/a.png"}, {"audio_path": "talks/1"}]
    for flags in ({}, {"model": model}):
        prepared = prepare([{"text": "red blue"} | one for one in more], **flags)
        assert prepared.summary["sources"][0]["layouts"] == {"raw text (text)": 3}


def test_a_kept_row_of_a_table_can_be_read_again(prepare, model):
    datasets.Dataset.from_list([PLAIN | {"logo": "a.png"}]).to_parquet("data/rows.parquet")
    prepared = prepare(name="data/rows.parquet", model=model)
    assert [one.columns["logo"] for one in prepared.questions(prepared.kept)] == ["a.png"]


def test_a_named_caption_may_have_its_image_in_a_column_of_addresses(shown):
    rows = [{"text": "red", "image_url": "a.png"}]
    assert shown(rows, "data/rows.jsonl", columns=("answer=text",)) == [["a.png"]]

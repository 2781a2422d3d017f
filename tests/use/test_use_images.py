"""A run on images is scored, asked and opened with its images, and answers as plain transformers does."""

import io
import json
import shutil
from pathlib import Path

import pytest
import tiny
import tiny_vision
import torch
from peft import PeftModel
from PIL import Image
from tiny_vision import draw

from fa2_recipes import chat, dpo, kto, sft
from fa2_recipes.errors import InputError
from fa2_recipes.evaluation import kept, open_run
from fa2_recipes.terminal import console

QUESTION = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "blue"}]}]
FLAGS = dict(precision="fp32", method="lora", batch_size=4, max_steps=2, learning_rate=3e-3, eval_fraction=0.5)
METRIC = """
def files(image_files, **columns):
    return [float(len(open(own[0], "rb").read())) for own in image_files]
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Holds a model, and a run on rows that differ only in their image. Their folder has been renamed since."""
    folder = tmp_path_factory.mktemp("images")
    (folder / "data").mkdir()
    for at in range(8):
        draw(seed=at).save(folder / "data" / f"{at}.png")
    rows = [{"question": "blue", "answer": "red", "image": f"{at}.png"} for at in range(8)]
    (folder / "data/rows.json").write_text(json.dumps(rows))
    model = tiny_vision.save_model(folder / "model")
    flags = dict(model=model, data=folder / "data/rows.json", output_dir=folder / "run", max_new_tokens=6)
    tiny.run(sft, metric="exact_match", **FLAGS | flags)
    (folder / "data").rename(folder / "moved")
    return folder


@pytest.fixture(scope="module")
def stock(home):
    """Plain transformers' answer to `QUESTION` about an image, and its log-probability of "red"."""
    model = PeftModel.from_pretrained(tiny_vision.load(home / "model"), home / "run").eval()
    processor = tiny_vision.processor(home / "model")

    @torch.no_grad()
    def answer(image):
        inputs = tiny_vision.stock_inputs(processor, QUESTION, [image], add_generation_prompt=True)
        start = inputs["input_ids"].shape[1]
        text = processor.decode(model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, start:])
        text = text.removesuffix(processor.tokenizer.eos_token)
        whole = tiny_vision.stock_inputs(processor, [*QUESTION, {"role": "assistant", "content": "red"}], [image])
        # The template's last token is the newline after the end of the turn.
        log_probs = model(**whole).logits[0, start - 1 : -2].log_softmax(-1)
        return text, log_probs.gather(1, whole["input_ids"][0, start:-1, None]).sum().item()

    return answer


def test_open_run_takes_images_in_every_form(home, stock):
    tuned, path = open_run(home / "run"), home / "moved/1.png"
    texts, scores = zip(*(stock(draw(seed=at)) for at in range(3)), strict=True)
    assert len(set(scores)) == 3
    images = [draw(), path, [(home / "moved/2.png").read_bytes()]]
    assert tuned.generate(["blue"] * 3, images=images, max_new_tokens=6) == list(texts)
    assert tuned.score(["blue"] * 3, ["red"] * 3, images=images) == pytest.approx(scores, abs=1e-4)
    in_part = [{"role": "user", "content": [{"type": "image", "image": path}, "blue"]}]
    assert (
        tuned.score(in_part, "red") == tuned.score(QUESTION, "red", images=path) == pytest.approx(scores[1], abs=1e-4)
    )
    with pytest.raises(InputError, match="1 image part and 0 images"):
        tuned.generate(QUESTION)
    with pytest.raises(InputError, match="no list of as many"):
        tuned.generate(["blue", "red"], images=[path])


def test_eval_and_metric_answer_each_image_after_the_data_has_gone(home, stock, evaluated, tmp_path):
    (tmp_path / "metric.py").write_text(METRIC)
    result = evaluated(home / "run", metric=f"{tmp_path}/metric.py:files", max_new_tokens=6)
    names = [question.pictures[0].name for question in kept.read(home / "run")[1]]
    texts = [stock(draw(seed=int(name[0])))[0] for name in names]
    assert [row["tuned"]["text"] for row in result["answers"]] == list(texts) and len(set(texts)) > 1
    assert [row["tuned"]["scores"]["files"] for row in result["answers"]] == [
        (home / "moved" / name).stat().st_size for name in names
    ]
    in_training = json.loads((home / "run/held_out_answers.jsonl").read_text().splitlines()[-1])
    assert [row["text"] for row in in_training["answers"]] == list(texts)


def test_eval_tells_training_images_from_others(home, evaluated, tmp_path):
    shutil.copy(home / "moved/rows.json", tmp_path)
    result = evaluated(home / "run", data=tmp_path / "rows.json", image_root=home / "moved")
    assert result["data"]["rows"] == result["training_rows"]["rows"] == 4
    assert result["models"]["tuned"]["loss"] == pytest.approx(
        evaluated(home / "run")["models"]["tuned"]["loss"], abs=1e-5
    )


def test_chat_takes_images(home, stock, command, monkeypatch):
    first, second = (stock(draw(seed=at))[0] for at in (0, 1))
    flags = dict(run=home / "run", max_new_tokens=6)
    assert command(chat, prompt="blue", image=home / "moved/0.png", **flags).out == console.plain(first) + "\n"
    monkeypatch.setattr("sys.stdin", io.StringIO(f"/image {home}/moved/1.png\nblue\nred\n"))
    assert command(chat, **flags).out.startswith(console.plain(second) + "\n")
    with pytest.raises(InputError, match=r"The image 'gone\.png' is not a file"):
        command(chat, prompt="blue", image="gone.png", **flags)


@pytest.mark.parametrize("typed", ["'my photo.png'", r"my\ photo.png", "my photo.png"])
def test_chat_takes_a_path_that_was_dropped_on_the_terminal(home, stock, command, monkeypatch, tmp_path, typed):
    monkeypatch.chdir(tmp_path)
    draw(seed=1).save("my photo.png")
    monkeypatch.setattr("sys.stdin", io.StringIO(f"/image {typed}\nblue\n"))
    assert command(chat, run=home / "run", max_new_tokens=6).out == console.plain(stock(draw(seed=1))[0]) + "\n"


def test_images_that_are_too_large_to_copy_are_read_again(home, evaluated, tmp_path, monkeypatch):
    monkeypatch.setattr(kept, "MOST_IMAGE_BYTES", 0)
    rows = tiny_vision.save_rows(tmp_path / "rows.jsonl", count=4)
    run = tiny.run(sft, **FLAGS | dict(model=home / "model", data=rows, output_dir=tmp_path / "run", max_steps=1))
    assert (run.folder / kept.IMAGES).stat().st_size < 500
    loss = evaluated(run.folder)["models"]["tuned"]["loss"]["value"]
    assert loss == pytest.approx(run.record["results"]["eval_after"]["eval_loss"], abs=1e-4)


def test_a_changed_image_stops_a_run_from_going_on(home, tmp_path):
    rows = tiny_vision.save_rows(tmp_path / "rows.jsonl", count=4)
    flags = FLAGS | dict(model=home / "model", data=rows, output_dir=tmp_path / "run", eval_fraction=0, max_steps=1)
    tiny.run(sft, **flags)
    path = Path(tmp_path, "rows-0-0.png")
    Image.open(path).rotate(180).save(path)
    with pytest.raises(InputError, match="rows or tokens differ"):
        tiny.run(sft, **flags | dict(max_steps=2))


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "loss"), [(dpo, "orpo"), (kto, "kto")])
def test_eval_gives_the_held_out_loss_of_training(home, evaluated, tmp_path, recipe, loss):
    rows = tiny_vision.save_rows(tmp_path / "rows.jsonl", recipe.__name__.rpartition(".")[2], 8)
    run = tiny.run(recipe, **FLAGS, model=home / "model", data=rows, output_dir=tmp_path / "run", loss_type=loss)
    figures = evaluated(run.folder)["models"]["tuned"]
    if loss == "orpo":
        assert figures["loss"]["value"] == pytest.approx(run.record["results"]["eval_after"]["eval_loss"], abs=1e-4)
    assert figures["margin"]["value"] == pytest.approx(
        run.record["results"]["eval_after"]["eval_rewards/margins"], abs=1e-4
    )

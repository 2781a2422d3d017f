"""Teaches SmolVLM-256M-Instruct to read the total from drawn receipts, and checks the merged model and the GGUF files.

    python -m benchmarks.receipts --llama_cpp llama.cpp --work runs/receipts --output receipts.json

It takes about 20 minutes on one CPU core. Steps whose result is in --work already are not run again.
docs/evidence.md describes it.
"""

import argparse
import io
import json
import random
import re
from collections.abc import Callable
from contextlib import chdir, redirect_stderr
from pathlib import Path

from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks import stored
from benchmarks.examples import run
from fa2_recipes.reporting import scores

QUESTION, TOKENS = "Total in cents?", 8
COMMANDS = {
    "sft": "sft --model HuggingFaceTB/SmolVLM-256M-Instruct --method lora --data train.csv --eval_data test.csv "
    "--max_pixels 262144 --batch_size 4 --learning_rate 5e-4 --num_train_epochs 2 --eval_steps 100 "
    f"--metric exact_match --max_new_tokens {TOKENS} --output_dir run",
    "shuffled": f"eval --run run --data shuffled.csv --metric exact_match --max_new_tokens {TOKENS} --json",
    "merge": "merge --run run --output_dir merged",
    "export": "export --run run --format gguf --llama_cpp llama.cpp --output_dir gguf",
}
_SHOPS = ("Corner Shop", "Green Grocer", "Harbour Deli", "Mill Bakery", "Station Kiosk")
_ITEMS = ("Apples", "Bread", "Cheese", "Coffee", "Eggs", "Honey", "Milk", "Olives", "Rice", "Soap", "Tea")


def draw_receipt(path: Path, rng: random.Random) -> int:
    """Saves a receipt on which the total is one of six or seven amounts, and returns that total in cents."""
    prices = {item: rng.randint(50, 2400) for item in rng.sample(_ITEMS, rng.randint(3, 4))}
    total = sum(prices.values())
    paid = (total // 1000 + 1) * 1000
    image = Image.new("RGB", (384, 384), tuple(rng.randint(228, 255) for _ in range(3)))
    pen, left, top = ImageDraw.Draw(image), rng.randint(20, 60), rng.randint(10, 40)
    pen.text((192, top), rng.choice(_SHOPS), "black", font_size=30, anchor="ma")
    for line, (name, cents) in enumerate((prices | {"TOTAL": total, "Cash": paid, "Change": paid - total}).items()):
        height = top + 56 + 38 * line
        pen.text((left, height), name, "black", font_size=26)
        pen.text((384 - left, height), f"{cents / 100:.2f}", "black", font_size=26, anchor="ra")
    image.save(path)
    return total


def write_rows() -> list[tuple[str, int]]:
    """Writes the three CSV files and their images. Returns the held-out images, each with its total."""
    rng = random.Random(0)
    Path("images").mkdir(exist_ok=True)
    rows = [(name := f"images/{number}.png", draw_receipt(Path(name), rng)) for number in range(96)]
    train, test = rows[:64], rows[64:]
    # Each row gets the image of the one before it.
    shuffled = [(test[at - 1][0], total) for at, (_, total) in enumerate(test)]
    for name, some in {"train": train, "test": test, "shuffled": shuffled}.items():
        lines = ["image,question,answer", *(f"{image},{QUESTION},{total}" for image, total in some)]
        Path(f"{name}.csv").write_text("\n".join(lines) + "\n")
    return test


def trained() -> dict:
    run(COMMANDS["sft"])
    return json.loads(Path("run", scores.SCORES).read_text())


def merged_answers(images: list[str]) -> list[str]:
    """From plain transformers, with the merged folder's own processor."""
    run(COMMANDS["merge"])
    processor = AutoProcessor.from_pretrained("merged")
    model, answers = AutoModelForImageTextToText.from_pretrained("merged", dtype="float32"), []
    for image in images:
        chat = [{"role": "user", "content": [{"type": "image", "path": image}, {"type": "text", "text": QUESTION}]}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(chat, **options)
        ids = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0, inputs["input_ids"].size(1) :]
        answers.append(processor.decode(ids, skip_special_tokens=True).strip())
    return answers


def exported() -> list[str]:
    """What `export` says of llama.cpp's answers."""
    with redirect_stderr(io.StringIO()) as printed:
        run(COMMANDS["export"])
    return re.findall(r"^agreement +(.*)", printed.getvalue(), re.MULTILINE)


def once(name: str, step: Callable[[], object]) -> dict:
    if not (path := Path(f"{name}.json")).exists():
        path.write_text(json.dumps(step()))
    return json.loads(path.read_text())


def measure() -> dict:
    images, totals = map(list, zip(*write_rows(), strict=True))
    held_out = once("trained", trained)
    answers = {name: [row[name]["reply"].strip() for row in held_out["answers"]] for name in ("base", "tuned")}
    shuffled = once("shuffled", lambda: json.loads(run(COMMANDS["shuffled"])))
    answers["merged"] = once("merged", lambda: merged_answers(images))
    return {
        "commands": list(COMMANDS.values()),
        "held_out": {key: held_out[key] for key in ("models", "differences")},
        "shuffled": {"models": shuffled["models"]},
        "answers": {"reference": list(map(str, totals))} | answers,
        "gguf": once("gguf", exported),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama_cpp", type=Path, required=True, help="a checkout; llama-server must be found too")
    parser.add_argument("--work", type=Path, required=True, help="a folder for the images, the run and the models")
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()
    output, link = options.output.resolve(), options.work / "llama.cpp"
    options.work.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(options.llama_cpp.resolve())
    with chdir(options.work):
        stored.write(output, measure())

"""llama.cpp reads images through the exported projector file. FA2_SERVING_TOOLS names the folder of its programs."""

import copy
import os
import re
import shlex
from pathlib import Path

import pytest
import tiny
import tiny_vision
from PIL import Image
from transformers import AutoTokenizer

from fa2_recipes import export, sft
from fa2_recipes.errors import GuardError
from fa2_recipes.export import projector
from fa2_recipes.export.llama_cpp import LlamaCpp

TOOLS = Path(os.environ.get("FA2_SERVING_TOOLS", ""))
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not TOOLS.name, reason="needs FA2_SERVING_TOOLS=$(.ci/serving-tools)"),
]
COLOURS = ("red", "blue", "green")
CHAT = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "the cat"}]}]


@pytest.fixture
def base_of(tmp_path, monkeypatch):
    """A tiny model with SmolLM2's vocabulary, which the converter knows."""
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{TOOLS / 'programs/bin'}")
    monkeypatch.setattr(tiny, "tokenizer", lambda: AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))

    def save(family):
        layout = copy.deepcopy(tiny_vision.LAYOUTS[family])
        # The converter knows a vocabulary by the ids that it gives a text, and BOS would change them.
        layout.adds_bos = False
        if family == "qwen3_vl":
            layout.config["vision_config"] |= dict(patch_size=16)
        if family == "qwen2_5_vl":
            # llama.cpp has the published size of a patch and of a window built in.
            layout.config["vision_config"] |= dict(
                patch_size=14, window_size=112, depth=4, fullatt_block_indexes=[1, 3]
            )
            layout.image_processor |= dict(patch_size=14, min_pixels=3136, max_pixels=10**6)
        if family == "mistral3":
            # The converter numbers the projector's layers only as far as the tower's go.
            layout.config["vision_config"] |= dict(num_hidden_layers=3)
        # The published templates also take a plain string, as llama.cpp gives them.
        layout.template = layout.template.replace(
            "{% for part in m.content %}{{ '<image>'", "{{ m.content if m.content is string }}"
            "{% for part in m.content if m.content is not string %}{{ '<image>'",
        )  # fmt: skip
        monkeypatch.setitem(tiny_vision.LAYOUTS, family, layout)
        return tiny_vision.save_model(tmp_path / "base", family, vocab_size=49216)

    return save


@pytest.fixture
def colours(tmp_path):
    """A CSV file whose answer is the colour of the row's image."""
    lines = ["image,question,answer"]
    for number, colour in enumerate(6 * COLOURS):
        image = Image.new("RGB", (224, 224), colour)
        image.putpixel((number, 0), 0)
        image.save(tmp_path / f"{number}.png")
        lines.append(f"{number}.png,the cat,{colour}")
    (tmp_path / "rows.csv").write_text("\n".join(lines) + "\n")
    return tmp_path / "rows.csv"


@pytest.fixture
def exported(train, command, tmp_path):
    def run(base, **flags):
        folder = train(sft, model=base, **dict(method="lora", max_steps=1) | flags).folder
        options = dict(format="gguf", quantize="f32", llama_cpp=TOOLS / "llama.cpp", output_dir=tmp_path / "out")
        printed = command(export, run=folder, **options).err
        return printed, {path.name for path in (tmp_path / "out").iterdir()}

    return run


@pytest.mark.parametrize(("family", "pixels"), [("smolvlm", 256), ("qwen2_5_vl", 112**2)])
def test_the_printed_command_reads_images_as_training_did(base_of, colours, exported, tmp_path, family, pixels):
    flags = dict(data=colours, max_pixels=pixels, method="full", max_steps=16, learning_rate=3e-3, eval_fraction=0.3)
    printed, files = exported(base_of(family), **flags)
    assert re.search(r"answer to (\d+) of \1 held-out prompts with images", printed), printed
    assert files == {"model-f32.gguf", "mmproj-f32.gguf", "README.md"}
    _, _, _, model, *more = shlex.split(printed[printed.index("llama-server --jinja") :].splitlines()[0])
    assert "--mmproj mmproj-f32.gguf" in (tmp_path / "out/README.md").read_text()
    with LlamaCpp(str(TOOLS / "llama.cpp")).serving(Path(model), more) as server:
        said = [server.greedy_with_images(CHAT, [(tmp_path / f"{at}.png").read_bytes()], 1)[0] for at in range(3)]
    assert tuple(text.strip() for text in AutoTokenizer.from_pretrained(tmp_path / "run").batch_decode(said)) == COLOURS


def test_a_file_that_would_size_images_otherwise_is_not_saved(base_of, colours, exported, tmp_path, monkeypatch):
    monkeypatch.setattr(projector, "size_flags", lambda _: [])
    with pytest.raises(GuardError, match="sizes images otherwise than training did"):
        exported(base_of("qwen2_5_vl"), data=colours, max_pixels=112**2)
    assert not (tmp_path / "out").exists()


def test_a_run_with_images_is_refused_if_llama_cpp_lacks_its_tower(base_of, colours, exported, tmp_path):
    with pytest.raises(GuardError, match="converter of vision towers"):
        exported(base_of("llava"), data=colours)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("family", ["qwen3_vl", "mistral3"])
def test_a_run_on_text_gets_the_projector_too(base_of, exported, family):
    assert exported(base_of(family))[1] == {"model-f32.gguf", "mmproj-f32.gguf", "Modelfile", "README.md"}

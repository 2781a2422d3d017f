"""What the checks of an exported model need for images: one drawn image, and a comparison of two processors."""

from pathlib import Path
from typing import Any

import torch

from fa2_recipes.batching.sequences import TokenSequence
from fa2_recipes.config.data import DataConfig
from fa2_recipes.data.images.processing import load_processor
from fa2_recipes.errors import GuardError
from fa2_recipes.terminal import console
from fa2_recipes.trained.saved import SavedModel

QUESTION, ANSWER = "What does this label say?", "It says that order 4718 has been shipped, beside a red square."


def drawn() -> Any:
    """A Pillow image of a label. It is wide, so that a processor which cuts tiles makes few of them."""
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (448, 112), "white")
    pen = ImageDraw.Draw(image)
    pen.rectangle((16, 24, 80, 88), fill="red")
    pen.text((104, 40), "Order 4718 shipped", fill="black", font_size=32)
    return image


def chat() -> list[dict[str, Any]]:
    """A question about the drawn image."""
    return [{"role": "user", "content": [{"type": "image", "image": drawn()}, {"type": "text", "text": QUESTION}]}]


def processor_in(folder: Path, run: SavedModel) -> Any:
    """The processor that transformers loads from `folder`."""
    return load_processor(DataConfig(model=str(folder), trust_remote_code=run.trust_remote_code))


def check_processor(folder: Path, run: SavedModel, prompt: TokenSequence) -> None:
    """Raises unless the processor in `folder` makes of `chat()` the tokens and pixels of the run's `prompt`."""
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    made, (image,) = processor_in(folder, run).apply_chat_template(chat(), **options), prompt.media
    same = {"tokens": made["input_ids"][0].tolist() == prompt.ids.tolist()}
    same |= {name: torch.equal(made[name], values) for name, values in image.content.inputs().items()}
    if other := [name for name, is_same in same.items() if not is_same]:
        cause = f"The merged model's processor gives a chat with an image other {other[0]} than training did"
        raise GuardError(f"{cause}, so nothing was saved.", "Use the run without merging, and report this as a bug.")
    console.say("processor", "it gives a chat with an image the tokens and pixels that training did")

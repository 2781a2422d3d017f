"""Rows with images for the tiny vision models, made by their own processors, and what stock transformers gives."""

import copy
import functools
from dataclasses import dataclass, field

import numpy as np
import tiny_vision
import torch
from peft import get_peft_model
from transformers import AutoConfig

from fa2_recipes import models, precision
from fa2_recipes.batching.sequences import Media, Row, TokenSequence
from fa2_recipes.config import TrainConfig

OF_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
config_of = functools.cache(AutoConfig.from_pretrained)
processor_of = functools.cache(tiny_vision.processor)


@dataclass
class Drawn:
    """An image's `Content`. It counts how often it is read."""

    tensors: dict
    reads: int = 0

    @property
    def grid(self):
        return tuple(self.tensors["image_grid_thw"][0].tolist()) if "image_grid_thw" in self.tensors else None

    def inputs(self):
        self.reads += 1
        return self.tensors


@dataclass
class Example:
    """One chat as our sequence, and as the stock model's inputs."""

    sequence: TokenSequence
    stock: dict = field(repr=False)


def _inputs(folder, images, text):
    turn = [{"role": "user", "content": [*({"type": "image"} for _ in images), *tiny_vision.as_parts(text)]}]
    pictures = [tiny_vision.draw(*image) for image in images]
    return dict(tiny_vision.stock_inputs(processor_of(folder), turn, pictures, add_generation_prompt=True))


def example(folder, images=(), text="red blue", answer=(20, 21, 22, 23)):
    """`images` are the width, height and seed of each."""
    stock, token = _inputs(folder, images, text), config_of(folder).image_token_id
    prompt = stock["input_ids"][0].numpy()
    places, media = np.flatnonzero(prompt == token), []
    for image in images:
        alone = _inputs(folder, [image], text)
        own, places = np.split(places, [int((alone["input_ids"] == token).sum())])
        tensors = {name: values for name, values in alone.items() if name not in OF_TEXT}
        media.append(Media(int(own[0]), int(own[-1] + 1 - own[0]), str(image), Drawn(tensors)))
    sequence = TokenSequence.of(prompt, answer)
    for name in stock.keys() & OF_TEXT:
        more = answer if name == "input_ids" else [int(name == "attention_mask")] * len(answer)
        stock[name] = torch.cat([stock[name], torch.tensor([more], dtype=stock[name].dtype)], dim=1)
    return Example(TokenSequence(sequence.ids, sequence.mask, media=tuple(media)), stock)


def mixed(folder):
    """The same text with two images of one size; several images of unequal sizes; no image; a second answer."""
    return [
        example(folder, [(40, 24, 0)]),
        example(folder, [(40, 24, 1)]),
        example(folder, [(16, 48, 2), (33, 20, 3)], "green", (30, 31)),
        example(folder, [], "blue red green", (24, 25, 26)),
        example(folder, [(40, 24, 0)], answer=(27, 28)),
    ]


def rows_of(examples):
    return [Row([one.sequence]) for one in examples]


def load(folder, dtype=torch.float32, **flags):
    """Our model, with an adapter that has moved."""
    config = TrainConfig(**{"model": folder, "data": ("unused",), "method": "lora", "lora_r": 4} | flags)
    model = models.load(config, dtype)
    precision.set_compute_dtype(model, dtype)
    precision.cast_frozen(model, dtype)
    torch.manual_seed(1)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.02)
    return model


def stock_twin(folder, model):
    """The whole checkpoint as plain transformers and PEFT load it, with the adapter of `model`."""
    twin = tiny_vision.load(folder, dtype=torch.float32)
    if hasattr(model, "peft_config"):
        twin = get_peft_model(twin, copy.deepcopy(model.peft_config["default"]))
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        assert trained.keys() == {name for name, weight in twin.named_parameters() if weight.requires_grad}
        twin.load_state_dict(trained, strict=False)
    return twin.eval()


def stock_log_probs(twin, one):
    scored = torch.from_numpy(one.sequence.scored)
    log_probs = twin(**one.stock, use_cache=False).logits[0, scored].float().log_softmax(1)
    return log_probs.gather(1, one.stock["input_ids"][0, scored + 1, None])[:, 0]


def gradients(model, log_probs):
    model.zero_grad()
    torch.cat(log_probs).mean().backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}

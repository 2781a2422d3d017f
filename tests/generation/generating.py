"""Loads tiny models for the engine's tests, and asks transformers' `generate` what they should write."""

from contextlib import nullcontext

import numpy as np
import tiny
import torch
from transformers import GenerationConfig

from fa2_recipes import cli, models, precision, sft
from fa2_recipes.execution.forward import Forward
from fa2_recipes.execution.route import ForwardSettings
from fa2_recipes.generation.engine import Engine
from fa2_recipes.system import hardware


def engine_of(folder, dtype=torch.float32, settings=None, **flags):
    """Its adapter is not zero."""
    model = models.load(cli.parse(sft.Config, tiny.argv(model=folder, **flags)), dtype)
    precision.set_compute_dtype(model, dtype)
    precision.cast_frozen(model, dtype)
    tiny.wake(model)
    for name, weight in model.named_parameters():
        if "modules_to_save" in name:
            weight.data += 0.02 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(2)).to(
                weight.device
            )
    return Engine(Forward(model.eval(), dtype, ForwardSettings(**settings or {})))


def prompts(seed=0):
    """Of one token, past the windows, equal to the one before, and with a common beginning."""
    rng = np.random.default_rng(seed)
    first, second, third = (rng.integers(3, tiny.VOCABULARY, size).tolist() for size in (21, 9, 3))
    return [first, first, first[:12] + second, second, [5], third]


@torch.no_grad()
def stock_answer(engine, prompt, limit, stops=(), adapted=True, **settings):
    model, ids = engine.forward.model, torch.tensor([prompt], device=hardware.device())
    model.generation_config = GenerationConfig()
    config = GenerationConfig(max_new_tokens=limit, eos_token_id=list(stops) or None, pad_token_id=0, **settings)
    with nullcontext() if adapted else model.disable_adapter(), engine.forward.delta.stock_in_pytorch():
        written = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), generation_config=config)
    return written[0, len(prompt) :].tolist()

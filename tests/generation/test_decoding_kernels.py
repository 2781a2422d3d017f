"""The engine's kernels against their references, in the interpreter or on a GPU, and the sampler's distribution."""

import numpy as np
import pytest
import tiny
import torch
from bitsandbytes.functional import quantize_4bit
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from fa2_recipes.generation import sampler
from fa2_recipes.generation.requests import Request, Sampling
from fa2_recipes.system import hardware

pytest.importorskip("triton")

from fa2_recipes.ops import decoding_input, delta_recurrence, draw, paged_attention, stored_product
from fa2_recipes.ops.movable import Movable
from fa2_recipes.ops.rms_norm import Norm

DEVICE = hardware.device()
# The interpreter has no bf16.
HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
pytestmark = [pytest.mark.gpu] if DEVICE.type == "cuda" else []


def normal(*shape, dtype=HALF, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(DEVICE, dtype)


def movable(tensor):
    return Movable(tensor, torch.tensor([tensor.data_ptr()], device=DEVICE))


def ints(*values):
    return torch.tensor(values, device=DEVICE)


@pytest.mark.parametrize(
    ("heads", "key_heads", "size", "window", "softcap", "has_sinks", "dtype"),
    [
        (4, 2, 64, None, None, False, HALF),
        (3, 1, 96, 70, 2.0, False, torch.float32),
        (2, 1, 64, 7, None, True, HALF),
        pytest.param(16, 1, 512, None, None, False, HALF, marks=pytest.mark.gpu),
        pytest.param(16, 2, 128, 100, None, False, HALF, marks=pytest.mark.gpu),
    ],
)
def test_paged_attention(heads, key_heads, size, window, softcap, has_sinks, dtype):
    """Three requests share 80 tokens, of which one has ended. One has no past, and one is alone."""
    free, positions, shared = iter(np.random.default_rng(0).permutation(400)), (150, 0, 80, 90, 33), (80, 0, 80, 80, 0)
    common = [next(free) for _ in range(80)]
    slots = [common[:n] + [next(free) for _ in range(at + 1 - n)] for at, n in zip(positions, shared, strict=True)]
    table = movable(torch.tensor(np.concatenate(slots), dtype=torch.int32, device=DEVICE))
    starts, active = ints(*np.cumsum([0, *map(len, slots[:-1])])), ints(1, 1, 1, 0, 1)
    pages = paged_attention.Pages(
        table, starts, ints(*positions), active, ints(*shared), ints([0, 2, 3, *[-1] * 5], [-1] * 8)
    )
    query, key_value = normal(5, heads + 2 * key_heads, size, dtype=dtype).split([heads, 2 * key_heads], dim=1)
    caches = [movable(normal(400, 2 * key_heads, size, dtype=dtype)) for _ in range(2)]
    numbers = size**-0.5, window, softcap, normal(heads) + 2 if has_sinks else None

    found = paged_attention.kernel(query, key_value, caches[0], pages, *numbers)
    wanted = paged_attention.reference(query, key_value, caches[1], pages, *numbers)

    assert tiny.distance(found[active > 0], wanted[active > 0]) < (1e-5 if dtype == torch.float32 else 6e-3)
    assert found.isfinite().all() and torch.equal(caches[0].tensor, caches[1].tensor)


@pytest.mark.parametrize("lengths", [(1, 1, 1), (19, 3, 2)])
def test_delta_recurrence(lengths):
    key_heads, heads, key_size, value_size = (2, 4, 128, 128) if DEVICE.type == "cuda" else (1, 2, 24, 40)
    channels = 2 * key_heads * key_size + heads * value_size
    qkv, b, a = normal(sum(lengths), channels + 2 * heads).split([channels, heads, heads], dim=1)
    others = b, a, normal(channels, 1, 4) / 2, normal(heads) - 3, normal(heads, seed=1)
    offsets, seats, results = ints(*np.cumsum([0, *lengths])), ints(2, -1, 0), []
    for function in (delta_recurrence.kernel, delta_recurrence.reference):
        tails, states = normal(3, 3, channels), normal(3, heads, value_size, key_size, dtype=torch.float32)
        results.append((function(qkv, others, offsets, seats, movable(tails), movable(states)), tails, states))

    for found, wanted in zip(*results, strict=True):
        assert tiny.distance(found, wanted) < 4e-3
    assert torch.equal(results[0][2][1], normal(3, heads, value_size, key_size, dtype=torch.float32)[1])


@pytest.mark.parametrize(("form", "rows"), [("nested", 70), ("plain", 3), ("dense", 20)])
def test_stored_product(form, rows):
    weights, inputs = [normal(width, 192) / 14 for width in (72, 40)], 192
    stored = [
        (one, None) if form == "dense" else quantize_4bit(one, compress_statistics=form == "nested", quant_type="nf4")
        for one in weights
    ]
    x, low = normal(rows, inputs + 64).split([inputs, 64], dim=1)
    terms = (low, normal(112, 64) / 8, normal(112), normal(rows, 112))
    terms = (None, terms[1], None, None) if form == "plain" else terms
    found, wanted = x.new_empty(2, rows, 112)
    stored_product.kernel(x, stored, *terms, found)
    stored_product.reference(x, stored, *terms, wanted)

    assert stored_product.suits(stored, inputs) and tiny.distance(found, wanted) < 5e-4


@pytest.mark.parametrize(("kind", "rows", "rank"), [("norm", 9, 12), ("gelu", 2, 3), ("copy", 1, 64)])
def test_decoding_input(kind, rows, rank):
    width, factors = 2100, torch.arange(1, rows + 1, device=DEVICE)[:, None] % 2 if kind == "norm" else None
    source = normal(rows, 2 * width)[:, : width * (2 if kind == "gelu" else 1)]
    norm, a = Norm(normal(width), 1e-6, 1.0) if kind == "norm" else None, normal(rank, width) / 40
    found, wanted = normal(2, rows, width + 64)
    for function, out in ((decoding_input.kernel, found), (decoding_input.reference, wanted)):
        function(source, norm, kind == "gelu", a, 2.0, factors, *out.split([width, 64], dim=1))

    assert max(map(tiny.distance, *(one.split([width, 64], dim=1) for one in (found, wanted)))) < 1e-3


@pytest.mark.parametrize("temperature", [0.0, 0.7])
def test_the_draw_kernel_picks_the_token_of_its_reference(temperature):
    logits, uniform = 3 * normal(7, 5000), torch.tensor([0.0, 0.2, 0.4, 0.6, 0.8, 0.95, 0.5], device=DEVICE)
    logits[:3, :2100], logits[6, 4000] = -torch.inf, torch.nan
    (ids, log_probs), (wanted_ids, wanted) = (one(logits, uniform, temperature) for one in (draw.kernel, sampler.draw))

    assert ids[:6].tolist() == wanted_ids[:6].tolist() and tiny.distance(log_probs[:6], wanted[:6]) < 1e-5
    assert log_probs[6].isnan() and 0 <= ids[6] < 5000


@pytest.mark.parametrize(
    ("settings", "stock"),
    [
        ({}, lambda ids, scores: scores),
        ({"top_k": 5}, TopKLogitsWarper(5)),
        ({"top_p": 0.7}, TopPLogitsWarper(0.7)),
        ({"min_p": 0.2}, MinPLogitsWarper(0.2)),
        ({"repetition_penalty": 2.0}, RepetitionPenaltyLogitsProcessor(2.0)),
    ],
)
def test_tokens_follow_the_filtered_distribution(settings, stock):
    """Pearson's test on the first 40 random numbers of 500 seeds. Chance passes 60 less than once in 100,000."""
    logits, history, count = normal(1, 20, dtype=torch.float32), ints([0, 3, 4, 9, 11]), 20_000
    uniform = torch.from_numpy(np.concatenate([Request([], 1, (42, 1, at)).uniform(40) for at in range(500)]))
    seen = (
        torch.zeros_like(logits, dtype=torch.bool).scatter(1, history, True)
        if "repetition_penalty" in settings
        else None
    )
    drawing = draw.kernel if DEVICE.type == "cuda" else sampler.draw
    sampling = Sampling(temperature=0.8, **settings)
    ids, log_probs = sampler.sample(logits.repeat(count, 1), uniform.to(DEVICE), seen, sampling, drawing)

    found, expected = ids.bincount(minlength=20), count * stock(history, logits / 0.8).softmax(1)[0]
    assert found[expected == 0].sum() == 0 and ((found - expected) ** 2 / expected)[expected > 0].sum() < 60
    assert torch.allclose(log_probs, (logits[0] / 0.8).log_softmax(0)[ids], atol=1e-5)

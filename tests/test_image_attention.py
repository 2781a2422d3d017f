"""The tokens of an image see each other in both directions, in every back end and in our kernels."""

import numpy as np
import pytest
import torch
from tiny import distance

from fa2_recipes.attention.backends import Options, attend
from fa2_recipes.attention.layout import Layout
from fa2_recipes.fused import attending
from fa2_recipes.fused.attending import TRITON, Kernels
from fa2_recipes.system import hardware

BOTH = ("full_attention", "sliding_attention")
# A row with an image across blocks of keys and a short one; a row that borrows the first and has one of its own, up to
# its end; a row that begins with an image; and text.
KEYS = [np.r_[:100], np.r_[:80, 100:121], np.r_[121:140], np.r_[140:143]]
LENGTHS = [100, 21, 19, 3]
RUNS = [np.r_[3:75], np.r_[90:93], np.r_[109:121], np.r_[121:133]]


def on_a_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def layout_of(layer_types):
    layout = Layout(LENGTHS, KEYS, hardware.device())
    layout.see_both_ways(np.concatenate(RUNS), layer_types)
    return layout


def states(dtype, size):
    """Queries, keys, values, and the gradient of the output."""
    torch.manual_seed(0)
    return [torch.randn(143, heads, size, device=hardware.device()).to(dtype) for heads in (2, 1, 1, 2)]


def by_a_dense_mask(query, key, value, d_out, window, runs=RUNS):
    """The output and the three gradients, under transformers' rule: (causal or in one image) and within the window."""
    image = np.full(143, -1)
    for number, run in enumerate(runs):
        image[run] = number
    visible = torch.zeros(143, 143, dtype=torch.bool)
    for sequence, length in zip(KEYS, LENGTHS, strict=True):
        places = np.arange(len(sequence))
        for at in places[-length:]:
            together = (image[sequence] == image[sequence[at]]) & (image[sequence] >= 0)
            visible[sequence[at], sequence[((places <= at) | together) & (places > at - (window or 999))]] = True
    inputs = [one.detach().double().requires_grad_() for one in (query, key, value)]
    q, k, v = (one.transpose(0, 1) for one in inputs)
    out = ((q @ k.mT * 0.1).masked_fill(~visible.to(q.device), -torch.inf).softmax(-1) @ v).transpose(0, 1)
    return out, *torch.autograd.grad(out, inputs, d_out.double())


def assert_alike(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        assert distance(ours, theirs) < (1e-5 if ours.dtype == torch.float32 else 1e-2)


def both_passes(kernels, query, key, value, d_out, layout, options):
    key_value = torch.cat([key, value], dim=1)
    out, backward = kernels.with_backward(query, key_value, layout, options)
    d_query, d_key_value = torch.empty_like(query), torch.empty_like(key_value)
    backward(d_out, d_query, d_key_value)
    return out, d_query, *d_key_value.chunk(2, dim=1)


@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("sdpa", torch.float32), ("eager", torch.float32)]
    + [on_a_gpu(backend, torch.bfloat16) for backend in ("flash_attn", "torch_flash", "sdpa")],
)
def test_each_back_end_matches_a_dense_mask(backend, dtype, window):
    if backend == "flash_attn":
        pytest.importorskip("flash_attn")
    # Not every build of flash-attn has heads of 256.
    *inputs, d_out = states(dtype, 256 if dtype == torch.bfloat16 and backend != "flash_attn" else 64)
    out = attend(backend, *(one.requires_grad_() for one in inputs), layout_of(BOTH), Options(0.1, window))

    assert_alike((out, *torch.autograd.grad(out, inputs, d_out)), by_a_dense_mask(*inputs, d_out, window))


@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize("size", [64, on_a_gpu(256)])
def test_our_kernels_match_a_dense_mask(size, window):
    inputs = states(torch.bfloat16 if hardware.device().type == "cuda" else torch.float32, size)
    found = both_passes(Kernels(TRITON, own_backward=True), *inputs, layout_of(BOTH), Options(0.1, window))

    assert_alike(found, by_a_dense_mask(*inputs, window))


@pytest.mark.parametrize(("window", "runs"), [(None, []), (9, RUNS)])
def test_full_layers_stay_causal_where_only_the_sliding_ones_see_both_ways(window, runs):
    inputs = states(torch.float32, 64)
    found = both_passes(Kernels("sdpa"), *inputs, layout_of(["sliding_attention"]), Options(0.1, window))

    assert_alike(found, by_a_dense_mask(*inputs, window, runs))


@pytest.mark.gpu
def test_with_gemmas_heads_our_kernels_take_the_batches_with_images_and_no_others(monkeypatch):
    kernels, calls = attending.choose(True, "torch_flash", torch.bfloat16, 256, None, False), []
    inputs, ours = states(torch.bfloat16, 256), attending.attention_forward.kernel
    monkeypatch.setattr(attending.attention_forward, "kernel", lambda *args: calls.append(args) or ours(*args))

    for layer_types, runs, count in (((), [], 0), (BOTH, RUNS, 1)):
        found = both_passes(kernels, *inputs, layout_of(layer_types), Options(0.1, 9))
        assert_alike(found, by_a_dense_mask(*inputs, 9, runs))
        assert len(calls) == count

"""Attention with sinks on packed rows equals a dense softmax with one more column, in its output and its gradients."""

import numpy as np
import pytest
import torch
from tiny import attend_with_logsumexp, distance

from fa2_recipes.attention.backends import Options
from fa2_recipes.attention.layout import Layout
from fa2_recipes.system import hardware

pytest.importorskip("triton")
from fa2_recipes.fused import attending
from fa2_recipes.fused.attending import TRITON, Kernels

CASES = [
    pytest.param(Kernels("eager"), torch.float32, id="eager"),
    pytest.param(Kernels("eager", own_backward=True), torch.float32, id="own-backward"),
    *(
        pytest.param(Kernels(backend, own_backward=True), torch.bfloat16, id=backend, marks=pytest.mark.gpu)
        for backend in ("flash_attn", "torch_flash", TRITON)
    ),
]


@pytest.mark.parametrize(("kernels", "dtype"), CASES)
@pytest.mark.parametrize("window", [None, 9])
def test_sinks(monkeypatch, kernels, dtype, window):
    device = hardware.device()
    if kernels.backend == "flash_attn":
        pytest.importorskip("flash_attn")
    if kernels == Kernels("eager", own_backward=True):
        if device.type == "cuda":
            pytest.skip("the kernel takes half precision on a GPU")
        monkeypatch.setattr(attending, "attend_with_logsumexp", attend_with_logsumexp)
    # A pair that shares 20 tokens, and a row that shares none.
    keys, lengths = [np.r_[:30], np.r_[:20, 30:41], np.r_[41:44]], [30, 11, 3]
    torch.manual_seed(0)
    query, key_value, d_out = (torch.randn(44, 4, 64, device=device).to(dtype) for _ in range(3))
    sinks = torch.tensor([-2.0, 0.0, 1.0, 4.0], device=device, requires_grad=True)

    visible = torch.zeros(44, 44, dtype=torch.bool, device=device)
    for sequence, length in zip(keys, lengths, strict=True):
        for end in range(len(sequence) - length + 1, len(sequence) + 1):
            visible[sequence[end - 1], sequence[:end][-(window or end) :]] = True
    exact = [values.detach().double().requires_grad_() for values in (query, key_value, sinks)]
    k, v = (states.repeat_interleave(2, 1).transpose(0, 1) for states in exact[1].chunk(2, 1))
    odds = (exact[0].transpose(0, 1) @ k.mT * 0.1).exp() * visible
    dense = (odds / (odds.sum(2, keepdim=True) + exact[2].exp()[:, None, None]) @ v).transpose(0, 1)

    inputs = query, key_value, Layout(lengths, keys, device), Options(0.1, window, sinks=sinks)
    d_query, d_key_value = torch.empty_like(query), torch.empty_like(key_value)
    with torch.no_grad():
        out, backward = kernels.with_backward(*inputs)
        found = kernels.forward(*inputs), out, d_query, d_key_value, backward(d_out, d_query, d_key_value)

    for ours, wanted in zip(found, (dense, dense, *torch.autograd.grad(dense, exact, d_out.double())), strict=True):
        assert distance(ours, wanted) < (1e-5 if dtype == torch.float32 else 1e-2)

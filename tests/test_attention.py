import sys

import numpy as np
import pytest
import torch
from tiny import distance

from fa2_recipes import sft
from fa2_recipes.attention import choice
from fa2_recipes.attention.backends import Options, attend
from fa2_recipes.attention.layout import Layout
from fa2_recipes.errors import InputError
from fa2_recipes.system import hardware

ON_GPU = [
    pytest.param(backend, dtype, marks=pytest.mark.gpu)
    for backend in ("flash_attn", "torch_flash", "sdpa")
    for dtype in (torch.bfloat16, torch.float16)
]


@pytest.mark.parametrize(("backend", "dtype"), [("sdpa", torch.float32), ("eager", torch.float32), *ON_GPU])
@pytest.mark.parametrize("window", [None, 9])
def test_each_back_end_matches_a_dense_mask(backend, dtype, window):
    if backend == "flash_attn":
        pytest.importorskip("flash_attn")
    device = hardware.device()
    # A pair that shares 20 tokens, a row that shares the first 6 of them, and a row that shares none.
    keys = [np.r_[:150], np.r_[:20, 150:171], np.r_[:6, 171:200], np.r_[200:203]]
    lengths = [150, 21, 29, 3]
    torch.manual_seed(0)
    inputs = [torch.randn(203, heads, 64, device=device).to(dtype).requires_grad_() for heads in (4, 2, 2)]
    slope = torch.randn(203, 4, 64, device=device).to(dtype)

    visible = torch.zeros(203, 203, dtype=torch.bool, device=device)
    for sequence, length in zip(keys, lengths, strict=True):
        for end in range(len(sequence) - length + 1, len(sequence) + 1):
            visible[sequence[end - 1], sequence[:end][-(window or end) :]] = True
    q, k, v = (states.double().repeat_interleave(4 // states.size(1), 1).transpose(0, 1) for states in inputs)
    dense = ((q @ k.mT * 0.1).masked_fill(~visible, -torch.inf).softmax(-1) @ v).transpose(0, 1)
    ours = attend(backend, *inputs, Layout(lengths, keys, device), Options(scale=0.1, window=window))

    results = [(out, *torch.autograd.grad(out, inputs, slope.to(out.dtype))) for out in (ours, dense)]
    for found, wanted in zip(*results, strict=True):
        assert distance(found, wanted) < (1e-5 if dtype == torch.float32 else 1e-2)


def test_a_broken_flash_attn_is_explained(tmp_path, monkeypatch):
    (tmp_path / "flash_attn.py").write_text(
        "raise ImportError('flash_attn_2_cuda.so: undefined symbol: _ZN3c105Error')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flash_attn", raising=False)

    obstacle = choice.trial("flash_attn", torch.bfloat16, 64, Options())

    assert "undefined symbol" in obstacle and "another PyTorch" in obstacle and choice.REBUILD in obstacle


@pytest.mark.parametrize("backend", ["flash_attn", "torch_flash"])
def test_an_explicit_kernel_that_cannot_run_is_an_error(train, backend):
    with pytest.raises(
        InputError, match=rf"--attention {backend} cannot be used: FlashAttention (needs a GPU|has no fp32)"
    ):
        train(sft, attention=backend)


def test_auto_says_why_it_passed_over_flash_attention(train, capsys):
    run = train(sft, max_steps=1)

    assert run.record["results"]["execution"]["attention"] == "sdpa"
    assert "attention  sdpa: FlashAttention" in capsys.readouterr().err

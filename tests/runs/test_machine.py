"""A GPU that PyTorch cannot use, and a machine without a C compiler."""

import os
import re
import shlex

import pytest
import torch
from packaging.requirements import Requirement
from trl.kernels import chunked_logprob

from fa2_recipes import sft
from fa2_recipes.errors import InputError
from fa2_recipes.system import hardware
from fa2_recipes.training import machine

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="pretends that the GPU is unusable")


@pytest.fixture
def with_gpu(tmp_path, monkeypatch):
    """Puts an nvidia-smi on the path that lists a GPU."""

    def install(name, driver, capability):
        listing, facts = f"GPU 0: {name} (UUID: GPU-1)", f"driver_version, compute_cap\n{driver}, {capability}"
        (tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\n[ "$1" = -L ] && echo "{listing}" || echo "{facts}"\n')
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install


@pytest.mark.parametrize(
    ("name", "driver", "capability", "build", "needs_driver"),
    [
        ("NVIDIA A100", "535.104.05", "8.0", "cu126", False),
        ("Tesla V100", "580.65.06", "7.0", "cu126", False),
        ("NVIDIA H100", "580.65.06", "9.0", "cu130", False),
        ("NVIDIA B200", "570.86.10", "10.0", "cu130", True),
        ("Tesla T4", "470.57.02", "7.5", "cu126", True),
    ],
)
def test_the_fix_suits_the_driver_and_the_gpu(with_gpu, monkeypatch, name, driver, capability, build, needs_driver):
    with_gpu(name, driver, capability)
    cause, fix = hardware.unusable_gpu()
    assert name in cause and "pip install" in fix and f"--torch-backend {build} " in fix
    assert ("Update the NVIDIA driver" in fix) == needs_driver

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert hardware.unusable_gpu() is None


def test_a_run_on_the_cpu_beside_a_gpu_warns_at_its_start_and_its_end(with_gpu, train, capsys):
    with_gpu("NVIDIA A100", "535.104.05", "8.0")
    train(sft, max_steps=1)
    for part in capsys.readouterr().err.partition("finished  ")[::2]:
        assert "WARNING: THE GPU IS NOT USED" in part and "pip install --reinstall-package torch" in part


CUDA_12_6 = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"
CUDA_13 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"


@pytest.mark.parametrize(
    ("built", "capability", "build"),
    [
        (CUDA_13, (7, 0), "cu126"),
        (CUDA_13, (8, 9), None),
        (CUDA_13, (13, 0), None),
        (CUDA_12_6, (8, 9), None),
        (CUDA_12_6, (12, 0), "cu130"),
        (CUDA_12_6, (10, 0), "cu130"),
    ],
)
def test_a_gpu_that_the_build_has_no_kernels_for_is_refused(monkeypatch, built, capability, build):
    answers = dict(is_available=True, device_count=1, get_device_name="GPU", get_device_capability=capability)
    for name, answer in (answers | dict(get_arch_list=built.split())).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    if build is None:
        assert hardware.unusable_gpu() is None
        return
    with pytest.raises(InputError, match=f"(?s)has no kernels for the GPU.*--torch-backend {build} "):
        machine.prepare()


def test_the_fix_names_a_release_that_has_the_build(with_gpu, monkeypatch):
    with_gpu("NVIDIA A100", "535.104.05", "8.0")
    monkeypatch.setattr(torch, "__version__", "2.16.0+cu130")
    words = shlex.split(hardware.unusable_gpu()[1].split("`")[1])
    wanted = Requirement(words[words.index("cu126") + 1]).specifier
    assert [version in wanted for version in ("2.10.0", "2.14.1", "2.15.0", "2.16.0")] == [False, True, False, False]


@pytest.mark.parametrize(
    ("capability", "said"),
    [
        ((7, 5), "fp16 arithmetic; sdpa attention; the fused blocks, with LoRA's products in cuBLAS; loss scaling"),
        ((8, 6), "bf16 arithmetic; flash_attn attention; .* in their kernels; --frozen_products fp8 is not available"),
        ((9, 0), "bf16 arithmetic; Triton's attention; .* in their kernels; --frozen_products fp8 is available"),
        ((12, 0), "bf16 arithmetic; flash_attn attention; .* fp8 is available"),
    ],
)
def test_doctor_says_what_a_card_will_use(monkeypatch, capability, said):
    from fa2_recipes.attention import choice
    from fa2_recipes.diagnosis import probes
    from fa2_recipes.ops import segments

    answers = dict(is_available=True, device_count=1, get_device_capability=capability)
    for name, answer in (answers | dict(is_bf16_supported=capability >= (8, 0))).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    # No kernel can run here, and the answers for another card must not stay in the caches.
    monkeypatch.setattr(choice, "trial", lambda *_: None)
    monkeypatch.setattr(choice, "kernel_obstacle", choice.kernel_obstacle.__wrapped__)
    monkeypatch.setattr(segments, "is_faster", segments.is_faster.__wrapped__)
    assert re.match(said, probes._choices().found)


def test_without_a_compiler_trls_head_takes_no_triton(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "false")
    assert hardware.triton_obstacle.__wrapped__() == "false cannot compile against Python.h"
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert hardware.triton_obstacle.__wrapped__() == "there is no C compiler"

    monkeypatch.setattr(chunked_logprob, "_TRITON_AVAILABLE", True)
    assert chunked_logprob._use_triton(torch.device("cuda"))
    machine.turn_off_triton()
    assert not chunked_logprob._use_triton(torch.device("cuda"))
